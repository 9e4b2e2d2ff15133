"""One call of `invoke` or `stream`, as a channel sees it.

LangGraph tells a channel only values. Which invocation opened it, and which tasks wrote, are read from the frames of
its callers.
"""

from __future__ import annotations

import functools
import inspect
import sys
import uuid
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from types import SimpleNamespace
from typing import Any, TypeVar

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langgraph.constants import START
from langgraph.pregel import Pregel

from . import private
from .edges import Links, branches_of, links_of
from .private import fails_closed

T = TypeVar("T")
H = TypeVar("H", bound=BaseCallbackHandler)

_LOOP_MEMBERS = """
    _emit _suppress_interrupt cache cache_policy channels checkpoint checkpoint_metadata checkpoint_ns
    checkpoint_pending_writes config control durability interrupt_after interrupt_before manager nodes output_keys
    put_writes status step stop submit tasks tick"""
_NO_LOOP = SimpleNamespace(
    cache=None, channels={}, checkpointer=None, config={"configurable": {}}, nodes={}, step=None, tasks={}
)
# The loops of the invocations that are running, by their `id`.
_running: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class Step:
    """The tasks that LangGraph runs side by side, and whose writes it then applies together."""

    __slots__ = ("begins_run", "channels", "ran", "tasks")

    def __init__(self, tasks: Sequence[Any], channels: Mapping[str, Any]) -> None:
        self.tasks, self.channels = tasks, channels
        self.begins_run = False
        self.ran = True
        """False for a caller's own writes: `update_state`, and `Command(update=...)` as input."""
        for task in tasks:
            self.begins_run |= task.name == START
            self.ran &= hasattr(task, "id")

    def notes(self, key: str) -> Iterator[tuple[str, str, Any]]:
        """The id and name of each task, with what it attached or wrote to `key`."""
        for task in self.tasks:
            for channel, value in task.writes:
                if channel in (private.NO_WRITES, key):
                    yield task.id, task.name, value

    def finished_task_ids(self) -> set[str]:
        """The tasks that a resume will not run again."""
        control = (private.ERROR, private.RESUME)
        return {task.id for task in self.tasks if any(channel not in control for channel, _ in task.writes)}

    def is_a_persons(self, task: Any) -> bool:
        """Whether the task is an edit or has had an answer from `interrupt()`, and leaves no work to a `Send`."""
        channels = {channel for channel, _ in task.writes}
        return (not self.ran or private.RESUME in channels) and private.TASKS not in channels

    @fails_closed
    def leaves_more_to_run(self) -> bool:
        """Whether a `Send` or a deferred node is waiting. LangGraph calls a channel's `finish` before those too."""
        return bool(self.channels[private.TASKS].is_available() or _deferred_triggers(self.channels))


@fails_closed
def _deferred_triggers(channels: Mapping[str, Any]) -> list[str]:
    return [
        key
        for key, channel in channels.items()
        if (isinstance(channel, private.LastValueAfterFinish) and not is_missing(channel.checkpoint()))
        or (isinstance(channel, private.NamedBarrierValueAfterFinish) and channel.seen == channel.names)
    ]


def step_being_applied() -> Step:
    """The step whose writes are being applied. Call it directly from a channel's `update` or `finish`."""
    frame = sys._getframe(2)
    if (
        frame.f_code is not private.apply_writes.__code__
        or not {"tasks", "channels"} <= (local := frame.f_locals).keys()
    ):
        raise private.unsupported(f"a channel was updated by {frame.f_code.co_name}")
    return Step(local["tasks"], local["channels"])


