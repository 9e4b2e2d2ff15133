"""Which run, task and budgets the running code is under. One context variable says it all."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import var_child_runnable_config

from .._budget import limits
from .._budget.budget import Budget
from .._budget.tally import Stop
from .._errors import BoundedError, BudgetExceeded
from .._langgraph.callbacks import handler_in
from .._langgraph.namespaces import namespace_in, nodes_in, task_ids_in
from .._langgraph.task import Task
from .._shared.context import Budgets, WriteState
from .._shared.threads import is_on_event_loop, until_done
from .run import NO_TASK, Account


class Place(NamedTuple):
    """Where the running code is. Threads and tasks that it starts take a copy along."""

    scope: Scope | None = None
    tool: Any = None
    """The `ToolRun` that was last begun here. It may have ended."""
    calls: tuple[Any, ...] = ()
    """Each `ModelCall` that was begun here, or that this code is a part of. Some may have ended."""


_NOWHERE = Place()
place: ContextVar[Place] = ContextVar("bounded_place", default=_NOWHERE)


class OpenCall(Protocol):
    def abandon(self) -> None: ...


class Scope:
    """A stretch of code whose model calls and tools are charged to one task. Run the code with `call` or `acall`.

    Scopes nest, and each run around a call is charged once. A plain one never changes the flow: see `Enforcer`.

    Args:
        budget: What `remaining()` tells of inside.
        rounds_used: Gives the rounds that have been used of that budget's `attempts`, if it holds them.
    """

    shares_run = False
    """Whether a subgraph with the tally may take part in this run. Otherwise it has one of its own."""
    failure: BoundedError | None = None
    """An error that the scope raises when it ends, even if the code inside has caught it."""
    has_returned = False
    """Whether the code has ended by itself. Work that it started is then counted only while the run goes on."""
    stand_ins: dict[Scope, Scope] | None = None
    """For scopes further out, those that take their place for the code inside this one."""
    running: Any = None
    """What holds the graphs that are called inside, if anything does."""
    was_cancelled = False

    def __init__(
        self,
        task: Task | None,
        account: Account,
        budget: Budget | None = None,
        rounds_used: Callable[[], int] | None = None,
    ) -> None:
        self.task, self.account, self.budget, self.rounds_used = task, account, budget, rounds_used
        outer = place.get().scope
        if not (outer and outer.account.run is account.run):
            of_task = [scope for scope in account.scopes if scope.shares_run]
            outer = of_task[-1] if of_task else account.run.around
        self.outer: Scope | None = outer
        self.calls_under_way: set[OpenCall] = set()
        self.charges_under_way: list[Future[Any]] = []
        """The charges to quotas that were made inside. The scope ends only once they have landed."""

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self:
                return self._run(function, args, kwargs)
        finally:
            if self.charges_under_way:
                wait(self._charges_to_wait_for(is_blocking=True), self._patience())

    async def acall(self, function: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
        try:
            with self:
                return await self._arun(function, args, kwargs)
        finally:
            for charge in self._charges_to_wait_for(is_blocking=False) if self.charges_under_way else ():
                await until_done(charge, self._patience())

    def _run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def _arun(self, function: Callable[..., Awaitable[Any]], args: Any, kwargs: Any) -> Awaitable[Any]:
        return function(*args, **kwargs)

    def _patience(self) -> float | None:
        """How long to wait for a charge. It lands later anyway, so a ledger that is down must not use up a deadline."""
        left = limits.seconds_left(self.budget, self.account.worked()) if self.budget else None
        return None if left is None else min(max(left / 4, 0), threading.TIMEOUT_MAX)

    def _charges_to_wait_for(self, *, is_blocking: bool) -> list[Future[Any]]:
        """The charges to quotas that this scope must wait for as it ends.

        They are handed to the scope around it instead if waiting would delay a cancellation or block an event loop.
        """
        around = place.get().scope
        if not self.was_cancelled and not (is_blocking and around and is_on_event_loop()):
            return list(self.charges_under_way)
        if around:
            around.charges_under_way.extend(self.charges_under_way)
        return []

    def __enter__(self) -> None:
        """Become the innermost scope."""
        _, tool, calls = place.get()
        self._token = place.set(Place(self, tool, calls))
        self.account.scopes.append(self)
        self.account.budget = self.budget or self.account.budget

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.abandon_calls()
        self.was_cancelled = error is not None and not isinstance(error, Exception)
        # Code that was cut short may have left a thread of its own working, which must go on being refused.
        self.has_returned = error is None or not isinstance(error, asyncio.CancelledError | BudgetExceeded)
        place.reset(self._token)
        if self in self.account.scopes:
            self.account.scopes.remove(self)
        if error is None and self.failure:
            raise self.failure

    def abandon_calls(self) -> None:
        """Settle the calls whose end has not been heard. LangChain tells nobody when one is cancelled."""
        while self.calls_under_way:
            self.calls_under_way.pop().abandon()

    def held_quotas(self) -> Any:
        """Its `HeldQuotas`, if it has any."""

    def heard_reply(self, reply: AIMessage) -> None:
        """A model inside has asked for tool calls."""

    def stop_run(self, stop: Stop) -> bool:
        """End the whole run that this scope holds, if it holds one, and return whether it does."""
        return False

    def admit_write(self) -> None:
        """Raise if no guarded write may begin inside."""

    def admit_tool(self, name: str, call_id: str | None, arguments: object) -> None:
        """Raise if this tool must not start inside."""


class Listener(BaseCallbackHandler):
    """What this file needs of the callback handler of an invocation."""

    channel: Any = None
    """The invocation's `TallyChannel`, until it is over."""


