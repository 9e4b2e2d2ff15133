"""The meter: a stretch of code whose model calls are charged to one task."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from contextvars import ContextVar, Token
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackManager

from .._budget.budget import Budget
from .._budget.tally import fresh
from .._errors import BoundedError, BudgetExceeded, UsageError
from .._langgraph.invocation import is_any_invocation_running
from .._langgraph.task import Task, current_task, outer_tasks
from .._shared.context import Budgets, WriteState
from .._shared.threads import is_on_event_loop, until_done
from .channel import EnclosingMeter, account_of, enclosing_meter, has_tally, missing_mixin
from .enforcer import Enforcer
from .meter import BoundedListener, abandon, current_listener
from .quotas import HeldQuotas, note_holder
from .run import Account, Run
from .tools import SubAgents

_innermost: ContextVar[Meter | None] = ContextVar("bounded_meter", default=None)


class Meter:
    """Charges the model calls of one function call to an account. Run the function with `call` or `acall`.

    Meters nest, and each run around a model call is charged once.

    Args:
        enforcer: Holds the function to a budget. Without one, the meter never changes the flow.
        budget: What `remaining()` tells of inside. By default it is the enforcer's.
        rounds_used: Gives the rounds that have been used of that budget's `attempts`, if it holds them.
        sub_agents: Counts what the sub-agents in a tool call do.
        shares_run: Whether a subgraph with the tally may take part in this run. Otherwise it has one of its own.
        on_chain_start: Is given the details of each chain, graph and task that starts inside.
    """

    listens_for_inner_meters = True
    _was_cancelled = False

    def __init__(
        self,
        task: Task | None,
        account: Account,
        enforcer: Enforcer | None = None,
        *,
        budget: Budget | None = None,
        rounds_used: Callable[[], int] | None = None,
        sub_agents: SubAgents | None = None,
        shares_run: bool = False,
        on_chain_start: Callable[[Mapping[str, Any]], None] | None = None,
    ) -> None:
        self.task, self.account, self.enforcer, self.sub_agents = task, account, enforcer, sub_agents
        self.budget = enforcer.budget if enforcer else budget
        self.rounds_used, self._shares_run = rounds_used, shares_run
        self.calls_under_way: set[UUID] = set()
        self.charges_under_way: list[Future[Any]] = []
        """The charges to quotas that were made inside. The meter ends only once they have landed."""
        self.failure: BoundedError | None = None
        """An error that the meter raises when it ends, even if the code inside has caught it."""
        self._on_chain_start = on_chain_start
        self.outer: Meter | None = None
        self.has_returned = False
        """Whether the function has ended by itself. Work that it started and that lives on is then left alone."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self:
                if self.enforcer:
                    self.enforcer.start(enforcers_of(open_meters()))
                return function(*args, **kwargs)
        finally:
            if self.charges_under_way:
                wait(self._charges_to_wait_for(is_blocking=True))

    async def acall(self, function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self:
                if not self.enforcer:
                    return await function(*args, **kwargs)
                await self.enforcer.astart(enforcers_of(open_meters()))
                return await self.enforcer.until_deadline(function(*args, **kwargs))
        finally:
            for charge in self._charges_to_wait_for(is_blocking=False) if self.charges_under_way else ():
                await until_done(charge)

    def _charges_to_wait_for(self, *, is_blocking: bool) -> list[Future[Any]]:
        """The charges to quotas that this meter must wait for as it ends.

        They are handed to the meter around it instead if waiting would delay a cancellation or block an event loop.
        """
        around = open_meters()
        if not self._was_cancelled and not (is_blocking and around and is_on_event_loop()):
            return list(self.charges_under_way)
        if around:
            around[0].charges_under_way.extend(self.charges_under_way)
        return []

    def held_quotas(self) -> HeldQuotas | None:
        enforcer = self.enforcer
        return (
            HeldQuotas(enforcer.budget, enforcer.allowances, enforcer.refuse)
            if enforcer and enforcer.allowances
            else None
        )

    def __enter__(self) -> None:
        """Become the innermost meter."""
        self.outer = _innermost.get()
        is_heard = self.outer and any(meter.listens_for_inner_meters for meter in open_meters())
        self._listener = self._start_listening() if self._on_chain_start or not is_heard else None
        self._resets: list[Token[Any]] = [
            _innermost.set(self),
            enclosing_meter.set(EnclosingMeter(self.account, self._shares_run)),
        ]
        if self._listener:
            self._resets.append(current_listener.set(self._listener))
        self.account.budget = self.budget or self.account.budget
        if self.enforcer and self.enforcer.allowances:
            note_holder(self.enforcer.budget, open_meters())

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for run_id in list(self.calls_under_way):
            abandon(run_id)
        self._was_cancelled = error is not None and not isinstance(error, Exception)
        # Code that was cut short may have left a thread of its own working, which must go on being refused.
        self.has_returned = error is None or not isinstance(error, asyncio.CancelledError | BudgetExceeded)
        while self._resets:
            token = self._resets.pop()
            token.var.reset(token)
        if self._listener and (callbacks := self._callbacks()):
            callbacks.remove_handler(self._listener)
        if self.enforcer:
            self.enforcer.finish()
        if error is None and self.failure:
            raise self.failure
        if error is None and self.enforcer:
            self.enforcer.require_prices()

    def _start_listening(self) -> BoundedListener:
        """Add a listener to the task's callbacks, where even a thread that is handed only the config finds it."""
        this = weakref.ref(self)  # The config outlives the meter, which holds on to the state.

        def find_meters(namespace: str) -> list[Meter]:
            meters, own = open_meters(), this()
            return [*meters, own] if own and not own.has_returned and own not in meters else meters

        listener = BoundedListener(find_meters, self._on_chain_start)
        if callbacks := self._callbacks():
            # A meter that hears of chains is around a whole task, whose own span it need not hear of.
            callbacks.inheritable_handlers = [*callbacks.inheritable_handlers, listener]
            callbacks.handlers = callbacks.handlers if self._on_chain_start else [*callbacks.handlers, listener]
        return listener

    def _callbacks(self) -> BaseCallbackManager | None:
        callbacks = self.task.config.get("callbacks") if self.task else None
        return callbacks if isinstance(callbacks, BaseCallbackManager) else None


def open_meters() -> list[Meter]:
    """The meters around the running code, innermost first."""
    meters, meter = [], _innermost.get()
    while meter:
        if not meter.has_returned:
            meters.append(meter)
        meter = meter.outer
    return meters


def enforcers_of(meters: list[Meter]) -> list[Enforcer]:
    return [meter.enforcer for meter in meters if meter.enforcer]


def is_under_a_meter() -> bool:
    """Whether a meter is around the running code, or was when that code was started."""
    return _innermost.get() is not None


def running_account() -> tuple[Task | None, Account | None]:
    """The running task, and its account if it has one. Work that outlives the node which started it has none."""
    task, meter = current_task(), _innermost.get()
    account = account_of(task) if task else None
    has_outlived = meter and meter.has_returned and meter.account is account
    if has_outlived and not any(other.account is account for other in open_meters()):
        return task, None
    return task, account


def task_and_account(feature: str) -> tuple[Task | None, Account]:
    """The running task and its account, for the public name `feature`.

    Outside a graph, or in a plain graph that a metered node called, the account is one that nothing stores.
    """
    task, account = running_account()
    if task and not has_tally(task) and not is_under_a_meter():
        raise UsageError(missing_mixin(feature, task.name))
    return task, account or Run(fresh()).account("", task.name if task else feature)


def _note_write(identity: str, name: str, state: WriteState) -> None:
    """Keep each run around a guarded write informed of it, so that none ends as completed while it is in doubt."""
    if not is_any_invocation_running():
        return
    accounts = list(filter(None, (running_account()[1], *(meter.account for meter in open_meters()))))
    # A node that is or calls a graph need not be metered.
    accounts += filter(None, map(account_of, outer_tasks(but={account.task_id for account in accounts})))
    for account in accounts:
        with account.run.wide.lock:
            if state == "settled":
                account.run.wide.open_writes.pop(identity, None)
            else:
                account.run.wide.open_writes[identity] = name


Budgets.note_write = _note_write
