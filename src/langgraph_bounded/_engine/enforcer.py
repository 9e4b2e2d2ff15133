"""Holds one call of a node or tool to a budget from the inside: its start, its model calls and its deadline."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from .._budget import limits
from .._budget.budget import Budget
from .._budget.tally import Amount, LastCall, Totals
from .._errors import BudgetExceeded
from .._langgraph.task import Task
from .._metering import prices
from .._shared import clock
from .._shared.threads import is_on_event_loop, until_done
from .model_calls import OpenCall
from .quotas import allowances_of
from .run import Account, RunWide
from .stopping import limit_stop, mark_stopped


def require_prices(budget: Budget, account: Account) -> None:
    """Raise if the budget limits cost, and the run has called a model that has no price."""
    if budget.cost is not None and account.run.wide.unpriced:
        prices.require_prices(account.run.wide.unpriced.copy())


def reserved_by_others(wide: RunWide, own: Sequence[Enforcer]) -> int:
    """The tokens that are reserved in a run, less those of `own`. Hold the run's lock."""
    if not wide.reserved_tokens:
        return 0
    return wide.reserved_tokens - sum(each.reserved for each in own if each.account.run.wide is wide)


class Enforcer:
    """Refuses what the budget has no room for, by marking the run stopped and raising `BudgetExceeded`.

    Methods that take `around` want the enforcers around the running code, whose reservations are its own.

    Args:
        reserve: The tokens to set aside while the code runs.
        is_caught: Whether its owner turns a refusal into a result.
    """

    def __init__(
        self, task: Task | None, account: Account, budget: Budget, *, reserve: int = 0, is_caught: bool = False
    ) -> None:
        self.task, self.account, self.budget, self.is_caught = task, account, budget, is_caught
        self._reserve = reserve
        self.reserved = 0
        """What is left of the reservation."""
        self.has_started = False
        self.has_refused = False
        self.allowances = allowances_of(task, budget)

    def used(self) -> Totals:
        """What counts against the budget so far."""
        return self.account.used()

    def start(self, around: Sequence[Enforcer]) -> None:
        """Admit the code. If only other workers' reservations are in its way, wait for them first."""
        if admission := self._ask_to_start(around, is_async=False):
            try:
                wait([admission], self.seconds_left())
            finally:
                self._stop_waiting(admission)
            self._raise_if_refused(admission)

    async def astart(self, around: Sequence[Enforcer]) -> None:
        if admission := self._ask_to_start(around, is_async=True):
            try:
                await until_done(admission, self.seconds_left())
            finally:
                self._stop_waiting(admission)
            self._raise_if_refused(admission)

    def _ask_to_start(self, around: Sequence[Enforcer], *, is_async: bool) -> Future[str | None] | None:
        """Start and return `None`, or raise a refusal, or join the queue and return the admission to wait for.

        The admission is the reason for a refusal, or `None` once the code may start.
        """
        wide = self.account.run.wide
        self.require_prices()
        with wide.lock:
            if (reason := self._reserve_if_room(around)) is None:
                return None
            may_wait = is_async or not is_on_event_loop()
            # Inside a reservation, it could be waiting for workers that are all waiting in the same way.
            if may_wait and self._may_fit_later() and not any(each._reserve for each in around if each is not self):
                admission = Future[str | None]()
                wide.waiting_workers.append(lambda: self._decide(admission))
                return admission
        raise self.refuse(reason)

    def _reserve_if_room(self, around: Sequence[Enforcer]) -> str | None:
        wide = self.account.run.wide
        if reason := self._reason_not_to_start(max(self._reserve, 1) + reserved_by_others(wide, around)):
            return reason
        self.has_started, self.reserved = True, self._reserve
        wide.reserved_tokens += self._reserve
        return None

    def _reason_not_to_start(self, tokens: int) -> str | None:
        return limits.spent_reason(self.budget, self.used(), clock.now(), tokens)

    def _may_fit_later(self) -> bool:
        return self._reason_not_to_start(self._reserve) is None

    def _decide(self, admission: Future[str | None]) -> bool:
        """Admit or refuse this waiting worker, and return `False` if it has to wait on."""
        if not admission.done():
            if (reason := self._reserve_if_room(())) and self._may_fit_later():
                return False
            admission.set_result(reason)
        return True

    def _stop_waiting(self, admission: Future[str | None]) -> None:
        with self.account.run.wide.lock:
            if not admission.done():
                admission.set_result("deadline")

    def _raise_if_refused(self, admission: Future[str | None]) -> None:
        if reason := admission.result():
            raise self.refuse(reason)

    def release(self, tokens: int) -> None:
        """Give back so much of the reservation, since it has been spent. Hold the run's lock."""
        tokens = min(tokens, self.reserved)
        self.reserved -= tokens
        self.account.run.wide.reserved_tokens -= tokens

    def finish(self) -> None:
        """Give back the rest of the reservation, and let in the workers that waited for it, in their order."""
        wide = self.account.run.wide
        if not (self._reserve or wide.waiting_workers):
            return
        with wide.lock:
            self.release(self.reserved)
            while wide.waiting_workers and wide.waiting_workers[0]():
                wide.waiting_workers.popleft()

    def admit_model_call(self, call: OpenCall, around: Sequence[Enforcer]) -> None:
        """Raise unless the budget has room for the call, beside what other workers have reserved."""
        self.require_prices()
        wide = self.account.run.wide
        wide.enforced_budget = self.budget
        needed = self.needed_for(call)
        with wide.lock:  # Read as one, or tokens that move from a reservation to the totals would count twice.
            used, reserved = self.used(), reserved_by_others(wide, around)
        if reason := limits.spent_reason(self.budget, used, clock.now(), max(needed.tokens, 1) + reserved, needed.cost):
            is_too_long = (
                reason != "deadline"
                and needed.tokens
                and limits.exceeds_alone(self.budget, call.as_input(call.prompt_tokens))
            )
            raise self.refuse(reason, limits.PROMPT if is_too_long else None)

    def needed_for(self, call: OpenCall) -> Amount:
        """What a call must have room for: if its prompt has grown a lot, the last call's spend and the growth."""
        if not limits.limits_spend(self.budget):
            return Amount()
        last = self._last_call(call)
        growth = limits.large_growth(call.prompt_tokens, last)
        return Amount(last.tokens, last.cost).plus(call.as_input(growth)) if growth else Amount()

    def _last_call(self, call: OpenCall) -> LastCall:
        return self.account.last_call(call.node_path)

    def admit_chunk(self) -> None:
        """Cut a stream short at the deadline. Nothing else can stop a sync call."""
        if self._is_past_deadline():
            raise self.refuse("deadline")

    def _is_past_deadline(self) -> bool:
        return self.budget.deadline is not None and (seconds := self.seconds_left()) is not None and seconds <= 0

    async def until_deadline(self, work: Awaitable[Any]) -> Any:
        if (seconds := self.seconds_left()) is None:
            return await work
        timeout = asyncio.timeout(seconds)
        try:
            async with timeout:
                return await work
        except TimeoutError:
            if not timeout.expired():
                raise
        raise self.refuse("deadline")

    def seconds_left(self) -> float | None:
        if self.budget.deadline is None:
            return None
        return limits.seconds_left(self.budget, self.account.seconds_used(), clock.now())

    def require_prices(self) -> None:
        require_prices(self.budget, self.account)

    def refuse(self, reason: str, detail: str | None = None) -> BudgetExceeded:
        """Mark the run stopped, and return the error to raise.

        The mark stays even if the node swallows the error, so that its reply cannot pass for an answer.
        """
        if not self.has_refused:
            mark_stopped(self.task, self.account, limit_stop(reason, detail))
        return self._error()

    def _error(self) -> BudgetExceeded:
        error = BudgetExceeded(self.account.report())
        # A link the other way would make a cycle through the traceback, whose frames hold the whole history.
        error._enforcer = self
        self.has_refused = True
        return error

    def has_raised(self, error: BaseException | None) -> bool:
        """Whether `error` is this enforcer's refusal."""
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.has_raised, error.exceptions))
        return isinstance(error, BudgetExceeded) and error._enforcer is self


