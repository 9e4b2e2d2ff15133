"""The channel that holds the tally, and ties a run to LangGraph's steps."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, Self, cast

from langgraph.channels import BaseChannel
from langgraph.constants import START

from .._budget.report import MIXINS
from .._budget.tally import KEY, Tally, fresh, opened
from .._errors import BudgetExceeded, UsageError
from .._history.in_state import reply_among
from .._history.unfinished import ended_early
from .._langgraph import private
from .._langgraph.invocation import (
    NO_INVOCATION,
    Invocation,
    Step,
    invocation_being_opened,
    is_missing,
    notes_of_state_being_read,
    require_no_loop,
    step_being_applied,
)
from .._langgraph.task import Task, current_task
from .._shared import clock
from . import resume
from .run import Account, Run
from .stopping import as_last_report, ended_tally, log_run_end


class EnclosingMeter(NamedTuple):
    """What a graph that starts inside a meter needs to know of it."""

    account: Account
    shares_run: bool
    """Whether a graph that is called inside the meter may take part in its run. Otherwise it begins its own."""


enclosing_meter: ContextVar[EnclosingMeter | None] = ContextVar("bounded_enclosing_meter", default=None)


class StepObserver(Protocol):
    """How `with_budget` adds to a tally."""

    def step_ended(self, step: Step, tally: Tally) -> None: ...
    def run_ended(self, tally: Tally) -> Tally: ...


class TallyChannel(BaseChannel[Any, Any, Any]):
    """Holds the tally. It ignores what is written to it, so that no input, cache or returned state can change that.

    The compiled graph has an empty one. `from_checkpoint` makes another for each invocation, which has the `run`.
    """

    run: Run
    invocation: Invocation | None = None
    """`None` while the state is only being read or edited."""
    caller: Task | None = None
    """The task of another graph that this one was called in."""
    _earlier_exits: int | None = None
    """How many invocations left the first step unfinished. It is `None` until their notes have been read."""
    is_in_schema = True
    """False if the graph has the tally only from `with_budget`."""
    observer: StepObserver | None = None
    _parent: Account | None = None
    """The account that a graph without the tally in its state takes part in, under `with_budget`."""
    _has_begun = False
    _is_exiting = False
    _has_finished = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TallyChannel)

    @property
    def ValueType(self) -> Any:
        return self.typ

    @property
    def UpdateType(self) -> Any:
        return self.typ

    def blank(self) -> Self:
        return type(self)(self.typ, self.key)

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = self.blank()
        if invocation := invocation_being_opened():
            channel.open(checkpoint, invocation, current_task())
        else:
            channel.run = Run(fresh() if is_missing(checkpoint) else opened(checkpoint))
            resume.show_unfinished_step(channel.run, notes_of_state_being_read())
        return channel

    def open(self, checkpoint: Any, invocation: Invocation, caller: Task | None) -> None:
        """Go on with the stored run. If the invocation turns out to have new input, `begin` replaces it."""
        stored = fresh() if is_missing(checkpoint) else opened(checkpoint)
        self.run, self.invocation, self.caller = Run(stored, invocation), invocation, caller
        self._opened_at = clock.monotonic()
        self._is_in_metered_node = bool((meter := enclosing_meter.get()) and not meter.account.is_closed)
        invocation.on_exit(self._close)
        if caller and "parent" in stored and stored["parent"]["task"] == caller.id and (parent := account_of(caller)):
            self.run.join(parent, caller)

    def join_unasked(self, checkpoint: Any, invocation: Invocation, caller: Task, parent: Account) -> None:
        """Make a nested graph whose state has no tally take part in its caller's run, for `with_budget`."""
        self._parent, self.is_in_schema = parent, False
        self.open(checkpoint, invocation, caller)
        if not self.run.parent:
            self.begin()

    def begin(self) -> None:
        """Begin a run for new input, or take part in that of the calling task."""
        if self._has_begun:
            return
        self._has_begun = True
        replaced, self.run = self.run, Run(fresh(), self.invocation or NO_INVOCATION)
        replaced.close()
        if self.invocation:
            self.run.wide.catch_up(clock.monotonic() - self._opened_at)
        if self.caller and (parent := self._parent or self._account_to_share(self.caller)):
            self.run.join(parent, self.caller)

    def _account_to_share(self, caller: Task) -> Account | None:
        """The calling task's account, if this graph is its node or was handed its state."""
        parent, meter = account_of(caller), enclosing_meter.get()
        if not (parent and parent.run.invocation.is_running and self.invocation):
            return None
        if meter and not meter.shares_run and meter.account.run is parent.run:
            return None
        # A budget in a subgraph of a plain graph is for that subgraph alone, and `with_budget` must not tighten it.
        if not cast("TallyChannel", caller.channels[KEY]).is_in_schema:
            return None
        return parent if parent.run.invocation.is_subgraph(caller.name) or self.invocation.input_has(KEY) else None

    def resume(self) -> None:
        """Load what earlier invocations spent in the step that this one begins with. Only the first call does."""
        if self._earlier_exits is None and self.invocation:
            with self.run.wide.lock:
                if self._earlier_exits is None:
                    self.invocation.on_exit(self._keep_unfinished_step)
                    self._earlier_exits = resume.resume_step(self.run, self.invocation)

    def copy(self) -> Any:
        return _Preview(self.run)

    def is_available(self) -> bool:
        return True

    def get(self) -> Tally:
        return self.run.tally if self.invocation else self.run.current_tally()

    def update(self, values: Sequence[Any]) -> bool:
        """End the step. LangGraph calls this after every step, with or without values."""
        return self.apply(step_being_applied())

    def apply(self, step: Step) -> bool:
        """Add the accounts of `step` to the tally, and return whether the channel has changed."""
        if not self.invocation:
            require_no_loop()
        elif self.invocation.is_applying_input():
            return False
        if step.begins_run:
            self.begin()
        self._has_begun = False
        self.resume()
        if step.ran and not self.invocation:
            resume.load_finished_tasks(self.run, step)
        is_node_step = step.ran and not step.begins_run
        self.run.commit(counts_step=is_node_step)
        if is_node_step and any(ended_early(reply_among(task.writes)) for task in step.tasks):
            self.run.tally["unfinished_at"] = self.run.step_count
        if self.observer:
            self.observer.step_ended(step, self.run.tally)
        return True

    def finish(self) -> bool:
        """End the run. LangGraph calls this after a step that triggered no node."""
        run, invocation = self.run, self.invocation
        if not invocation or self._is_exiting or invocation.is_applying_input() or invocation.has_more_to_run():
            return False
        self._has_finished = True
        if self.observer:
            run.tally = self.observer.run_ended(run.tally)
        run.set_tally(ended_tally(run))
        self.show_ending(invocation)
        if self._parent:
            run.rejoins_on_resume = False  # It is joined before its first step, and a resume finds none left.
        if run.parent and run.parent.run.invocation.is_subgraph(run.parent.node):
            resume.save(run.parent, run.parent_task)
        return True

    def show_ending(self, invocation: Invocation) -> None:
        invocation.emit_final_values(KEY)

    def _keep_unfinished_step(self, error: BaseException | None) -> None:
        self._is_exiting = True
        assert self.invocation
        resume.keep_unfinished_step(self.run, self.invocation, self._earlier_exits or 0)

    def _close(self, error: BaseException | None) -> None:
        # No state comes back from this run, so the error is the only place where it can tell of an unknown write.
        if isinstance(error, BudgetExceeded) and (last := as_last_report(self.run, error.report)) is not error.report:
            error.report, error.args = last, (str(last),)
        if (self._has_finished or error) and not (self.run.parent or self._is_in_metered_node):
            log_run_end(self.run, error)
        self.run.close()
        self.caller = self._parent = None


