"""Tells whether a loop is stuck, from digests of its latest rounds. It never keeps their content."""

from __future__ import annotations

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from langchain_core.messages import LC_AUTO_PREFIX, AIMessage, BaseMessage, ToolMessage
from pydantic import BaseModel

from .._budget.tally import LoopRecord
from .._history.calls import Batch, batches_backwards
from .._history.fresh_ids import UNMISTAKABLE_ID
from .._shared.callables import is_named
from .._shared.fields import field_of

LONGEST_CYCLE = 5

_SCALARS, _SEQUENCES, _MAPPINGS = (str, int, float, type(None)), (list, tuple), (dict, Mapping)

# What a block may hold beside its media that differs between equal replies.
_NOT_CONTENT = ("id", "index", "extras", "cache_control")
_MEDIA_TYPES = ("image", "audio", "video", "file", "document", "media", "text-plain")


class CallWatcher:
    """What `repeats` watches of a round's tool calls and their results. `watch_calls` makes one."""

    def __init__(
        self, ignore_tools: Iterable[str] = (), ignore_args: Iterable[str] = (), mask: re.Pattern[str] | None = None
    ) -> None:
        self._ignore_tools, self._ignore_args, self._mask = frozenset(ignore_tools), frozenset(ignore_args), mask
        self.masks = mask is not None

    def __call__(self, state: Any) -> str | None:
        """The digest of the latest calls in the state's `messages` that have their results and are not ignored."""
        batches = batches_backwards(field_of(state, "messages") or (), across_turns=False)
        return next(filter(None, map(self.digest_of, batches)), None)

    def digest_of(self, batch: Batch) -> str | None:
        outcomes = self.outcomes_of(batch)
        return digest(*outcomes) if outcomes else None

    def outcomes_of(self, batch: Batch) -> list[Any]:
        """Each watched call's name, arguments and result. There are none until every call has its result."""
        if batch.open or not batch.results:
            return []
        return [
            [call["name"], self.arguments_of(call), self.masked(content_of(batch.results[call["id"]]))]
            for call in batch.calls
            if call["id"] in batch.results and not self.ignores(call)
        ]

    def ignores(self, call: Mapping[str, Any]) -> bool:
        return call["name"] in self._ignore_tools

    def arguments_of(self, call: Mapping[str, Any]) -> Any:
        arguments = call["args"]
        if self._ignore_args and isinstance(arguments, dict):
            arguments = {name: value for name, value in arguments.items() if name not in self._ignore_args}
        return self.masked(arguments)

    def masked(self, value: Any) -> Any:
        if self._mask is None:
            return value
        if isinstance(value, str):
            return self._mask.sub("", value)
        if isinstance(value, _SEQUENCES):
            return list(map(self.masked, value))
        return {name: self.masked(part) for name, part in value.items()} if isinstance(value, dict) else value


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


def _names(argument: str, given: Any) -> list[str]:
    """One name, or a tool, counts as a list of one."""
    several = isinstance(given, Iterable) and not isinstance(given, str) and not is_named(given, "BaseTool")
    names = [name.name if is_named(name, "BaseTool") else name for name in (given if several else [given])]
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"{argument} takes names, as in {argument}=['name'], not {type(wrong[0]).__name__}")
    return names


def _has_new_id(part: Mapping[Any, Any]) -> bool:
    """Whether `part` is a tool call, or a content block whose id LangChain made up."""
    return part.get("type") == "tool_call" or ("type" in part and str(part["id"]).startswith(LC_AUTO_PREFIX))


def _media_of(message: BaseMessage) -> Iterator[Mapping[str, Any]]:
    for block in () if isinstance(message.content, str) else message.content:
        if isinstance(block, dict) and any(kind in str(block.get("type", [*block])) for kind in _MEDIA_TYPES):
            yield {name: value for name, value in block.items() if name not in _NOT_CONTENT}


def _canonical(value: Any) -> str:
    """Text that is the same for equal values in every process, whatever their order of keys or their ids.

    The tally stores digests of it, so it must stay the same for the values that it tells apart already.
    """
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, _SEQUENCES):
        return f"[{','.join(map(_canonical, value))}]"
    if isinstance(value, _MAPPINGS):
        pairs = [f"{_canonical(k)}:{_canonical(v)}" for k, v in value.items() if k != "id" or not _has_new_id(value)]
        return f"{{{','.join(sorted(pairs))}}}"
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(_canonical, value)))}}}"
    if isinstance(value, BaseMessage):
        calls = value.tool_calls if isinstance(value, AIMessage) else ()
        return _canonical([value.type, value.text, calls, *_media_of(value)])
    if isinstance(value, BaseModel):
        return _canonical(dict(value))
    if dataclasses.is_dataclass(value):
        return _canonical({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    text = repr(value)
    # The text of a large array, tensor or table leaves out its middle, and that of any array rounds its numbers.
    if hasattr(type(value), "__array__") and ("..." in text or _is_rounded(value, text)):
        return text + _canonical((value if hasattr(value, "tolist") else value.__array__()).tolist())
    return text


def _is_rounded(array: Any, text: str) -> bool:
    """Whether `text` may show one of the array's numbers inexactly."""
    if not getattr(array, "ndim", 0):
        return False
    if is_named(array, "ndarray") and array.dtype.kind == "f":
        shown = set(map(float, re.findall(r"\d+\.\d*(?:e[-+]\d+)?|inf", text)))
        return any(number == number and abs(float(str(number))) not in shown for number in array.__array__().flat)
    # Otherwise the sign is a number with as many decimals as there is room for: 4 for a tensor, 6 or 8 for others.
    return bool(re.search(r"\.\d{8}" if is_named(array, "ndarray") else r"\.\d{4}", text))


def content_of(result: ToolMessage) -> Any:
    """A tool's result, less the id of its call, which a rejected approval quotes."""
    if isinstance(result.content, str) and len(result.tool_call_id) >= UNMISTAKABLE_ID:
        return result.content.replace(result.tool_call_id, "")
    return result.content


def digest(*values: Any) -> str:
    """A short digest of the values, in any order."""
    text = "\n".join(sorted(map(_canonical, values)))
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=5).hexdigest()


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
    loop: LoopRecord, messages: Sequence[Any], watcher: CallWatcher, *, across_turns: bool
) -> LoopRecord:
    """What changes in the loop's record with the latest calls that have results, unless it has seen them."""
    batch = next(batches_backwards(messages, across_turns=False), None)
    if not (batch and batch.results and not batch.open):  # Then the results came before this reply.
        batch = next(batches_backwards(messages, across_turns=across_turns, before=batch), None)
    if batch and batch.key != loop.get("seen") and (latest := watcher.digest_of(batch)):
        return after_round(loop, latest) | {"seen": batch.key}
    return {}


def is_stuck(loop: LoopRecord, repeats: int | None) -> bool:
    """Whether some cycle of rounds has come `repeats` times.

    A cycle of `n` rounds has, once `n * (repeats - 1)` rounds in a row have each matched the round `n` before it.
    """
    if repeats is None or "recent" not in loop:
        return False
    streaks = loop["streaks"]
    return repeats == 1 or (any(streaks) and any(streak >= n * (repeats - 1) for n, streak in enumerate(streaks, 1)))


def is_nearly_stuck(loop: LoopRecord, repeats: int | None) -> bool:
    """Whether the loop is not stuck yet, but would be after one more round like a recent one."""
    if is_stuck(loop, repeats):
        return False
    return any(is_stuck(after_round(loop, earlier), repeats) for earlier in loop.get("recent", ()))