def require_no_loop() -> None:
    """Raise if a graph is running. A channel that saw no invocation open it would otherwise hold no limit."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code is not private.apply_writes.__code__:
        frame = frame.f_back
    if frame.f_back and isinstance(frame.f_back.f_locals.get("self"), private.PregelLoop):
        raise private.unsupported("a graph is running, but its loop was not found")


def is_missing(checkpointed: object) -> bool:
    """Whether `from_checkpoint` was given no stored value."""
    return checkpointed is private.MISSING


@functools.cache
def _require_members(loop_class: type) -> None:
    """Raise unless the class declares all that this folder uses of a loop, so that no run fails halfway for that."""
    declared = {*dir(loop_class), *(name for base in loop_class.__mro__ for name in inspect.get_annotations(base))}
    if missing := set(_LOOP_MEMBERS.split()) - declared:
        raise private.unsupported(f"a loop has no {min(missing)}")


class Invocation:
    """One call of `invoke` or `stream`, on a graph or a subgraph, while it runs.

    Attributes:
        loop: LangGraph's own object, for this folder only. It holds the channels, which hold this, so the link is weak.
    """

    @fails_closed
    def __init__(self, loop: Any = None) -> None:
        self.is_running = loop is not None
        self.loop: Any = weakref.proxy(loop) if loop else _NO_LOOP
        self.is_checkpointed = bool(self.loop.checkpointer)
        self.node_names: Collection[str] = self.loop.nodes.keys()
        self._found: dict[Hashable, Any] = {}
        if loop:
            _require_members(loop.__class__)
            self.loop_reference, self._executor = weakref.ref(loop), weakref.proxy(loop.submit.__self__)
            _running[id(loop)] = loop
            loop.stack.callback(_running.pop, id(loop), None)

    def remembered(self, find: Callable[..., T], *args: Hashable) -> T:
        """Call `find(self, *args)` once for each invocation. It must depend only on the graph's wiring."""
        if (found := self._found.get(key := (find, *args), self)) is self:
            found = find(self, *args)
            if self.is_running:
                self._found[key] = found
        return found  # type: ignore[no-any-return]

    def has_node(self, name: object) -> bool:
        """It is true of any name where the wiring is not known."""
        return name in self.node_names or not self.is_running

    def has_channel(self, key: str) -> bool:
        return key in self.loop.channels

    @fails_closed
    def node(self, name: str) -> object:
        """The node's function or Runnable."""
        return self.loop.nodes[name].bound if name in self.node_names else None

    def is_subgraph(self, name: str) -> bool:
        return isinstance(self.node(name), Pregel)

    def branches(self, name: str) -> Sequence[Any]:
        """The node's conditional edges, as `branches_of` gives them."""
        return branches_of(self.loop.nodes[name]) if name in self.node_names else ()

    def links(self) -> Mapping[str, Links]:
        return self.remembered(Invocation._find_links)

    def _find_links(self) -> Mapping[str, Links]:
        return links_of(self.loop.nodes, self.loop.channels)

    def step_number(self) -> int | None:
        return self.loop.step  # type: ignore[no-any-return]

    def remaining_steps(self) -> int:
        """What `RemainingSteps` gives, which as a state key would break `output_schema`."""
        return self.loop.stop - self.loop.step if self.is_running else sys.maxsize

    def tasks(self) -> Mapping[str, Any]:
        """The tasks of the current step, by id."""
        return self.loop.tasks  # type: ignore[no-any-return]

    def step(self) -> Step:
        return Step(list(self.tasks().values()), self.loop.channels)

    def is_applying_input(self) -> bool:
        return bool(self.loop.status == "input")

    def is_pausing(self) -> bool:
        """Whether the last task to end has called `interrupt()`. Only its earlier answers are stored after that."""
        return self.is_running and private.INTERRUPT in [key for _, key, _ in self.loop.checkpoint_pending_writes[-2:]]

    def cancelled_task_ids(self) -> set[str]:
        """The tasks of this step whose last error was a cancellation. A saver may keep only an error's text."""
        errors = {
            owner: error for owner, key, error in list(self.loop.checkpoint_pending_writes) if key == private.ERROR
        }
        return {owner for owner, error in errors.items() if repr(error).lstrip("\"'").startswith("CancelledError(")}

    @fails_closed
    def input_has(self, key: str) -> bool:
        """Whether the graph's new input has `key`."""
        given = next(task.input for task in self.tasks().values() if task.name == START)
        return key in given if isinstance(given, Mapping) else bool(getattr(given, key, None))

    def has_cache_policy(self, task_id: str) -> bool:
        return self.loop.cache is not None and self.tasks()[task_id].cache_key is not None

    @fails_closed
    def keep_from_cache(self, task_id: str) -> None:
        """Keep LangGraph's node cache from storing what this task writes."""
        loop, task = self.loop, self.tasks().get(task_id)
        if loop.cache is not None and task and task.cache_key:
            loop.cache = loop.cache if isinstance(loop.cache, _FilteredCache) else _FilteredCache(loop.cache)
            loop.cache.left_out.add((task.cache_key.ns, task.cache_key.key))

    def deferred_nodes_waiting(self) -> set[str]:
        """The nodes with `defer=True` that have been triggered, and run once nothing else does."""
        return {node for key in _deferred_triggers(self.loop.channels) for node in self.loop.trigger_to_nodes[key]}

    def streams_state_after(self, step: Step) -> bool:
        """Whether the step has written a key of the output."""
        keys = self.loop.output_keys
        return any(key in keys for task in step.tasks for key, _ in task.writes)

    def has_output(self, key: str) -> bool:
        return key in self.loop.output_keys

    @fails_closed
    def is_served(self) -> bool:
        """Whether LangGraph's server runs it, whose clients get a copy of each state as it is streamed."""
        return getattr(self.loop.config["configurable"][private.CONFIG_KEY_RUNTIME], "server_info", None) is not None

    def emit_final_values(self) -> None:
        """Stream the state once more if the last step did not, since `invoke` returns the last one streamed."""
        loop = self.loop
        if not self.streams_state_after(self.step()):
            loop._emit("values", private.map_output_values, loop.output_keys, True, loop.channels)

    def thread_id(self) -> str | None:
        thread_id = self.loop.config["configurable"].get("thread_id")
        return None if thread_id is None else str(thread_id)

    @fails_closed
    def replace_listener(self, handler: H) -> H | None:
        """Give `handler` the callbacks of all that runs in this invocation, before any other handler.

        It takes the place of an outer invocation's handler of its class, which is returned.
        """
        handlers, kind = self.loop.manager.inheritable_handlers, type(handler)
        self.loop.manager.inheritable_handlers = [handler, *(each for each in handlers if type(each) is not kind)]
        return next((each for each in handlers if type(each) is kind), None)

    def caller_metadata(self) -> Mapping[str, Any] | None:
        """The metadata that the graph was called with, which names the calling task."""
        return self.loop.config.get("metadata")  # type: ignore[no-any-return]

    @fails_closed
    def on_exit(self, callback: Callable[[BaseException | None], None], *, may_store: bool = False) -> None:
        """Call `callback` at the end, with the error if there is one. Of those added alike, the last is called first.

        Args:
            may_store: Call it before LangGraph's last save and its handling of an interrupt, and not after.
        """
        loop, is_opening = self.loop, not hasattr(self.loop, "channels")
        if may_store and is_opening:  # The loop is about to add its last save, which it looks up by this name.

            def _suppress_interrupt(kind: Any, error: BaseException | None, traceback: Any) -> Any:
                del loop._suppress_interrupt
                try:
                    callback(error)
                finally:
                    is_suppressed = loop._suppress_interrupt(kind, error, traceback)
                return is_suppressed

            loop._suppress_interrupt = _suppress_interrupt
            return
        loop.stack.push(lambda kind, error, traceback: callback(error))
        if not is_opening:
            exits = loop.stack._exit_callbacks
            last_save = [getattr(each, "__name__", None) for _, each in exits].index("_suppress_interrupt")
            exits.insert(last_save + may_store, exits.pop())

    @fails_closed
    def wait_for_threads(self) -> None:
        """Let the tasks of a sync run end, or cancel those that may be, as LangGraph does after its last save."""
        while running := [
            each for each in self._executor.tasks.copy().items() if isinstance(each[0], Future) and not each[0].done()
        ]:
            wait([future for future, (is_cancellable, _) in running if not (is_cancellable and future.cancel())])

    def saves_its_end(self) -> bool:
        """With `durability="exit"`, a nested graph that ends well is stored only if it has `checkpointer=True`."""
        is_per_task = any(private.NS_END in part for part in self.loop.checkpoint_ns)
        return self.is_checkpointed and not (self.loop.durability == "exit" and is_per_task)

    def follows_an_edit(self) -> bool:
        """Whether `update_state` wrote the checkpoint of the current step."""
        return self.is_running and self.loop.checkpoint_metadata.get("source") == "update"

    @fails_closed
    def keep(self, note: Mapping[str, Any]) -> None:
        """Store `note` beside the unfinished step, under no task, for whoever resumes it."""
        loop, owner, saved = self.loop, str(uuid.uuid4()), list[str]()
        submit = loop.submit

        def watched(*args: Any, **options: Any) -> Any:
            saved.extend(arg for arg in args if arg is owner)
            return submit(*args, **options)

        loop.submit = watched
        try:
            loop.put_writes(owner, [(private.NO_WRITES, note)])
        finally:
            loop.submit = submit
        # With this durability, LangGraph saves the pending writes only as it leaves.
        is_pending = any(write[0] == owner for write in loop.checkpoint_pending_writes)
        if not (is_pending and (saved or loop.durability == "exit")):
            raise private.unsupported("a write that belongs to no task was not kept")

    def kept_notes(self) -> list[Any]:
        """The notes that earlier invocations stored with `keep`."""
        return _notes_among(list(self.loop.checkpoint_pending_writes), self.tasks())


