"""The channel that holds the tally, and ties a run to LangGraph's steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, Self, cast
from uuid import uuid4

from langgraph.channels import BaseChannel
from langgraph.constants import START

from .._budget.report import MIXINS
from .._budget.tally import KEY, SPEND, Stop, Tally, fresh, only, opened
from .._errors import BudgetExceeded, UsageError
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
from .._langgraph.namespaces import namespace_in, tool_call_in
from .._langgraph.task import Task, current_task
from .._shared import clock
from . import replies, resume
from .batches import settle_batches
from .meter import Meter
from .run import Account, Run
from .scope import Scope, place, scopes_around
from .stopping import as_last_report, ended_tally, log_run_end
from .stuck_calls import let_routers_follow_refusals
from .tools import running_tool


class StepObserver(Protocol):
    """How `with_budget` adds to a tally."""

    judges_ending: bool
    has_closed: bool

    def step_ended(self, step: Step, tally: Tally) -> None: ...
    def run_ended(self, tally: Tally) -> Tally: ...
    def show_ending(self) -> None: ...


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
    meter: Meter | None = None
    is_in_tool = False
    """Whether the graph was called by a tool, as a sub-agent."""
    _earlier_ending: Stop | None = None
    """The label of the ending that the latest step has followed. It stays if that step is only an edit."""
    _read_tasks: set[str] | None = None
    _is_first_step = True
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
            channel.meter = meter = Meter()
            outer = invocation.replace_listener(meter)
            if outer and outer.on_chain:
                meter.hear_chains(outer.on_chain)
            around = scopes_around(outer, namespace_in(invocation.caller_metadata()))
            channel.open(checkpoint, invocation, current_task(), next(iter(around), None))
            meter.channel = channel
        else:
            channel.run = Run(fresh() if is_missing(checkpoint) else opened(checkpoint))
            resume.load_spend_of_step(channel.run, notes_of_state_being_read())
        return channel

    def open(self, checkpoint: Any, invocation: Invocation, caller: Task | None, around: Scope | None) -> None:
        """Go on with the stored run. If the invocation turns out to have new input, `begin` replaces it."""
        stored = fresh() if is_missing(checkpoint) else opened(checkpoint)
        self.run, self.invocation, self.caller = Run(stored, invocation), invocation, caller
        self._opened_at = clock.monotonic()
        self.run.around = around
        self.is_in_tool = bool(running_tool() or tool_call_in(invocation.caller_metadata()))
        self._is_nested = bool(around and not around.account.is_closed)
        invocation.on_exit(self._close)
        invocation.on_exit(self._keep_unfinished_step, may_store=True)
        let_routers_follow_refusals(invocation)
        if caller and "parent" in stored and stored["parent"]["task"] == caller.id and (parent := account_of(caller)):
            self.run.join(parent, caller)

    def join_unasked(
        self,
        checkpoint: Any,
        invocation: Invocation,
        caller: Task,
        parent: Account | None,
        around: Scope,
        is_resumed: bool,
    ) -> None:
        """Give a nested graph a tally that its state lacks. With a `parent`, it takes part in that run."""
        self._parent, self.is_in_schema = parent, False
        self.open(checkpoint, invocation, caller, around)
        if not self.run.parent:
            # An edit of the parent gives the calling task a new id, and has added the spend so far to the parent's.
            loops = only(self.run.tally, ("steps", "loops", "walk")) if is_resumed else {}
            self.begin()
            self.run.tally.update(loops)

    def begin(self) -> None:
        """Begin a run for new input, or take part in that of the calling task."""
        # LangGraph takes an edit for input while the first node is paused, since no other node has written yet.
        is_edit_of_paused_run = not self.invocation and self.run.spent and not self.run.step_count
        if self._has_begun or is_edit_of_paused_run:
            return
        self._has_begun = True
        replaced, self.run = self.run, Run(fresh() | {"run_id": uuid4().hex[:16]}, self.invocation or NO_INVOCATION)
        self.run.around = replaced.around
        replaced.close()
        if self.invocation:
            self.run.catch_up(clock.monotonic() - self._opened_at)
        if self.caller and (parent := self._parent or self._account_to_share(self.caller)):
            self.run.join(parent, self.caller)

    def _account_to_share(self, caller: Task) -> Account | None:
        """The calling task's account, if this graph is its node or was handed its state."""
        parent, around = account_of(caller), self.run.around
        if not (parent and parent.run.invocation.is_running and self.invocation):
            return None
        if around and not around.shares_run and around.account.run is parent.run:
            return None
        # A budget in a subgraph of a plain graph is for that subgraph alone, and `with_budget` must not tighten it.
        if not cast("TallyChannel", caller.channels[KEY]).is_in_schema:
            return None
        return parent if parent.run.invocation.is_subgraph(caller.name) or self.invocation.input_has(KEY) else None

    def resume(self) -> None:
        """Load what earlier invocations spent in the step that this one begins with. Only the first call does."""
        if self._earlier_exits is None and self.invocation:
            with self.run.lock:
                if self._earlier_exits is None:
                    self._earlier_exits = resume.resume_step(self.run, self.invocation)

    def account(self, task_id: str, node: str) -> Account:
        """The account of a task of the current step."""
        if node == START:
            self.begin()
        self.resume()
        return self.run.account(task_id, node)

    def copy(self) -> Any:
        return _Preview(self.run)

    def is_available(self) -> bool:
        return True

    def checkpoint(self) -> Tally:
        return self.run.tally if self.invocation else self.run.current_tally()

    def get(self) -> Tally:
        return self.tally_at_interrupt() or self.checkpoint()

    def tally_at_interrupt(self) -> Tally | None:
        """For the result of a run that a task has just paused: the tally with what its unfinished step has paid."""
        run = self.run
        if not (run.accounts and run.spent.get("nodes") != run.tally.get("nodes") and run.invocation.is_pausing()):
            return None
        with run.lock:  # Calls of tools are left out, since a resume admits them again.
            return run.stamped(run.tally | only(run.spent, SPEND - {"tool_calls", "tools"}))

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
            # `get_state` updates a channel that was written to a second time, with the same tasks.
            if (ids := {task.id for task in step.tasks}) == self._read_tasks:
                return True
            self._read_tasks = ids
            resume.load_finished_tasks(self.run, step)
        run, is_node_step = self.run, step.ran and not step.begins_run
        if self.invocation and self._is_first_step:
            self._is_first_step = False
            resume.keep_writes_beside_mending(self.invocation, step)
            if is_node_step:
                resume.load_spend_of_calls(run, self.invocation)
        self._abandon_calls()
        with run.lock:
            noted, admitted = replies.note_replies(run, step) if is_node_step else {}, run.tally.get("admitted", {})
            self._earlier_ending = run.tally.get("ending")
            run.commit(counts_step=is_node_step)
            if "admitted" in run.tally and not step.begins_run:
                settle_batches(run, step, admitted)
            run.tally.pop("cut_length", None)
            run.tally.update(noted)
        if self.observer:
            self.observer.step_ended(step, self.run.tally)
        return True

    def _abandon_calls(self) -> None:
        """A task without a scope of the user's has one that nobody leaves, whose calls end with the step."""
        for account in list(self.run.accounts.values()):
            for scope in account.scopes[:1]:
                scope.abandon_calls()

    def finish(self) -> bool:
        """End the run. LangGraph calls this after a step that triggered no node."""
        run, invocation, step = self.run, self.invocation, step_being_applied()
        if (
            self._is_exiting
            or step.leaves_more_to_run()
            or (invocation.is_applying_input() if invocation else step.ran)
        ):
            return False
        if not invocation:  # An edit leaves nothing to run. A person's own words are not judged as a reply.
            run.tally = ended_tally(run, None, self._earlier_ending)
            return True
        self._has_finished = True
        if self.observer:
            run.tally = self.observer.run_ended(run.tally)
        state = Task(next(iter(invocation.tasks().values())).config, sees_own_writes=False)
        is_judged = bool(self.observer and self.observer.judges_ending)
        label = replies.label_at_the_end(run, state)
        run.tally = ended_tally(run, replies.missing_at_the_end(run, state, judges_reply=is_judged), label)
        self.show_ending(invocation)
        if self.observer:
            self.observer.show_ending()
        # One without the tally is joined before its first step, and a resume finds none left.
        run.rejoins_on_resume = invocation.saves_its_end() and not self._parent
        if run.parent and run.parent.run.invocation.is_subgraph(run.parent.node):
            resume.save(run.parent, run.parent_task)
        return True

    def show_ending(self, invocation: Invocation) -> None:
        """A stopped graph that has written none of its output would return `None`."""
        if invocation.has_output(KEY) or self._is_stopped():
            invocation.emit_final_values()

    def _is_stopped(self) -> bool:
        return "stop" in self.run.tally or bool(self.observer and self.observer.has_closed)

    def _keep_unfinished_step(self, error: BaseException | None) -> None:
        """Store the step's accounts. After an error, or if a reader has left the stream, tasks may still be running."""
        assert self.invocation
        self._is_exiting = self.run.is_over = True
        self.run.wake_waiters()
        self.invocation.wait_for_threads()
        self._abandon_calls()
        resume.keep_unfinished_step(self.run, self.invocation, self._earlier_exits or 0)

    def _close(self, error: BaseException | None) -> None:
        # No state comes back from this run, so the error is the only place where it can tell of an unknown write.
        if isinstance(error, BudgetExceeded) and (last := as_last_report(self.run, error.report)) is not error.report:
            error.report, error.args = last, (str(last),)
        if (self._has_finished or error) and not (self.run.parent or self._is_nested):
            log_run_end(self.run, error)
        self.run.close()
        self.caller = self._parent = None
        if self.meter:
            self.meter.channel = None


