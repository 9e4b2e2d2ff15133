"""A hook before each step of any graph, and the changes that can be made to that step.

Before a step, when its tasks are known and none has started, LangGraph asks the run's `RunControl` whether to drain.
`StepHook` is a control that uses this moment.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda, RunnableSequence
from langgraph.channels import BaseChannel
from langgraph.constants import START
from langgraph.runtime import RunControl
from langgraph.types import Send

from . import private
from .edges import is_join
from .invocation import Invocation
from .nodes import Write
from .private import fails_closed

# From a callback up to `Pregel.stream` there are at most this many frames.
_FRAMES_TO_STREAM = 6

_changed_nodes: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class StepHook(RunControl):
    """Calls `before_step(loop, caller)`, and otherwise answers as the control that it stands in for.

    Args:
        caller: Anything that tells `before_step` where the graph was called from.
    """

    def __init__(self, control: RunControl | None, before_step: Callable[[Any, Any], None], caller: Any) -> None:
        self.control: RunControl = control.control if isinstance(control, StepHook) else control or RunControl()
        self._before_step, self.caller = before_step, caller

    def request_drain(self, reason: str = "shutdown") -> None:
        self.control.request_drain(reason)

    @property
    def drain_reason(self) -> str | None:
        return self.control.drain_reason

    @property
    def drain_requested(self) -> bool:
        frame = sys._getframe(1)
        if frame.f_code is private.PregelLoop.tick.__code__:
            self._before_step(frame.f_locals["self"], self.caller)
        return self.control.drain_requested


@fails_closed
def hook_own_steps(invocation: Invocation, before_step: Callable[[Any, Any], None]) -> Any:
    """Have `before_step` called for an invocation that is opening, and return its hook's `caller` if it had one."""
    loop, real_loop, tick = invocation.loop, invocation.loop_reference, private.PregelLoop.tick
    caller = loop.control.caller if isinstance(loop.control, StepHook) else None
    loop.control = StepHook(loop.control, before_step, caller)

    def checked_tick() -> bool:
        has_tasks: bool = tick(real_loop())
        if has_tasks and not isinstance(loop.tasks, _WrappedTasks):
            raise private.unsupported("a step was about to run that the budget had not been asked about")
        return has_tasks

    loop.tick = checked_tick
    return caller


@fails_closed
def hook_starting_graph(before_step: Callable[[Any, Any], None], find_caller: Callable[[], Any]) -> None:
    """From an `on_chain_start` callback: if that chain is a graph, have `before_step` called for it.

    A graph hands its control to those that it calls, but one with a `thread_id` of its own drops it. Callbacks reach
    them all.
    """
    # The frames are known by name, because a tracer may have wrapped the methods.
    frame: FrameType | None = sys._getframe(3)
    for _ in range(_FRAMES_TO_STREAM):
        if frame is None:
            return
        if frame.f_code.co_qualname in ("Pregel.stream", "Pregel.astream") and "callback_manager" in frame.f_locals:
            hooks, caller = frame.f_locals["config"]["configurable"], find_caller()
            runtime = hooks.get(private.CONFIG_KEY_RUNTIME) or private.DEFAULT_RUNTIME
            hooks[private.CONFIG_KEY_RUNTIME] = runtime.override(control=StepHook(runtime.control, before_step, caller))
            return
        frame = frame.f_back


def is_task_start(tags: Sequence[str] | None) -> bool:
    """Whether the tags of an `on_chain_start` callback are those of a graph's task."""
    return any(tag.startswith("graph:step:") for tag in tags or ())


@fails_closed
def channel_of(loop: Any, key: str) -> object:
    return loop.channels.get(key)


@fails_closed
def add_channel(loop: Any, key: str, channel: BaseChannel[Any, Any, Any]) -> Any:
    """Give one invocation a channel that its graph lacks, and return what its checkpoint has stored under `key`."""
    loop.channels[key] = channel
    if loop.interrupt_before or loop.interrupt_after:
        # A resume passes a breakpoint only if it has seen every change. It cannot see a channel that is added later.
        versions = loop.checkpoint["channel_versions"].values()
        never_newer = "~" if any(isinstance(version, str) for version in versions) else sys.maxsize
        loop.checkpoint["versions_seen"].setdefault(private.INTERRUPT, {})[key] = never_newer
    return loop.checkpoint["channel_values"].get(key, private.MISSING)


@fails_closed
def with_task_calls(config: RunnableConfig, around: Callable[..., Any]) -> RunnableConfig:
    """A config under which each call of a `@task` is `around(call, function, (args, kwargs), **options)`."""
    hooks = config["configurable"]
    call = hooks[private.CONFIG_KEY_CALL]

    def wrapped(*args: Any, **options: Any) -> Any:
        return around(call, *args, **options)

    return {**config, "configurable": hooks | {private.CONFIG_KEY_CALL: wrapped}}


class CallPaths(NamedTuple):
    """What tells a call of a `@task` from the others in its step, and the same for the task that made it."""

    own: object
    caller: object


def paths_of_task_call(task: Any) -> CallPaths | None:
    """It is `None` for the task of a node."""
    path = task.path
    return CallPaths(path, path[1]) if path[0] == private.PUSH and type(path[1]) is tuple else None


class _WrappedTasks(dict[str, Any]):
    """A step's tasks. LangGraph adds those of error handlers and of `@task` in mid-step, and they are wrapped too."""

    wrap: Callable[[Any], Any]

    def __setitem__(self, task_id: str, task: Any) -> None:
        object.__setattr__(task, "proc", self.wrap(task))
        super().__setitem__(task_id, task)


