"""The one rule for `repeats`: what counts of a round, and when a loop is stuck. Only digests are kept."""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from langchain_core.messages import ToolMessage

from .._budget.tally import LoopRecord, Stop
from .._history.calls import Batch, batches_backwards, is_warning, kind_of, latest_batch
from .._history.fresh_ids import UNMISTAKABLE_ID
from .._shared.callables import is_named
from .._shared.fields import field_of
from .digests import Digest, Known
from .stopping import limit_stop

LONGEST_CYCLE = 5
KNOWN_CALLS = 100
# The characters of a known call's digest, which hold 24 bits. One new call in 40,000 is found among the known ones.
_SHORT = 4

# The rules. All but the first are the `detail` of their stop.
SAME_ROUNDS, NOTHING_NEW, SAME_ERROR, CHANTING = "repeats", "nothing new", "the same error", "chanting"


class Parts(list[Any]):
    """What counts of a round, for the rules that look at its calls one by one as well."""

    calls: Sequence[Any] = ()
    """Those of the parts that are a call with its result, or one of the two whose other half is in another round."""
    errors: Sequence[Any] = ()
    """The content of each result, if all of them are errors."""


class CallWatcher:
    """What `repeats` watches of a round's tool calls and their results. `watch_calls` makes one."""

    def __init__(
        self, ignore_tools: Iterable[str] = (), ignore_args: Iterable[str] = (), mask: re.Pattern[str] | None = None
    ) -> None:
        self._ignore_tools, self._ignore_args, self.mask = frozenset(ignore_tools), frozenset(ignore_args), mask

    def __call__(self, state: Any) -> str | None:
        """The digest of the latest calls in the state's `messages` that have their results and are not ignored."""
        batches = batches_backwards(field_of(state, "messages") or (), across_turns=False)
        parts = next(filter(None, map(self.parts_of_batch, batches)), None)
        return Digest({}, self.mask).of(parts) if parts else None

    def parts_of(self, messages: Sequence[Any], rest: Mapping[str, Any] | None = None) -> list[Any]:
        """What counts of a round that added these messages. It is empty if the round called only ignored tools.

        Args:
            rest: The rest of the state, which counts if the round called no tool.
        """
        results = {message.tool_call_id: message for message in messages if ToolMessage in type(message).__mro__}
        calls, others = [], []
        for message in messages:
            if (kind := kind_of(message)) == "ai" and (message.tool_calls or message.invalid_tool_calls):
                calls += [*message.tool_calls, *message.invalid_tool_calls]
            elif (kind != "tool" or isinstance(message, dict)) and not is_warning(message):
                others.append(message)
        watched = [call for call in calls if call["name"] not in self._ignore_tools]
        if calls and not watched:
            return []
        outcomes = [[call["name"], self._arguments_of(call), _content_of(results.get(call["id"]))] for call in watched]
        # A round that begins at the tools has the results of the calls before it.
        answers = [results[call["id"]] for call in watched if call["id"] in results]
        for id_ in results.keys() - {call["id"] for call in calls}:
            if results[id_].name in self._ignore_tools:
                others.append(_content_of(results[id_]))
            else:
                answers.append(results[id_])
                outcomes.append(_content_of(results[id_]))
        parts = Parts([*outcomes, *others] if calls or rest is None else [*outcomes, *others, rest])
        parts.calls, parts.errors = outcomes, _errors_among(answers)
        return parts

    def parts_of_batch(self, batch: Batch) -> list[Any]:
        """There are none until every call has its result."""
        return [] if batch.open or not batch.results else self.parts_of([batch.reply, *batch.results.values()])

    def _arguments_of(self, call: Mapping[str, Any]) -> Any:
        arguments = call["args"]
        if self._ignore_args and isinstance(arguments, dict):
            return {name: value for name, value in arguments.items() if name not in self._ignore_args}
        return arguments


EVERY_CALL = CallWatcher()