NO_INVOCATION = Invocation()
"""Stands in during `get_state` and `update_state`, outside a graph, and after the end. It knows no wiring."""


def _notes_among(pending_writes: Sequence[tuple[str, str, Any]], task_ids: Collection[str]) -> list[Any]:
    # The null task's writes are a caller's `Command(update=...)`, which can name any key.
    return [
        value
        for owner, key, value in pending_writes
        if key == private.NO_WRITES and owner not in task_ids and owner != private.NULL_TASK_ID
    ]


class _FilteredCache:
    """An invocation's node cache, which does not store the keys in `left_out`."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self.left_out: set[object] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def set(self, pairs: Mapping[object, object]) -> None:
        if wanted := self._wanted(pairs):
            self._cache.set(wanted)

    async def aset(self, pairs: Mapping[object, object]) -> None:
        if wanted := self._wanted(pairs):
            await self._cache.aset(wanted)

    def _wanted(self, pairs: Mapping[object, object]) -> dict[object, object]:
        return {key: value for key, value in pairs.items() if key not in self.left_out}


def _opener() -> Mapping[str, Any]:
    """The local variables of whatever is opening the graph's channels."""
    frame = sys._getframe(3)
    while frame.f_code.co_name.lstrip("a") in ("channels_from_checkpoint", "<dictcomp>") and frame.f_back:
        frame = frame.f_back
    return frame.f_locals


def invocation_being_opened() -> Invocation | None:
    """The invocation that is calling `from_checkpoint`, or `None` if the state is only being read or edited."""
    loop = _opener().get("self")
    return Invocation(loop) if isinstance(loop, private.PregelLoop) else None


def notes_of_state_being_read() -> list[Any]:
    """The thread's kept notes, if `get_state` or `update_state` is calling `from_checkpoint`."""
    local = _opener()
    # Earlier releases have the second name for this flag, and `get_state_history` sets neither. An edit has `updates`.
    if not (local.get("live") or local.get("apply_pending_writes") or "updates" in local):
        return []
    try:
        return _notes_among((local["saved"] and local["saved"].pending_writes) or (), ())
    except private.SURPRISES as error:
        raise private.unsupported(repr(error)) from error


@fails_closed
def config_of_task(task_id: str) -> RunnableConfig | None:
    """The config of a task that is running in a graph with the tally."""
    for reference in _running.valuerefs():
        # A loop has no tasks until its input has been applied.
        if task := getattr(reference(), "tasks", {}).get(task_id):
            return task.config  # type: ignore[no-any-return]
    return None