class Steps:
    """Reads and changes the step that an invocation is about to run.

    Its tasks are LangGraph's own. Outside this folder, only their `id`, `name`, `input`, `config`, `writes` and `proc`
    (what runs: the node, then its edges) are used.
    """

    _breakpoints: tuple[Any, Any] | None = None

    @fails_closed
    def __init__(self, invocation: Invocation) -> None:
        loop = self._loop = invocation.loop
        self.hidden: set[str] = set()
        self.graph_key = id(loop.nodes)
        """The same for every invocation of one graph."""
        self.is_entrypoint = START not in loop.nodes and all(node.triggers == [START] for node in loop.nodes.values())

    @fails_closed
    def has_new_input(self) -> bool:
        """Whether the invocation's first step takes input, as opposed to going on from a checkpoint."""
        loop = self._loop
        if self.is_entrypoint or START in loop.nodes:
            return any(START in task.triggers for task in loop.tasks.values())
        return bool(loop.checkpoint_metadata["source"] == "input")

    def was_begun_before(self) -> bool:
        """Whether an earlier invocation ran some of this step, and was interrupted or failed."""
        loop = self._loop
        return any(owner in loop.tasks for owner, _, _ in loop.checkpoint_pending_writes)

    def wrap_tasks(self, wrap: Callable[[Any], Any]) -> None:
        """Run `wrap(task)` in place of each task's `proc`, also for tasks that are added in mid-step."""
        tasks = _WrappedTasks()
        tasks.wrap = wrap
        for task in self._loop.tasks.values():
            tasks[task.id] = task
        self._loop.tasks = tasks

    @fails_closed
    def with_node_changed(self, task: Any, change: Callable[[Any], Any]) -> Any:
        """What the task would run if its node were `change(node)`. That is worked out once for each node."""
        node = self._loop.nodes[task.name]
        if node not in _changed_nodes:
            _changed_nodes[node] = node.copy({"bound": change(node.bound)}).node
        return _changed_nodes[node] if task.proc is node.node else task.proc

    @fails_closed
    def replace(self, task: Any, node: Callable[[Any], Any], anode: Any = None, *, keeps_edges: bool) -> None:
        """Run `node` in place of the task's own. The step still uses up the task's triggers and `Send`s."""
        stand_in: Runnable[Any, Any] = RunnableLambda(node, anode)
        if keeps_edges:
            stand_in = RunnableSequence(stand_in, *task.writers)
        for field, value in (("proc", stand_in), ("cache_key", None), ("timeout", None)):
            object.__setattr__(task, field, value)

    def nodes_triggered(self, writes: Sequence[Write]) -> Iterator[str]:
        """The nodes that a task's writes lead to, by edge, `Command` or `Send`."""
        triggered = self._loop.trigger_to_nodes
        for channel, value in writes:
            yield from (value.node,) if channel == private.TASKS else triggered.get(channel, ())

    @fails_closed
    def writes_to_run(self, node: str, replaced: Sequence[Any]) -> list[Write]:
        """The writes that lead to `node`: by an edge, or by the `Send`s of its tasks that have been replaced."""
        sent = [task for task in replaced if task.path[0] == private.PUSH and task.input is not None]
        return [(private.TASKS, Send(node, task.input)) for task in sent] or [
            (self._loop.nodes[node].triggers[0], None)
        ]

    @fails_closed
    def hide(self, task_id: str) -> None:
        """Keep a task out of the `updates` stream, since its node has not run, or has not ended."""
        if not self.hidden:
            emit, loop, hidden = private.PregelLoop._emit, self._loop, self.hidden

            def emit_shown(mode: str, values: Any, *args: Any, **kwargs: Any) -> None:
                if not (values is private.map_output_updates and args[1][0][0].id in hidden):
                    emit(loop, mode, values, *args, **kwargs)

            loop._emit = emit_shown
        self.hidden.add(task_id)

    def send_update(self, name: str, update: Any) -> None:
        self._loop._emit("updates", lambda: iter([{name: update}]))

    @fails_closed
    def write_for_one_more_step(self, node: str, node_input: Any) -> Write:
        """A write that makes a task of `node` in the next step, for the hook to replace."""
        if node == START:  # A task of that name would begin a new run.
            node = next(name for name in self._loop.nodes if name != START)
        # LangGraph makes the cache key before it asks the hook, and that needs a real input.
        needs_input = self._loop.nodes[node].cache_policy or self._loop.cache_policy
        return private.TASKS, Send(node, node_input if needs_input else None)

    @fails_closed
    def writes_to_fill_joins(self, still_to_run: set[str]) -> list[Write]:
        """The writes that complete each half-full join, so that it fires in this turn and not in the next."""
        joins = {key: channel for key, channel in self._loop.channels.items() if is_join(channel) and channel.seen}
        return [(key, node) for key, join in joins.items() for node in sorted(join.names - join.seen - still_to_run)]

    def let_run_on(self) -> None:
        """Make room for one more step after this one, whatever `recursion_limit` says."""
        self._loop.stop = max(self._loop.stop, self._loop.step + 2)

    def ignore_breakpoints(self) -> None:
        self._breakpoints = self._breakpoints or (self._loop.interrupt_before, self._loop.interrupt_after)
        self._loop.interrupt_before = self._loop.interrupt_after = ()

    def heed_breakpoints(self) -> None:
        """Undo `ignore_breakpoints`."""
        if self._breakpoints:
            self._loop.interrupt_before, self._loop.interrupt_after = self._breakpoints

    @fails_closed
    def error_handler_of(self, node: str) -> str | None:
        return self._loop.nodes[node].error_handler_node if node in self._loop.nodes else None

    def pending_notes(self) -> dict[str, Any]:
        """By task id, the notes that finished tasks of this step have stored."""
        pending = list(self._loop.checkpoint_pending_writes)
        return {owner: value for owner, key, value in pending if key == private.NO_WRITES}
