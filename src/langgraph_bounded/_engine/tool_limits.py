"""The verdicts of `ToolLimit`, and the count of each tool's calls that they go by."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from .._budget.budget import Budget
from .._budget.tally import ToolRecord
from .._budget.tool_limit import ANY_TOOL, ToolLimit
from .._errors import UncaughtUsageError
from .._history.calls import Batch, Call, batches_backwards, latest_batch
from .._history.in_state import history_of
from .._langgraph.namespaces import without_task_id
from .._langgraph.task import current_task
from .._langgraph.tool_nodes import runs_as_usual, tool_nodes_of
from .enforcer import enforcers_of
from .run import Account, Run
from .scope import Scope, one_for_each_run, scopes_around
from .wiring import loops_around

_USED_UP = "Not run: {name} has reached its limit of {calls} for this run."
_DOWN = "Not run: {name} has failed {times} in a row, and is off for the rest of this run."
_GO_ON = " Do not call it again. Go on with what you have."

Holders = Sequence[tuple[Budget, Run]]
"""Budgets, each with the run that it is held against."""


class HeldLimit(NamedTuple):
    """The limit that one budget has for one tool."""

    name: str
    limit: ToolLimit
    run: Run

    def count(self, figure: str) -> int:
        return _count_in(self.run, self.name, figure)

    def is_down(self) -> bool:
        return self.limit.failures is not None and self.count("failing") >= self.limit.failures

    def refusal(self, ahead: int) -> str | None:
        """What to tell the model if the tool may not run, after so many calls that are `ahead` in its batch."""
        calls, failures = self.limit.calls, self.limit.failures
        if self.is_down():
            return _DOWN.format(name=self.name, times=f"{failures} time{'s' * (failures != 1)}") + _GO_ON
        if calls is not None and self.count("calls") + ahead >= calls:
            return _USED_UP.format(name=self.name, calls=f"{calls} call{'s' * (calls != 1)}") + _GO_ON
        return None


def _count_in(run: Run, name: str, figure: str) -> int:
    return run.root_spent.get("tools", {}).get(name, {}).get(figure, 0)


def limits_for(name: str, holders: Holders, *, or_any: bool = True) -> list[HeldLimit]:
    found = ((budget.tools.get(name) or (or_any and budget.tools.get(ANY_TOOL)), run) for budget, run in holders)
    return [HeldLimit(name, limit, run) for limit, run in found if limit]


def refusal_by(limits: Iterable[HeldLimit], ahead: int) -> str | None:
    return next(filter(None, (each.refusal(ahead) for each in limits)), None)


class Attempts(TypedDict, total=False):
    """What a task remembers of a call, so that neither a retry nor a resume counts it again."""

    # How many calls with its id have started or been refused. Some hosts give several calls one id.
    calls: int
    has_started: bool
    has_failed: bool
    # The refusal or the timeout that it got, and would get again.
    answer: str


def _attempts_in_step(run: Run, call: Call, place: str = "") -> Attempts:
    """The calls of one batch may each have a task of their own."""
    attempts: Attempts = run.of_step.get("attempts", {}).get(_key(place, call["name"], call["id"]), {})
    # That it has started is all that is left of a call whose task had finished before a crash.
    return attempts or ({"has_started": True} if not place and call["id"] in run.of_step.get("started", ()) else {})


def _key(place: str, name: str, call_id: str | None) -> str:
    return f"use {place} {name} {call_id}"


class ToolUse:
    """One call of a tool, in the counts of each run around it.

    Args:
        details: The keywords of the tool's run, or of its callback.
    """

    has_timed_out = False
    _is_open = _is_new = False

    def __init__(
        self,
        scopes: list[Scope],
        name: str,
        namespace: str,
        details: Mapping[str, Any],
        limits: Sequence[HeldLimit] = (),
    ) -> None:
        self.name, self.call_id, self.limits = name, details.get("tool_call_id"), limits
        self._scopes, self.account = scopes, scopes[0].account
        self.is_in_own_task = not namespace or namespace.endswith(self.account.task_id)
        # A sub-agent without a tally has all of its rounds in the account of the task around it.
        self._place = (
            "" if self.is_in_own_task else f"{without_task_id(namespace)} {details['metadata']['langgraph_step']}"
        )

    @property
    def attempts(self) -> Attempts:
        key, of_step = _key(self._place, self.name, self.call_id), self.account.run.of_step.setdefault("attempts", {})
        attempts: Attempts = self.account.memory.setdefault(key, {})
        of_step[key] = of_step.get(key) or attempts
        return attempts

    def find_batch(self) -> Batch | None:
        """The reply that the running node is answering."""
        task = self._scopes[0].task if self.is_in_own_task else current_task()
        return latest_batch(history_of(task)[1]) if task else None

    def waiting_in(self, batch: Batch | None) -> list[str]:
        """The ids of the batch's calls of this tool that have neither started nor been refused, in their order."""
        calls = [call for call in batch.reply.tool_calls if call["id"] not in batch.results] if batch else []
        run, own = self.account.run, (call for call in calls if call["name"] == self.name)
        return [call["id"] or "" for call in own if not _attempts_in_step(run, call, self._place)]

    def is_repeat(self) -> bool:
        """Whether this is another attempt at a call that a reply has asked for once."""
        if self.call_id is None or not (counted := self.attempts.get("calls")) or not (batch := self.find_batch()):
            return False
        return 0 < sum((call["name"], call["id"]) == (self.name, self.call_id) for call in batch.calls) <= counted

    def start(self) -> None:
        attempts = self.attempts
        self._is_open, self._is_new = True, not (attempts and self.is_repeat())
        if self._is_new:
            self._charge({"calls": 1})
            attempts["calls"] = attempts.get("calls", 0) + 1
        elif attempts.pop("has_failed", False):  # A call has the outcome of its last attempt.
            self._charge({"errors": -1})
            self._add_to_streaks(-1)
        attempts["has_started"] = True

    def withdraw(self) -> None:
        """Another limit has kept the call from starting after all."""
        if self._is_open and self._is_new:
            self._charge({"calls": -1})
            self.attempts["calls"] -= 1
        self._is_open = False

    def refuse(self, answer: str) -> None:
        self._charge({"refused": 1})
        self.attempts.update({"calls": self.attempts.get("calls", 0) + 1, "answer": answer})

    def time_out(self, answer: str) -> None:
        self.has_timed_out = True
        self.end(has_failed=True)
        self.attempts["answer"] = answer

    def end(self, *, has_failed: bool) -> None:
        """Only the first call counts, so that a result which comes after its timeout changes nothing."""
        was_open, self._is_open = self._is_open, False
        if was_open and has_failed:
            self._charge({"errors": 1})
            self._add_to_streaks(1)
            self.attempts["has_failed"] = True
        elif was_open and self.limits and not any(each.is_down() for each in self.limits):
            self._add_to_streaks(None)

    def _add_to_streaks(self, failures: int | None) -> None:
        """`None` ends them. A streak is kept as a sum, which the tasks of a step can add to in any order."""
        for account in one_for_each_run(self._scopes) if any(each.limit.failures for each in self.limits) else ():
            with account.run.lock:
                streak = _count_in(account.run, self.name, "failing")
                if change := max(failures or -streak, -streak):
                    account.charge({"tools": {self.name: {"failing": change}}})

    def _charge(self, record: ToolRecord) -> None:
        for account in one_for_each_run(self._scopes):
            account.charge({"tools": {self.name: record}})