class ToolEnforcer(Enforcer):
    """Lets a tool start unless the deadline has passed, because its batch has been admitted already."""

    def _reason_not_to_start(self, tokens: int) -> str | None:
        return "deadline" if self._is_past_deadline() else None


class WrapUpEnforcer(Enforcer):
    """Lets a stopped run make the one call for its last message, unless the prompt has grown too much."""

    def _reason_not_to_start(self, tokens: int) -> None:
        return None

    def seconds_left(self) -> None:
        return None

    def require_prices(self) -> None:
        pass

    def admit_model_call(self, call: OpenCall, around: Sequence[Enforcer]) -> None:
        needed, used = self.needed_for(call), self.used()
        if needed.tokens and limits.exceeds_alone(self.budget, needed.plus(Amount(used.tokens, used.cost))):
            raise self.refuse("tokens")

    def refuse(self, reason: str, detail: str | None = None) -> BudgetExceeded:
        """Return the error without marking the run, which keeps the reason that it was stopped for."""
        return self._error()

    def _last_call(self, call: OpenCall) -> LastCall:
        """The call with the longest prompt in this graph, since a stop node has made none of its own."""
        depth = call.node_path.count("/")
        calls = self.account.view().get("last_calls", {})
        return max((LastCall(*last) for path, last in calls.items() if path.count("/") == depth), default=LastCall())