def watch_calls(
    *,
    ignore_tools: Iterable[str] = (),
    ignore_args: Iterable[str] = (),
    mask: str | re.Pattern[str] | None = None,
) -> CallWatcher:
    """Make a `progress=` that watches tool calls and their results as `repeats` does, less what should not count.

    Args:
        ignore_tools: Tools that may well give the same result many times, such as a poll. A round that calls only
            these is passed over: it adds to no streak, and ends none.
        ignore_args: The names of arguments that a model rewords, in any tool.
        mask: A regular expression. The text that it matches in arguments and results does not count.

    Example:
        ```python
        progress = watch_calls(ignore_tools=["job_status"], ignore_args=["why"], mask=r"req_[0-9a-f]+")
        BoundedMiddleware(Budget(repeats=3), progress=progress)
        ```
    """
    if mask is not None and not isinstance(getattr(mask, "pattern", mask), str):
        raise TypeError(f"mask must be a regular expression for text, not {type(mask).__name__}")
    try:
        pattern = None if mask is None else re.compile(mask)
    except re.error as error:
        raise ValueError(f"mask is not a valid regular expression: {error}") from None
    return CallWatcher(_names("ignore_tools", ignore_tools), _names("ignore_args", ignore_args), pattern)


def parts_of_tasks(outcomes: list[list[Any]]) -> Parts:
    """What counts of a round of `@task` calls, each ending in its result. Those that give a `ToolMessage` are tools."""
    parts = Parts(outcomes)
    parts.calls = [outcome for outcome in outcomes if isinstance(outcome[-1], ToolMessage)]
    parts.errors = _errors_among([outcome[-1] for outcome in parts.calls])
    return parts


def _errors_among(results: list[ToolMessage]) -> list[Any]:
    return list(map(_content_of, results)) if all(result.status == "error" for result in results) else []


def _names(argument: str, given: Any) -> list[str]:
    """One name, or a tool, counts as a list of one."""
    several = isinstance(given, Iterable) and not isinstance(given, str) and not is_named(given, "BaseTool")
    names = [name.name if is_named(name, "BaseTool") else name for name in (given if several else [given])]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"{argument} takes names, as in {argument}=['name'], not {type(wrong[0]).__name__}")
    return names


def _content_of(result: ToolMessage | None) -> Any:
    """A tool's result, less the id of its call, which a rejected approval quotes."""
    if result is not None and isinstance(result.content, str) and len(result.tool_call_id) >= UNMISTAKABLE_ID:
        return result.content.replace(result.tool_call_id, "")
    return None if result is None else result.content


def watch(before: LoopRecord, parts: list[Any], large: Known, mask: re.Pattern[str] | None = None) -> LoopRecord:
    """What changes in a loop's record with a round of these parts.

    Args:
        large: The loop's large values, as the last call left them. They are read again only if all else repeats.
    """
    if not parts:
        return {}
    latest = (digest := Digest(large, mask)).of(parts)
    if digest.has_trusted and latest in before.get("recent", ()):
        latest = (digest := Digest({}, mask)).of(parts)
    large.clear()
    large.update(digest.large)
    # A loop that is entered anew has lost its `recent`, and with that all that it knew.
    had_errors, before = "errors" in before, before if "recent" in before else {}
    calls, errors = (parts.calls, parts.errors) if isinstance(parts, Parts) else ((), ())
    digests = [latest] if len(calls) == len(parts) == 1 else [digest.of([call]) for call in calls]
    changes = after_round(before, latest) | _after_calls(before, digests)
    if errors or had_errors:
        changes |= _after_errors(before, {digest.of([error]) for error in errors})
    return changes


