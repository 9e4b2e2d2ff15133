"""A scope that holds its code to a budget from the inside: its start, its model calls and its deadline."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any, Protocol, cast

from langgraph.errors import GraphBubbleUp

from .._budget import limits
from .._budget.budget import Budget
from .._budget.labels import Progress
from .._budget.tally import Stop, Totals
from .._errors import BudgetExceeded, UsageError
from .._langgraph.callbacks import error_hidden_by_handler
from .._langgraph.task import Task
from .._metering import prices
from .._shared.threads import is_on_event_loop
from .forecasts import Forecast
from .quotas import HeldQuotas, allowances_of, note_holder
from .run import Account, Run
from .run_holds import Reservation
from .scope import Scope, scopes_around
from .stopping import limit_stop, mark_stopped
from .trial import held_to, note_would_stop, warn_of_lack
from .waiting import Holds, Refusal


def require_prices(budget: Budget, run: Run) -> None:
    """Raise if the budget limits cost, and the run has called a model that has no price."""
    if budget.cost is not None and "unpriced" in run.root_spent:
        prices.require_prices(run.root_spent["unpriced"])
    elif budget._tried and budget._tried.cost is not None:
        for model in run.root_spent.get("unpriced", ()):
            warn_of_lack(run, "price", model)


def enforcers_of(scopes: Sequence[Scope]) -> list[Enforcer]:
    return [scope for scope in scopes if isinstance(scope, Enforcer)]


def reserved_by_others(run: Run, own: Sequence[Enforcer]) -> int:
    """The tokens that are reserved in a run, less those of `own`. Hold the run's lock."""
    return run.root.reserved_tokens - sum(each.reserved for each in own if each.account.run.root is run.root)


def is_cancelled(scopes: Sequence[Scope]) -> bool:
    """Whether the code of one of these scopes was given up. A thread that runs it is told by nothing else."""
    return any(scope.was_cancelled or (scope.account.run.is_over and not scope.has_returned) for scope in scopes)


def is_result_of(timeout: asyncio.Timeout, error: Exception) -> bool:
    """Whether the deadline has caused the error. A client or a callback handler may make any of a cancellation."""
    return timeout.expired() and not isinstance(error, UsageError | GraphBubbleUp)


class Counter(Protocol):
    def used(self) -> Totals: ...
    def worked(self) -> float: ...


