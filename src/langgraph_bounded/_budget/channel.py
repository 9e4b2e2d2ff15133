"""The channel that holds the tally, and ties a run to LangGraph's steps."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Self

from langgraph.channels import BaseChannel
from langgraph.constants import START

from .. import _clock, _langgraph
from .._errors import UsageError
from .._langgraph import Task
from .report import MIXINS
from .run import Account, Run
from .tally import KEY, Tally, fresh, opened
from .wiring import closed_at_end

# The account of the metered node that is running. A graph called inside it begins a run of its own.
metered_account: ContextVar[Account | None] = ContextVar("bounded_metered_account", default=None)


class TallyChannel(BaseChannel[Any, Any, Any]):
    """Ignores every value written to it, so that no input, cache or returned state can change the tally."""

    __slots__ = ("_begun", "_host", "_opened_at", "run")
    run: Run
    _begun: bool
    _opened_at: float
    # The task of another graph that this one was called in.
    _host: Task | None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TallyChannel)

    @property
    def ValueType(self) -> Any:
        return self.typ

    @property
    def UpdateType(self) -> Any:
        return self.typ

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = type(self)(self.typ, self.key)
        invocation = _langgraph.opening_invocation()
        stored = fresh() if _langgraph.is_missing(checkpoint) else opened(checkpoint)
        channel.run = Run(stored, invocation)
        channel._opened_at = _clock.monotonic()
        channel._begun = False
        host = channel._host = _langgraph.current_task() if invocation else None
        if host and "parent" in stored and stored["parent"]["task"] == host.id and (parent := account_of(host)):
            channel.run.join(parent, host)
        return channel

    def copy(self) -> Any:
        return _Preview(self)

    def is_available(self) -> bool:
        return True

    def get(self) -> Tally:
        return self.run.tally

    def begin(self) -> None:
        """New input: begin a run, or in a subgraph join the parent's."""
        if self._begun:
            return
        self._begun = True
        self.run = Run(fresh(), self.run.invocation)
        self.run.start_clock_at(self._opened_at)
        if self._host and (parent := self._sharing_parent(self._host)):
            self.run.join(parent, self._host)

    def _sharing_parent(self, host: Task) -> Account | None:
        parent, metered = account_of(host), metered_account.get()
        if not (parent and parent.run.invocation and self.run.invocation) or (metered and metered.run is parent.run):
            return None
        shares = parent.run.invocation.is_subgraph(host.name) or self.run.invocation.input_has(KEY)
        return parent if shares else None

    def update(self, values: Sequence[Any]) -> bool:
        step = _langgraph.step_being_applied()
        if self.run.invocation and not self.run.invocation.started:
            return False
        if step.begins_run:
            self.begin()
        self._begun = False
        self.run.commit(step)
        return True

    def finish(self) -> bool:
        run = self.run
        if not run.invocation or run.exited or not run.invocation.started or run.invocation.has_more_to_run():
            return False
        run.tally = closed_at_end(run.tally, run.invocation)
        run.invocation.emit_final_values()
        parent, outer = run.parent, run.parent.run.invocation if run.parent else None
        if parent and run.parent_task and outer and outer.is_subgraph(parent.node):
            parent.save(run.parent_task)
        return True


class _Preview:
    """The channel as a router reads it: with what the running step has spent."""

    __slots__ = ("_run",)

    def __init__(self, channel: TallyChannel) -> None:
        self._run = channel.run

    def update(self, values: Sequence[Any]) -> bool:
        return False

    def is_available(self) -> bool:
        return True

    def get(self) -> Tally:
        return self._run.whole()


def account_of(task: Task) -> Account | None:
    channel = task.channels.get(KEY)
    if type(channel) is not TallyChannel:
        return None
    if channel.run.invocation is None:
        _langgraph.check_is_edit(task)
    if task.name == START:
        channel.begin()
    return channel.run.account(task.id, task.name)


def missing_mixin(user: str, node: str) -> str:
    return f"{user} at node {node!r} needs the library's keys in the state. Let the state inherit from {MIXINS}."


def current(user: str) -> tuple[Task, Account]:
    """The running task and its account. `user` is the public name that needs them."""
    task = _langgraph.current_task()
    if task is None:
        raise UsageError(f"{user} works only inside a running graph. Add it to a StateGraph, and invoke that.")
    account = account_of(task)
    if account is None:
        raise UsageError(missing_mixin(user, task.name))
    return task, account
