"""A scope that holds its code to a budget from the inside: its start, its model calls and its deadline."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, Protocol

from .._budget import limits
from .._budget.budget import Budget
from .._budget.tally import LastCall, Stop, Totals
from .._errors import BudgetExceeded
from .._langgraph.callbacks import error_hidden_by_handler
from .._langgraph.task import Task
from .._metering import prices
from .._shared import clock
from .._shared.threads import is_on_event_loop, until_done
from .quotas import HeldQuotas, allowances_of, note_holder
from .run import Account, Run
from .scope import Scope, scopes_around
from .stopping import limit_stop, mark_stopped


class Prompt(Protocol):
    """What an enforcer asks of a model call that is about to start."""

    @property
    def node_path(self) -> str: ...
    @property
    def prompt_tokens(self) -> int: ...
    def as_input(self, tokens: int) -> Totals: ...


def require_prices(budget: Budget, run: Run) -> None:
    """Raise if the budget limits cost, and the run has called a model that has no price."""
    if budget.cost is not None and "unpriced" in run.root_spent:
        prices.require_prices(run.root_spent["unpriced"])


def enforcers_of(scopes: Sequence[Scope]) -> list[Enforcer]:
    return [scope for scope in scopes if isinstance(scope, Enforcer)]


def reserved_by_others(run: Run, own: Sequence[Enforcer]) -> int:
    """The tokens that are reserved in a run, less those of `own`. Hold the run's lock."""
    if not (root := run.root).reserved_tokens:
        return 0
    return root.reserved_tokens - sum(each.reserved for each in own if each.account.run.root is root)