class _Preview:
    """The channel as a router reads it, with what the running step has spent and its own task has decided."""

    __slots__ = ("_run",)

    def __init__(self, run: Run) -> None:
        self._run = run

    def update(self, values: Sequence[Any]) -> bool:
        return False

    def is_available(self) -> bool:
        return True

    def get(self) -> Tally:
        run, task = self._run, current_task()
        account = run.accounts.get(task.id) if task else None
        return account.view() if account else run.tally | run.spent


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
    return channel.account(task.id, task.name)


def caller_of(task: Task) -> Task | None:
    """The task of another graph in which the graph of `task`, which has the tally, was called."""
    return cast("TallyChannel", task.channels[KEY]).caller


def is_in_tool(task: Task) -> bool:
    """Whether the graph of `task`, which has the tally, is a sub-agent that a tool has called."""
    return cast("TallyChannel", task.channels[KEY]).is_in_tool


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


def current_or_unstored(feature: str) -> tuple[Task | None, Account]:
    """As `current`. Outside a graph, or in a plain one that a run has called, nothing stores the account."""
    task = current_task()
    if task and (account := account_of(task)):
        return task, account
    around = scopes_around()
    if task and not has_tally(task) and not (around or place.get().scope):
        raise UsageError(missing_mixin(feature, task.name))
    run = Run(fresh())
    run.around = next(iter(around), None)
    return task, run.account("", task.name if task else feature)