class _Preview:
    """The channel as a router reads it, with what the running step has spent."""

    __slots__ = ("_run",)

    def __init__(self, run: Run) -> None:
        self._run = run

    def update(self, values: Sequence[Any]) -> bool:
        return False

    def is_available(self) -> bool:
        return True

    def get(self) -> Tally:
        return self._run.current_tally()


def has_tally(task: Task) -> bool:
    return isinstance(task.channels.get(KEY), TallyChannel)


def account_of(task: Task) -> Account | None:
    """The task's account. There is none if its state lacks the tally, or if the task has ended."""
    channel = task.channels.get(KEY)
    if not isinstance(channel, TallyChannel):
        return None
    if task.is_edit != (channel.invocation is None):
        raise private.unsupported("a node is running, but its graph's loop was not found")
    # Work that a task started can outlive it, with a copy of its context.
    if not task.is_edit and task.id not in channel.run.invocation.tasks():
        return None
    if task.name == START:
        channel.begin()
    channel.resume()
    return channel.run.account(task.id, task.name)


def caller_of(task: Task) -> Task | None:
    """The task of another graph in which the graph of `task`, which has the tally, was called."""
    return cast("TallyChannel", task.channels[KEY]).caller


def missing_mixin(feature: str, node: str) -> str:
    return f"{feature} at node {node!r} needs the library's keys in the state. Let the state inherit from {MIXINS}."


def current(feature: str) -> tuple[Task, Account]:
    """The running task and its account. `feature` is the public name that needs them, for errors."""
    task = current_task()
    if task and not has_tally(task):
        raise UsageError(missing_mixin(feature, task.name))
    if not (task and (account := account_of(task))):
        raise UsageError(f"{feature} works only inside a running graph. Add it to a StateGraph, and invoke that.")
    return task, account