def scopes_around(listener: Listener | None = None, namespace: str | None = None) -> list[Scope]:
    """The scopes around the running code, innermost first. Each task of a graph with the tally has at least one.

    A callback passes its own handler and namespace, since a thread that was handed only a config has no context.
    """
    listener = listener or handler_in(var_child_runnable_config.get(), Listener)
    scopes, channel = _outwards(scope := place.get().scope), listener and listener.channel
    if not channel or (scope and scope.account.run is channel.run):
        return scopes
    if scopes and any(each.account.run is channel.run for each in scopes):
        return scopes
    if namespace is None:
        namespace = namespace_in((var_child_runnable_config.get() or {}).get("metadata"))
    return _outwards(_scope_of_task(channel, namespace))


def scopes_of_config(config: Mapping[str, Any] | None) -> list[Scope]:
    """The scopes around a call that is given this config, or a tool's run that is given these keywords."""
    return scopes_around(handler_in(config, Listener), namespace_in(config and config.get("metadata")) or None)


def _outwards(scope: Scope | None) -> list[Scope]:
    scopes: list[Scope] = []
    stand_ins: dict[Scope, Scope] = {}
    while scope:
        if not scope.has_returned or scope.account.run.is_open:
            scopes.append(stand_ins.get(scope, scope))
        if scope.stand_ins:
            stand_ins = scope.stand_ins | stand_ins
        scope = scope.outer
    return scopes


def _scope_of_task(channel: Any, namespace: str) -> Scope:
    """The latest scope of the run's task that `namespace` lies in. It is made here if the task has none."""
    run = channel.run
    tasks = run.invocation.tasks()
    found = next(filter(None, map(tasks.get, reversed(task_ids_in(namespace)))), None)
    nodes = [] if found else [node for node in nodes_in(namespace) if node in run.invocation.node_names]
    if not (found or nodes):
        # A nested graph with a thread of its own begins a new namespace, so only the step can tell whose call it is.
        found = next((task for task in list(tasks.values()) if not task.writes), None)
    task = Task(found.config) if found else None
    node = task.name if task else nodes[0] if nodes else ""
    account = channel.account(task.id if task else NO_TASK + node, node)
    with account.run.lock:
        if not account.scopes:
            account.scopes.append(scope := Scope(task, account))
            scope.shares_run = True
        return account.scopes[-1]  # type: ignore[no-any-return]


def one_for_each_run(scopes: list[Scope]) -> list[Account]:
    """The innermost account of each run. What a subgraph spends reaches its parent anyway."""
    if len(scopes) == 1:
        return [scopes[0].account]
    return list({scope.account.run.root: scope.account for scope in reversed(scopes)}.values())[::-1]


def _note_write(identity: str, name: str, state: WriteState) -> None:
    """Keep each run around a guarded write informed of it, so that none ends as completed while it is in doubt."""
    scopes = scopes_around()
    for scope in scopes if state == "running" else ():
        scope.admit_write()
    for account in one_for_each_run(scopes):
        with account.run.lock:
            if state == "settled":
                account.run.open_writes.pop(identity, None)
            else:
                account.run.open_writes[identity] = name


Budgets.note_write = _note_write