def calls_that_fit(account: Account, calls: list[Call]) -> list[Call]:
    """Those of a batch's calls that no `ToolLimit` will refuse, as things stand. Hold the run's lock."""
    run = account.run
    holders = [(each.budget, each.account.run) for each in enforcers_of(scopes_around())]
    holders += [(budget, run) for budget in (account.budget, *loops_around(run, account.node).values()) if budget]
    holders += run.of_step.get("holders", ())
    fitting, ahead = [], Counter[str]()
    for call in calls:
        limits = limits_for(call["name"], holders)
        if attempts := limits and _attempts_in_step(run, call):
            fitting += [call] * attempts.get("has_started", False)
        elif not refusal_by(limits, ahead[call["name"]]):
            fitting.append(call)
            ahead[call["name"]] += 1
    return fitting


def require_held(holders: Holders, run: Run, name: str, result: Any) -> None:
    """Raise if a limited tool has given a result that no LangChain tool was run for, since no limit could hold that."""
    if getattr(result, "status", "error") == "error" or name in run.root_spent.get("tools", ()):
        return
    tool = run.invocation.remembered(tool_nodes_of).tools.get(name)
    # With a tool at hand that would have been heard, the result is from a person or a cache.
    if limits_for(name, holders) and not (tool and runs_as_usual(tool)):
        raise UncaughtUsageError(
            f"The budget's tools has a limit for {name!r}, but that was answered without running a LangChain tool, so "
            "the limit cannot be applied. Make it a @tool, and run it with tool_node() or its invoke(). If the answer "
            'turns the call down, give it status="error".'
        )


def require_batch_held(holders: Holders, run: Run, messages: Sequence[Any]) -> None:
    """`require_held` for the latest results, if their calls were admitted in this run."""
    for _, batch in zip(range(2), batches_backwards(messages, across_turns=False), strict=False):
        for call in batch.reply.tool_calls if batch.key in run.tally.get("admitted", ()) else ():
            require_held(holders, run, call["name"], batch.results.get(call["id"] or ""))