class Enforcer(Scope):
    """Refuses what the budget has no room for, by marking the run stopped and raising `BudgetExceeded`.

    Args:
        reserve: The tokens to set aside while the code runs.
        is_caught: Whether its owner turns a refusal into a result.
        counter: Says what counts against the budget so far. By default the account does.
    """

    budget: Budget
    holds_tools = False
    """Whether each tool that starts inside is held to `tool_calls`, and to a depth if it calls itself."""
    judges_sub_agents = False
    """Whether the rounds of sub-agents are judged at their model calls. `with_budget` sees their steps instead."""
    mark: object = None
    """Tells one `@bounded` from another, for the graphs that it is around."""
    holds_calls = True
    """Whether model calls take holds on the budget's `tokens` and `cost`."""
    progress: Progress | None = None
    """What `repeats` is to watch in the sub-agents inside."""
    error_class = BudgetExceeded
    """That of its refusals. The middleware has one that other middleware does not retry."""
    has_started = False
    has_refused = False
    last_refused: tuple[tuple[str, int], Refusal] | None = None
    """The namespace and the size of the last prompt that got no hold inside, and why."""
    reserved = 0
    """What the code has yet to spend of its reservation."""
    reservation: Reservation | None = None
    _trial_timer: asyncio.TimerHandle | None = None

    def __init__(
        self,
        task: Task | None,
        account: Account,
        budget: Budget,
        rounds_used: Callable[[], int] | None = None,
        *,
        reserve: int = 0,
        is_caught: bool = False,
        counter: Counter | None = None,
    ) -> None:
        super().__init__(task, account, budget, rounds_used)
        self._reserve, self.is_caught = reserve, is_caught
        self.used, self.worked = (counter or account).used, (counter or account).worked
        self._allowances = allowances_of(task, account, budget) if budget.quotas or budget._tried else []
        if budget.quotas:
            note_holder(budget, [self, *scopes_around()])

    def held_quotas(self) -> HeldQuotas | None:
        return HeldQuotas(self.budget, self._allowances, self.refuse) if self._allowances else None

    def standing_stop(self) -> Stop | None:
        """The stop that forbids every further model call inside, if there is one."""
        return None

    def seconds_left(self) -> float | None:
        return None if self.budget.deadline is None else limits.seconds_left(self.budget, self.worked())

    def is_past_deadline(self) -> bool:
        if self.budget._tried:
            self.held_to(lambda budget: limits.time_reason(budget, self.worked()))
        return (seconds := self.seconds_left()) is not None and seconds <= 0

    def held_to(self, rule: Callable[[Budget], str | None]) -> str | None:
        return held_to(self.budget, self.account, rule)

    def objection(self) -> Refusal | None:
        """The stop or the deadline that forbids a model call, however much room there is."""
        if stop := self.standing_stop():
            return Refusal(self.refuse, stop["reason"], stop["detail"])
        return Refusal(self.refuse, "deadline") if self.is_past_deadline() else None

    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if holds := self._ask_to_start():
            holds.take()
            self._start(holds)
        return function(*args, **kwargs)

    async def _arun(self, function: Callable[..., Awaitable[Any]], args: Any, kwargs: Any) -> Any:
        if holds := self._ask_to_start():
            await holds.atake()
            self._start(holds)
        if (seconds := self.seconds_left()) is None:
            return await function(*args, **kwargs)
        try:
            async with (timeout := asyncio.timeout(seconds)):
                return await function(*args, **kwargs)
        except Exception as error:
            if not is_result_of(timeout, error):
                raise
        raise self.refuse("deadline")

    def __enter__(self) -> None:
        super().__enter__()
        # A deadline that is tried would cancel async code. Sync code would be left to finish.
        if (tried := self.budget._tried) and is_on_event_loop() and (left := limits.seconds_left(tried, self.worked())):
            loop = asyncio.get_running_loop()
            self._trial_timer = loop.call_later(left, note_would_stop, self.account, "deadline", context=Context())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.last_refused = None  # It refers back to this object, and a cycle would keep the whole history.
        if self._trial_timer:
            self._trial_timer.cancel()
        try:
            super().__exit__(kind, error, traceback)
        finally:
            if self.reservation:
                with self.account.run.lock:
                    self.account.run.root.reserved_tokens -= self.reserved
                    self.reservation.release()
                    self.reserved, self.reservation = 0, None
            if self.was_cancelled:
                self.account.run.wake_waiters()
        if error is None:
            self.require_prices()
        elif self.has_refused and self.has_raised(refusal := error_hidden_by_handler(error)) and refusal:
            raise refusal

    def _ask_to_start(self) -> Holds | None:
        """Raise a refusal if the budget is spent. Otherwise start, or return the reservation to take first."""
        self.require_prices()
        if reason := self._reason_not_to_start(self._reserve):
            raise self.refuse(reason)
        if not (self._reserve and self.budget.enforce):
            self.has_started = True
            return None
        around = enforcers_of(scopes := scopes_around())
        own = [each.reservation for each in around if each.reservation]
        runs = [scope.account.run.root for scope in scopes]
        return Holds([partial(Reservation, self, self._reserve)], own, around, runs, partial(is_cancelled, around))

    def _reason_not_to_start(self, tokens: int) -> str | None:
        return self.held_to(lambda budget: limits.spent_reason(budget, self.used(), tokens))

    def _start(self, holds: Holds) -> None:
        if holds.refusal:
            raise holds.refusal.error()
        with self.account.run.lock:
            self.has_started, self.reserved = True, self._reserve
            self.reservation = cast("Reservation", holds.granted[0])
            self.account.run.root.reserved_tokens += self._reserve

    def spend_reserved(self, tokens: int) -> None:
        """Take what was spent out of the reservation. Hold the run's lock."""
        tokens = min(tokens, self.reserved)
        self.reserved -= tokens
        self.account.run.root.reserved_tokens -= tokens
        if self.reservation:
            self.reservation.add_tokens(min(self.reserved - self.reservation.amount.tokens, 0))

    def objection_to(self, call: Forecast | None) -> Refusal | None:
        """Why a model call may not even ask for its holds."""
        if objection := self.objection():
            return objection
        self.require_prices()
        if self.budget.enforce:
            self.account.run.root.enforced_budget = self.budget
        return None

    def require_prices(self) -> None:
        require_prices(self.budget, self.account.run)

    def refuse(self, reason: str, detail: str | None = None) -> BudgetExceeded:
        """Mark the run stopped, and return the error to raise.

        The mark stays even if the node swallows the error, so that its reply cannot pass for an answer.
        """
        if not self.has_refused:
            mark_stopped(self.task, self.account, limit_stop(reason, detail))
        return self._error()

    def _error(self) -> BudgetExceeded:
        error = self.error_class(self.account.report())
        # A link the other way would make a cycle through the traceback, whose frames hold the whole history.
        error._enforcer = self
        self.has_refused = True
        return error

    def has_raised(self, error: BaseException | None) -> bool:
        """Whether `error` is this enforcer's refusal."""
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.has_raised, error.exceptions))
        return isinstance(error, BudgetExceeded) and error._enforcer is self