def _after_calls(before: LoopRecord, digests: list[str]) -> LoopRecord:
    """The loop's `known` and `stale` after a round of calls with these digests."""
    known = before.get("known", "")
    calls = [b64encode(bytes.fromhex(digest)).decode()[:_SHORT] for digest in digests]
    is_stale = bool(calls) and all(call in known for call in calls)
    for call in calls:
        known = known.replace(call, "") + call
    return {"known": known[-KNOWN_CALLS * _SHORT :], "stale": before.get("stale", 0) + 1 if is_stale else 0}


def _after_errors(before: LoopRecord, digests: set[str]) -> LoopRecord:
    """The loop's `error` and `errors` after a round whose results were all errors, with these digests."""
    if len(digests) != 1:
        return {"errors": 0}
    (error,) = digests
    return {"error": error, "errors": before.get("errors", 0) + 1 if error == before.get("error") else 1}


def after_round(before: LoopRecord, latest: str) -> LoopRecord:
    """The loop's `recent` and `streaks` after a round whose digest is `latest`."""
    recent, streaks = before.get("recent", []), before.get("streaks", [])
    return {
        "recent": [latest, *recent[: LONGEST_CYCLE - 1]],
        "streaks": [
            (streaks[back] if back < len(streaks) else 0) + 1 if earlier == latest else 0
            for back, earlier in enumerate(recent)
        ],
    }


def after_latest_results(
    loop: LoopRecord, messages: Sequence[Any], watcher: CallWatcher, *, across_turns: bool, last: Batch | None = None
) -> LoopRecord:
    """What changes in the loop's record with the latest calls that have results, unless it has seen them.

    Args:
        last: The batch of the last reply, if the caller has it at hand.
    """
    batch = last or latest_batch(messages)
    # Some hosts give every reply one id. `add_messages` then puts each in the place of the last, before all results.
    if not (batch and batch.results and (not batch.open or _has_other_results(batch))):
        batch = latest_batch(messages, across_turns=across_turns, before=batch)
    if not (batch and batch.results) or (batch.open and not _has_other_results(batch)):
        return {}
    seen = loop.get("seen")
    new = list(takewhile(lambda result: _name_of(result, batch) != seen, batch.results.values()))
    if new and seen != batch.key and (parts := watcher.parts_of([batch.reply, *new])):
        return watch(loop, parts, {}, watcher.mask) | {"seen": _name_of(new[0], batch)}
    return {}


def _has_other_results(batch: Batch) -> bool:
    return bool(batch.results.keys() - {call["id"] for call in batch.calls})


def _name_of(result: ToolMessage, batch: Batch) -> str:
    return str(result.id or batch.position)[-16:]


def stop_if_stuck(loop: LoopRecord, repeats: int | None) -> Stop | None:
    if repeats is None or "recent" not in loop:
        return None
    if _is_cycling(loop, repeats):
        return limit_stop("no_progress")
    rule = _rule_with_streak(loop, 2 * repeats)
    return limit_stop("no_progress", rule) if rule else None


def _rule_with_streak(loop: LoopRecord, rounds: int) -> str | None:
    return SAME_ERROR if loop.get("errors", 0) >= rounds else NOTHING_NEW if loop.get("stale", 0) >= rounds else None


def _is_cycling(loop: LoopRecord, repeats: int) -> bool:
    """Whether some cycle of rounds has come `repeats` times.

    A cycle of `n` rounds has, once `n * (repeats - 1)` rounds in a row have each matched the round `n` before it.
    """
    streaks = loop["streaks"]
    return repeats == 1 or (any(streaks) and any(streak >= n * (repeats - 1) for n, streak in enumerate(streaks, 1)))


def rule_about_to_stop(loop: LoopRecord, repeats: int) -> str | None:
    """The rule by which the loop is not stuck yet, but would be after one more round like a recent one."""
    if "recent" not in loop or stop_if_stuck(loop, repeats):
        return None
    if rule := _rule_with_streak(loop, 2 * repeats - 1):
        return rule
    return SAME_ROUNDS if any(_is_cycling(after_round(loop, each), repeats) for each in loop["recent"]) else None
