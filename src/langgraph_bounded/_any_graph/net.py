"""A net: the budget of one `with_budget` call, over one run of its graph and every graph that is called in it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage

from .._budget import limits
from .._budget.budget import Budget, BudgetSource, resolved
from .._budget.labels import Progress
from .._budget.tally import Stop, Totals, Walk
from .._engine.closing import Notice
from .._engine.enforcer import Enforcer
from .._engine.run import Account
from .._engine.scope import Scope
from .._engine.stopping import failure_stop, keep_from_caches, limit_stop, mark_stopped
from .._errors import BudgetExceeded, UncaughtBudgetExceeded
from .._langgraph.nodes import Write
from .._langgraph.task import Task
from .._shared import clock
from .._shared.context import given_runtime
from .cut_off import CutOffCalls


class Terms(NamedTuple):
    """The checked arguments of one `with_budget` call."""

    budget: BudgetSource
    on_exhausted: Mapping[str, Hashable]
    message: Notice | None
    progress: Progress | None
    read_state: Callable[[Task, Sequence[Write]], Any]
    """Gives the graph's state as its nodes get it, after some more writes."""


class Net:
    """Holds one run to one budget. Once it has a `stop`, every graph in it closes at its next step.

    Args:
        depth: How many nets are around this one.
    """

    budget: Budget
    account: Account
    """An account of the current step of the net's own graph, whose totals the budget is held against."""
    _granted: Totals | None

    def __init__(self, terms: Terms, depth: int) -> None:
        self.terms, self.depth = terms, depth
        self.stop: Stop | None = None
        self._logged_stop: Stop | None = None
        self.cut_off_calls = CutOffCalls()
        self.is_leaving = False
        """Whether the run has been stopped, and is going through `on_exhausted` and the nodes after it."""

    def begin_step(self, account: Account, walk: Walk, state: Callable[[], Any], runtime: object) -> None:
        token = given_runtime.set(runtime)
        try:
            budget = resolved(self.terms.budget, state)
        finally:
            given_runtime.reset(token)
        # On the way out only a quota refuses a call, but a loop in a nested graph must still end.
        self.budget = limits.for_loops_only(budget) if self.is_leaving else budget
        self.account = account
        self._granted = Totals(*walk["grant"]) if "grant" in walk else None

    @property
    def is_open(self) -> bool:
        """False once its graph has returned. A background task that is still at work is left alone then."""
        return self.account.run.is_open

    def used(self) -> Totals:
        """What counts against this budget. A person's "continue" to a budget inside the graph does not refill it."""
        return self.account.run.totals().since(self._granted)

    def seconds_left(self) -> float | None:
        worked = self.account.run.seconds() - (self._granted.seconds if self._granted else 0)
        return limits.seconds_left(self.budget, worked, clock.now())

    def halt(self, reason: str, detail: str | None = None) -> None:
        """Stop the run, unless it has been stopped already."""
        self.stop = self.stop or limit_stop(reason, detail) | {"net": self.depth}
        self.account.run.wake_waiters()

    def fail(self, reason: str, detail: str) -> None:
        self.stop = self.stop or failure_stop(reason, detail) | {"net": self.depth}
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


class NetEnforcer(Enforcer):
    """Admits the model calls of one task of the net's own graph, at any depth. A refusal stops the whole net."""

    shares_run = holds_tools = True
    running: Any = None
    """The task's `RunningTask`, on the innermost of its scopes."""

    def __init__(self, task: Task, account: Account, net: Net, rounds_used: Callable[[], int]) -> None:
        super().__init__(task, account, net.budget, rounds_used)
        self.net = net

    def used(self) -> Totals:
        return self.net.used()

    def seconds_left(self) -> float | None:
        return self.net.seconds_left()

    # The gate has admitted the step, so a node that calls no model may run although the tokens are spent. And the
    # guards cancel at the deadline, innermost first, so that a nested graph can keep its work.
    _run, _arun = Scope._run, Scope._arun  # type: ignore[assignment]

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Only the innermost of a task's enforcers is entered, so it ends the others."""
        super().__exit__(kind, error, traceback)
        outer = self.outer
        while isinstance(outer, NetEnforcer) and outer.task is self.task:
            outer.has_returned = self.has_returned
            if error is None:
                outer.require_prices()
            outer = outer.outer

    def heard_reply(self, reply: AIMessage) -> None:
        self.net.cut_off_calls.note(reply)

    def admit_tool(self, name: str, call_id: str | None, arguments: object) -> None:
        """The gate answers a cut-off reply's calls once it is in the state. Here there is no history to do so in."""
        if cause := self.net.cut_off_calls.cause_for(name, call_id, arguments):
            self.net.fail("no_answer", cause)
            raise self.net.refusal(self.task, self.account)

    def standing_stop(self) -> Stop | None:
        return self.net.stop

    def refuse(self, reason: str, detail: str | None = None) -> BudgetExceeded:
        if reason in ("quota", "quota_busy") and self.net.stop and self.net.stop["reason"] == "deadline":
            self.net.stop = None  # The time ran out while the call was waiting for room in the quota.
        self.net.halt(reason, detail)
        return self.net.refusal(self.task, self.account)