class Enforcer(Scope):
    """Refuses what the budget has no room for, by marking the run stopped and raising `BudgetExceeded`.

    Args:
        reserve: The tokens to set aside while the code runs.
        is_caught: Whether its owner turns a refusal into a result.
    """

    budget: Budget
    holds_tools = False
    """Whether each tool that starts inside is held to `tool_calls`, and to a depth if it calls itself."""
    holds_graph = False
    """Whether it is `@bounded` around a compiled graph."""
    has_started = False
    has_refused = False
    reserved = 0
    """What is left of the reservation."""

    def __init__(
        self,
        task: Task | None,
        account: Account,
        budget: Budget,
        rounds_used: Callable[[], int] | None = None,
        *,
        reserve: int = 0,
        is_caught: bool = False,
    ) -> None:
        super().__init__(task, account, budget, rounds_used)
        self._reserve, self.is_caught = reserve, is_caught
        self._allowances = allowances_of(task, budget) if budget.quotas else []
        if self._allowances:
            note_holder(budget, [self, *scopes_around()])

    def held_quotas(self) -> HeldQuotas | None:
        return HeldQuotas(self.budget, self._allowances, self.refuse) if self._allowances else None

    def used(self) -> Totals:
        """What counts against the budget so far."""
        return self.account.used()

    def standing_stop(self) -> Stop | None:
        """The stop that forbids every further model call inside, if there is one."""
        return None

    def seconds_left(self) -> float | None:
        if self.budget.deadline is None:
            return None
        return limits.seconds_left(self.budget, self.used().seconds, clock.now())

    def is_past_deadline(self) -> bool:
        return (seconds := self.seconds_left()) is not None and seconds <= 0

    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if admission := self._ask_to_start(is_async=False):
            try:
                wait([admission], self.seconds_left())
            finally:
                self._stop_waiting(admission)
            self._raise_if_refused(admission)
        return function(*args, **kwargs)

    async def _arun(self, function: Callable[..., Awaitable[Any]], args: Any, kwargs: Any) -> Any:
        if admission := self._ask_to_start(is_async=True):
            try:
                await until_done(admission, self.seconds_left())
            finally:
                self._stop_waiting(admission)
            self._raise_if_refused(admission)
        if (seconds := self.seconds_left()) is None:
            return await function(*args, **kwargs)
        try:
            async with (timeout := asyncio.timeout(seconds)):
                return await function(*args, **kwargs)
        except TimeoutError:
            if not timeout.expired():
                raise
        raise self.refuse("deadline")

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, error, traceback)
        finally:
            if self._reserve or self.account.run.root.waiting_workers:
                self.release(self.reserved)
                self.account.run.wake_waiters()
        if error is None:
            self.require_prices()
        elif self.has_refused and self.has_raised(refusal := error_hidden_by_handler(error)) and refusal:
            raise refusal

    def _ask_to_start(self, *, is_async: bool) -> Future[str | None] | None:
        """Start and return `None`, or raise a refusal, or join the queue and return the admission to wait for.

        The admission is the reason for a refusal, or `None` once the code may start.
        """
        run = self.account.run
        self.require_prices()
        # The reservations of the enforcers around this one are its own.
        around = enforcers_of(scopes_around()) if run.root.reserved_tokens else []
        with run.lock:
            if (reason := self._reserve_if_room(around)) is None:
                return None
            may_wait = is_async or not is_on_event_loop()
            # Inside a reservation, it could be waiting for workers that are all waiting in the same way.
            if may_wait and self._may_fit_later() and not any(each._reserve for each in around if each is not self):
                admission = Future[str | None]()
                run.root.waiting_workers.append(lambda: self._decide(admission))
                return admission
        raise self.refuse(reason)

    def _reserve_if_room(self, around: Sequence[Enforcer]) -> str | None:
        run = self.account.run
        if reason := self._reason_not_to_start(max(self._reserve, 1) + reserved_by_others(run, around)):
            return reason
        self.has_started, self.reserved = True, self._reserve
        run.root.reserved_tokens += self._reserve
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
        with self.account.run.lock:
            if not admission.done():
                admission.set_result("deadline")

    def _raise_if_refused(self, admission: Future[str | None]) -> None:
        if reason := admission.result():
            raise self.refuse(reason)

    def release(self, tokens: int) -> None:
        """Give back so much of the reservation, since it has been spent."""
        with self.account.run.lock:
            tokens = min(tokens, self.reserved)
            self.reserved -= tokens
            self.account.run.root.reserved_tokens -= tokens

    def admit_model_call(self, call: Prompt, around: Sequence[Enforcer]) -> None:
        """Raise unless the budget has room for the call, beside what other workers have reserved."""
        if stop := self.standing_stop():
            raise self.refuse(stop["reason"], stop["detail"])
        self.require_prices()
        run = self.account.run
        run.root.enforced_budget = self.budget
        needed = self.needed_for(call)
        with run.lock:  # Read as one, or tokens that move from a reservation to the totals would count twice.
            used, reserved = self.used(), reserved_by_others(run, around)
        if reason := limits.spent_reason(self.budget, used, clock.now(), max(needed.tokens, 1) + reserved, needed.cost):
            is_too_long = (
                reason != "deadline"
                and needed.tokens
                and limits.exceeds_alone(self.budget, call.as_input(call.prompt_tokens))
            )
            raise self.refuse(reason, limits.PROMPT if is_too_long else None)

    def needed_for(self, call: Prompt) -> Totals:
        """What a call must have room for: if its prompt has grown a lot, the last call's spend and the growth."""
        if not limits.limits_spend(self.budget):
            return Totals()
        last = self._last_call(call)
        growth = limits.large_growth(call.prompt_tokens, last)
        return Totals(last.tokens, last.cost).plus(call.as_input(growth)) if growth else Totals()

    def _last_call(self, call: Prompt) -> LastCall:
        return self.account.last_call(call.node_path)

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
    """Holds one tool call of an agent, and the sub-agents in it. Its batch has been admitted already."""

    holds_tools = True

    def _reason_not_to_start(self, tokens: int) -> str | None:
        return "deadline" if self.is_past_deadline() else None


class WrapUpEnforcer(Enforcer):
    """Lets a stopped run make the one call for its last message, unless the prompt has grown too much."""

    def _reason_not_to_start(self, tokens: int) -> None:
        return None

    def seconds_left(self) -> None:
        return None

    def require_prices(self) -> None:
        pass

    def admit_model_call(self, call: Prompt, around: Sequence[Enforcer]) -> None:
        needed = self.needed_for(call)
        if needed.tokens and limits.exceeds_alone(self.budget, needed.plus(self.used())):
            raise self.refuse("tokens")

    def refuse(self, reason: str, detail: str | None = None) -> BudgetExceeded:
        """Return the error without marking the run, which keeps the reason that it was stopped for."""
        return self._error()

    def _last_call(self, call: Prompt) -> LastCall:
        """The call with the longest prompt in this graph, since a stop node has made none of its own."""
        depth = call.node_path.count("/")
        calls = self.account.view().get("last_calls", {})
        return max((LastCall(*last) for path, last in calls.items() if path.count("/") == depth), default=LastCall())
