"""A net: the budget of one `with_budget` call, over one run of its graph and every graph that is called in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage
from langchain_core.runnables import Runnable

from .._budget import limits
from .._budget.budget import Budget, BudgetSource
from .._budget.labels import Progress
from .._budget.tally import LoopRecord, Stop, Totals
from .._engine.closing import Notice
from .._engine.enforcer import Enforcer
from .._engine.last_word import for_landing, with_reserve
from .._engine.loops import judge_round
from .._engine.run import Account
from .._engine.scope import Scope
from .._engine.stopping import failure_stop, keep_from_caches, limit_stop, mark_stopped
from .._engine.trial import held_to, note_attempts, note_would_stop
from .._errors import BudgetExceeded, UncaughtBudgetExceeded, WriteRefused
from .._langgraph.nodes import Write
from .._langgraph.task import Task
from .cut_off import CutOffCalls
from .exits import Exits


class Terms(NamedTuple):
    """The checked arguments of one `with_budget` call."""

    budget: BudgetSource
    exits: Exits
    message: Notice | None
    wrap_up: Runnable[Any, Any] | None
    progress: Progress | None
    read_state: Callable[[Task, Sequence[Write]], Any]
    """Gives the graph's state as its nodes get it, after some more writes."""


NO_TERMS = Terms(Budget(), Exits(), None, None, None, lambda task, more: None)


class Net:
    """Holds one run to one budget. Once it has a `stop`, every graph in it lands at its next step.

    Args:
        depth: How many nets are around this one.
    """

    budget: Budget
    account: Account
    """An account of the current step of the net's own graph, whose totals the budget is held against."""
    granted: Totals | None = None
    """The totals when a person last granted this budget again."""
    stop: Stop | None = None
    is_of_middleware = False
    _logged_stop: Stop | None = None

    def __init__(self, terms: Terms, depth: int) -> None:
        self.terms, self.exits, self.depth = terms, terms.exits, depth
        self.cut_off_calls = CutOffCalls()

    @property
    def main(self) -> Net:
        """The net of the `with_budget` call, which this one is or stands in for."""
        return self

    @property
    def has_last_word(self) -> bool:
        """Whether the wrapped graph has a named node or a wrap-up, for which nested graphs must leave something."""
        reason = self.stop["reason"] if self.stop else None
        return bool(self.terms.wrap_up or self.exits.nodes("", self.account.run.invocation.node_names, reason))

    @property
    def is_open(self) -> bool:
        """False once its graph has returned. A background task that is still at work is left alone then."""
        return self.main.account.run.is_open

    def used(self) -> Totals:
        """What counts against this budget. A person's "continue" to a budget inside the graph does not refill it."""
        return self.account.run.totals().since(self.granted)

    def worked(self) -> float:
        """The seconds of `used`."""
        return self.account.run.seconds() - (self.granted.seconds if self.granted else 0.0)

    def seconds_left(self) -> float | None:
        return None if self.budget.deadline is None else limits.seconds_left(self.budget, self.worked())

    def judge_round(
        self, budget: Budget, account: Account, rounds: int, loop: LoopRecord, last: Totals, least: Callable[[], Totals]
    ) -> Stop | None:
        """The stop that forbids a loop another round. `account` is one of the net's run."""
        stop = held_to(budget, account, lambda budget: judge_round(budget, self.used(), rounds, loop, last, least))
        if not (stop or self.is_of_middleware):
            note_attempts(account, rounds + 1)
        return stop

    def halt(self, reason: str, detail: str | None = None) -> None:
        """Stop the run, unless it has been stopped already."""
        if self.budget._tried:
            note_would_stop(self.account, reason)
        self.end_with(limit_stop(reason, detail))

    def fail(self, reason: str, detail: str) -> None:
        self.end_with(failure_stop(reason, detail))

    def end_with(self, stop: Stop) -> None:
        self.stop = self.stop or stop | {"net": self.depth}
        self.account.run.wake_waiters()

    def mark(self, task: Task | None, account: Account) -> None:
        """Put the stop into a task's account, from where it reaches the tally."""
        assert self.stop
        if self._logged_stop is self.stop:
            keep_from_caches(account, self.stop["reason"])
            account.add({"stop": self.stop})
        else:
            self._logged_stop = self.stop
            mark_stopped(task, account, self.stop)

    def refusal(self, task: Task | None, account: Account) -> BudgetExceeded:
        """The error that ends a task of a stopped run. No retry middleware turns it into a reply."""
        self.mark(task, account)
        return UncaughtBudgetExceeded(account.report())


class NamedNet(Net):
    """Holds the named nodes of one graph, and all that they call. The stop of its `parent` does not end them."""

    def __init__(self, parent: Net) -> None:
        self.parent, self.terms, self.depth = parent, parent.terms, parent.depth
        self.is_landing = parent.stop is not None
        self.exits = NO_TERMS.exits if self.is_landing else parent.exits
        self.cut_off_calls = parent.cut_off_calls
        self.used, self.worked = parent.used, parent.worked  # type: ignore[method-assign]

    @property
    def main(self) -> Net:
        return self.parent.main

    def find_budget(self, *, is_nested: bool) -> None:
        main = self.main
        self.account, left_for_last_word = main.account, 0.5 if is_nested and main.has_last_word else 0.0
        self.budget = (for_landing if self.is_landing else with_reserve)(main.budget, left_for_last_word)

    def end_with(self, stop: Stop) -> None:
        self.parent.end_with(stop)
        super().end_with(stop)

    def mark(self, task: Task | None, account: Account) -> None:
        """The run keeps its first reason, unless it has failed since."""
        self.parent.mark(task, account)
        if self.stop and self.stop["outcome"] == "failed":
            super().mark(task, account)


class NetEnforcer(Enforcer):
    """Admits the model calls of one task of the net's own graph, at any depth. A refusal stops the whole net."""

    shares_run = holds_tools = True

    def __init__(self, task: Task, account: Account, net: Net, rounds_used: Callable[[], int] | None) -> None:
        super().__init__(task, account, net.budget, rounds_used, counter=net)
        self.net = net

    # The gate has admitted the step, so a node that calls no model may run although the tokens are spent. And the
    # guards cancel at the deadline, innermost first, so that a nested graph can keep its work.
    _run, _arun = Scope._run, Scope._arun  # type: ignore[assignment]

    def heard_reply(self, reply: AIMessage) -> None:
        self.net.cut_off_calls.note(reply)

    def admit_tool(self, name: str, call_id: str | None, arguments: object) -> None:
        """The gate answers a cut-off reply's calls once it is in the state. Here there is no history to do so in."""
        if cause := self.net.cut_off_calls.cause_for(name, call_id, arguments):
            self.net.fail("no_answer", cause)
            raise self.net.refusal(self.task, self.account)

    def stop_run(self, stop: Stop) -> bool:
        self.net.end_with(stop)
        return True

    def admit_write(self) -> None:
        if self.net.stop:
            raise WriteRefused(self.net.refusal(self.task, self.account).report)

    def standing_stop(self) -> Stop | None:
        return self.net.stop

    def refuse(self, reason: str, detail: str | None = None) -> BudgetExceeded:
        if reason == "quota_busy" and self.net.stop and self.net.stop["reason"] == "deadline":
            self.net.stop = None  # The time ran out while the call was waiting for room in the quota.
        self.net.halt(reason, detail)
        return self.net.refusal(self.task, self.account)
