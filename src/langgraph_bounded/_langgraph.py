"""The only file that touches what LangGraph does not document.

Whatever is not as expected here raises an error that names the versions. Nothing carries on unbounded.
"""

from __future__ import annotations

import functools
import sys
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from inspect import isfunction
from typing import Any, NamedTuple, ParamSpec, TypeVar

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config

from ._errors import UsageError


def _unsupported(cause: object) -> UsageError:
    from importlib.metadata import version

    return UsageError(
        f"langgraph-bounded {version('langgraph-bounded')} cannot work with langgraph {version('langgraph')}, "
        f"whose internals are not as expected ({cause}). Upgrade langgraph-bounded, or use an earlier langgraph."
    )


try:
    from langgraph._internal._constants import ERROR, NO_WRITES, NULL_TASK_ID, RESUME, TASKS
    from langgraph._internal._runnable import RunnableCallable, coerce_to_runnable
    from langgraph._internal._typing import MISSING
    from langgraph.channels import BaseChannel, LastValueAfterFinish, NamedBarrierValueAfterFinish
    from langgraph.constants import START
    from langgraph.pregel import Pregel
    from langgraph.pregel._algo import apply_writes
    from langgraph.pregel._io import map_output_values
    from langgraph.pregel._loop import PregelLoop
    from langgraph.pregel._write import ChannelWrite, ChannelWriteEntry
except ImportError as error:
    raise _unsupported(error) from error

P = ParamSpec("P")
T = TypeVar("T")
Write = tuple[str, Any]

_SURPRISES = (AttributeError, KeyError, TypeError, ValueError)


def _internals(function: Callable[P, T]) -> Callable[P, T]:
    """Turn a surprise in LangGraph's objects into the error that names the versions."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except _SURPRISES as error:
            raise _unsupported(repr(error)) from error

    return checked


def is_missing(checkpointed: object) -> bool:
    return checkpointed is MISSING


def is_named(value: object, name: str) -> bool:
    """`isinstance`, by the name of a class that is slow to import."""
    return any(base.__name__ == name for base in type(value).__mro__)


def as_runnable(call: Callable[..., Any], acall: Callable[..., Any], name: str) -> Runnable[Any, Any]:
    """A Runnable that adds no span to a trace, and in which LangGraph still finds a subgraph."""
    return RunnableCallable(call, acall, name=name, trace=False, recurse=False)


class _Router(RunnableCallable):
    """A router as LangGraph runs a function, but without opening a span when no callback would hear of it.

    That span costs about as much as holding the budget does. It can still be called and inspected as the function.
    """

    def __init__(self, function: Any) -> None:
        traced = coerce_to_runnable(function, name=None, trace=True)
        assert isinstance(traced, RunnableCallable)
        super().__init__(traced.func, traced.afunc, name=traced.name, trace=False, recurse=False)
        self._traced = RunnableCallable(traced.func, traced.afunc, name=traced.name, recurse=False)
        for name in ("__module__", "__name__", "__qualname__", "__doc__", "__annotations__"):
            setattr(self, name, getattr(self.func or self.afunc, name))
        self.__wrapped__ = self.func or self.afunc

    # Not a method, or LangGraph would read the return type off this class.
    __call__ = property(lambda self: self.__wrapped__)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if _is_heard(config):
            return self._traced.invoke(input, config, **kwargs)
        token = var_child_runnable_config.set(config)
        try:
            return super().invoke(input, config, **kwargs)
        finally:
            var_child_runnable_config.reset(token)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        if _is_heard(config):
            return await self._traced.ainvoke(input, config, **kwargs)
        token = var_child_runnable_config.set(config)
        try:
            return await super().ainvoke(input, config, **kwargs)
        finally:
            var_child_runnable_config.reset(token)


def _is_heard(config: RunnableConfig | None) -> bool:
    return config is None or bool(getattr(config.get("callbacks"), "handlers", True))


@_internals
def as_router(function: Any) -> Any:
    return _Router(function)


def function_of(runnable: object) -> object:
    """What the user passed to `add_node` or `add_conditional_edges`."""
    function = callable_of(runnable)
    return getattr(function, "__func__", function)


@_internals
def inner_nodes(runnable: object) -> list[object]:
    """A subgraph's nodes. Anything else has none."""
    return [node.bound for node in runnable.nodes.values()] if isinstance(runnable, Pregel) else []


@_internals
def updates_of(command: Any) -> Sequence[Write]:
    return list(command._update_as_tuples())


@_internals
def tool_calls_given(node: Any, given: Any) -> tuple[str, list[Any]] | None:
    """A `ToolNode`'s key of messages, and the calls in its input: a state, or what a `Send` carries."""
    if not is_named(node, "ToolNode"):
        return None
    try:
        return node._messages_key, node._parse_input(given)[0]
    except ValueError:  # It holds no reply.
        return None


def failed_attempt(error: BaseException) -> tuple[str | None, int | None]:
    """The node and the attempt that a `retry_on` predicate is asked about, if LangGraph is asking.

    LangGraph passes only the error, but its retry loop is the frame that caught it.
    """
    frame = error.__traceback__ and error.__traceback__.tb_frame
    if frame and frame.f_globals.get("__name__") == "langgraph.pregel._retry":
        task, earlier = frame.f_locals.get("task"), frame.f_locals.get("attempts")
        if isinstance(earlier, int):
            return getattr(task, "name", None), earlier + 1
    return None, None


class Task:
    """The node that is running, with the routers after it."""

    __slots__ = ("channels", "config", "id", "name", "writes")

    def __init__(self, config: RunnableConfig) -> None:
        try:
            hooks = config["configurable"]
            _, channels, _, task = hooks["__pregel_read"].args
            self.id: str = hooks["__pregel_task_id"]
            self.name: str = task.name
            self.writes = task.writes
        except _SURPRISES as error:
            raise _unsupported(repr(error)) from error
        self.config = config
        self.channels: Mapping[str, BaseChannel[Any, Any, Any]] = channels

    def state_keys(self) -> list[str]:
        return [key for key in self.channels if ":" not in key and not key.startswith("__")]

    def read(self, keys: Iterable[str], more: Sequence[Write] = ()) -> dict[str, Any]:
        """The keys' values after this task's writes and `more`, whatever the node's input schema is."""
        values = {}
        for key in keys:
            if (channel := self.channels.get(key)) is None:
                continue
            if updates := [value for written, value in (*self.writes, *more) if written == key]:
                channel = channel.copy()
                channel.update(updates)
            if channel.is_available():
                values[key] = channel.get()
        return values

    def attach(self, note: Mapping[str, Any]) -> None:
        """Store `note` with the task's writes, unseen by streams.

        Only once the task can no longer fail: on a resume, LangGraph skips a task that has any write.
        """
        for write in [write for write in self.writes if write[0] == NO_WRITES]:
            self.writes.remove(write)
        self.writes.append((NO_WRITES, note))


def current_task() -> Task | None:
    config = var_child_runnable_config.get()
    if not config:
        return None
    in_graph = "__pregel_read" in config.get("configurable", ()) or "langgraph_step" in config.get("metadata", ())
    return Task(config) if in_graph else None


@_internals
def has_resumed_interrupt() -> bool:
    """Whether the running task has gone on from an interrupt: its own, or one in a subgraph or `@task`."""
    hooks = (var_child_runnable_config.get() or {}).get("configurable", {})
    if (scratchpad := hooks.get("__pregel_scratchpad")) is None:
        return False
    # The flag is set in the first step of any resume, and on a retry. A counter is made at its first use.
    counters = (scratchpad.subgraph_counter, scratchpad.call_counter)
    return bool(scratchpad.resume or (hooks.get("__pregel_resuming") and any(counter._counter for counter in counters)))


class Step:
    """The tasks whose writes are being applied."""

    __slots__ = ("begins_run", "ran", "tasks")

    def __init__(self, tasks: Sequence[Any]) -> None:
        self.tasks = tasks
        self.begins_run = False
        # False for a caller's own writes: `update_state`, and `Command(update=...)` as input.
        self.ran = True
        for task in tasks:
            self.begins_run |= task.name == START
            self.ran &= hasattr(task, "id")

    def notes(self, key: str) -> Iterator[tuple[str, str, Any]]:
        """The id and name of each task, with what it attached or wrote to `key`."""
        for task in self.tasks:
            for channel, value in task.writes:
                if channel in (NO_WRITES, key):
                    yield task.id, task.name, value

    def completed(self, task_id: str) -> bool:
        return any(
            task.id == task_id and any(channel not in (ERROR, RESUME) for channel, _ in task.writes)
            for task in self.tasks
        )


def step_being_applied() -> Step:
    """For a channel's `update`, which is given values but not who wrote them.

    Only the writer tells new input from a resume, and a node's work from a client's forgery.
    """
    frame = sys._getframe(2)
    if frame.f_code is not apply_writes.__code__ or "tasks" not in (local := frame.f_locals):
        raise _unsupported(f"a channel was updated by {frame.f_code.co_name}")
    return Step(local["tasks"])


class Links(NamedTuple):
    """Where a node can lead."""

    always: set[str]
    maybe: set[str]
    complete: bool
    """False if one of its routers declares no destinations."""


class Invocation:
    """One call of `invoke` or `stream`, on a graph or a subgraph."""

    __slots__ = ("_has_cache", "_loop", "_path_maps", "checkpointed", "node_names")

    @_internals
    def __init__(self, loop: Any) -> None:
        self._loop: Any = weakref.proxy(loop)
        self._has_cache = loop.cache is not None
        self._path_maps: dict[tuple[str, object], Mapping[Hashable, str] | None] = {}
        self.checkpointed = bool(loop.checkpointer)
        self.node_names: Collection[str] = loop.nodes.keys()

    @property
    @_internals
    def started(self) -> bool:
        """False while the input is being applied."""
        return bool(self._loop.status != "input")

    @property
    @_internals
    def step_number(self) -> int:
        return int(self._loop.step)

    @property
    @_internals
    def remaining_steps(self) -> int:
        """What `RemainingSteps` gives, which as a state key would break `output_schema`."""
        return int(self._loop.stop - self._loop.step)

    @property
    @_internals
    def is_parallel(self) -> bool:
        return len(self._loop.tasks) > 1

    @property
    @_internals
    def step(self) -> Step:
        return Step(list(self._loop.tasks.values()))

    @_internals
    def node(self, name: str) -> object:
        """The node's function or Runnable."""
        return getattr(self._loop.nodes.get(name), "bound", None)

    def is_subgraph(self, name: str) -> bool:
        return isinstance(self.node(name), Pregel)

    @_internals
    def input_has(self, key: str) -> bool:
        given = next(task.input for task in self._loop.tasks.values() if task.name == START)
        return key in given if isinstance(given, Mapping) else bool(getattr(given, key, None))

    def is_cached(self, task_id: str) -> bool:
        return self._has_cache and self._has_cache_key(task_id)

    @_internals
    def _has_cache_key(self, task_id: str) -> bool:
        return self._loop.tasks[task_id].cache_key is not None

    @_internals
    def keep_from_cache(self, task_id: str) -> None:
        """LangGraph looks at a task's cache key again when it has ended."""
        if self._has_cache and (task := self._loop.tasks.get(task_id)):
            object.__setattr__(task, "cache_key", None)

    @_internals
    def routers(self, name: str) -> list[object]:
        return [branch.path for branch in map(_branch_of, self._loop.nodes[name].writers) if branch]

    def path_map(self, name: str, is_router: Callable[[object], bool]) -> Mapping[Hashable, str] | None:
        """The map that LangGraph applies to the labels of one of the node's routers."""
        if (name, is_router) not in self._path_maps:
            self._path_maps[name, is_router] = self._find_path_map(name, is_router)
        return self._path_maps[name, is_router]

    @_internals
    def _find_path_map(self, name: str, is_router: Callable[[object], bool]) -> Mapping[Hashable, str] | None:
        branches = filter(None, map(_branch_of, self._loop.nodes[name].writers))
        return next((branch.ends for branch in branches if is_router(branch.path)), None)

    @_internals
    def links(self) -> dict[str, Links]:
        triggered = defaultdict(list)
        for name, node in self._loop.nodes.items():
            for channel in node.triggers:
                triggered[channel].append(name)
        links = {}
        for name, node in self._loop.nodes.items():
            always: set[str] = set()
            maybe = {node.error_handler_node} - {None}
            for writer in node.writers:
                for channel, _, _ in ChannelWrite.get_static_writes(writer) or ():
                    maybe.update(triggered[channel])
                for entry in getattr(writer, "writes", ()):
                    if isinstance(entry, ChannelWriteEntry):
                        # A join waits for its other nodes too.
                        (maybe if entry.channel.startswith("join:") else always).update(triggered[entry.channel])
            complete = all(branch.ends for branch in map(_branch_of, node.writers) if branch)
            links[name] = Links(always, maybe, complete)
        return links

    @_internals
    def has_more_to_run(self) -> bool:
        """For a channel's `finish`, which also fires before a `Send` or a deferred node."""
        channels = self._loop.channels
        return channels[TASKS].is_available() or any(
            (isinstance(channel, LastValueAfterFinish) and channel.checkpoint() is not MISSING)
            or (isinstance(channel, NamedBarrierValueAfterFinish) and channel.seen == channel.names)
            for channel in channels.values()
        )

    @_internals
    def emit_final_values(self) -> None:
        """`invoke` returns the last values streamed, and a step that writes no key streams none."""
        loop = self._loop
        if not any(key in loop.output_keys for task in loop.tasks.values() for key, _ in task.writes):
            loop._emit("values", map_output_values, loop.output_keys, True, loop.channels)

    @_internals
    def listen(self, handler: BaseCallbackHandler) -> None:
        """Give `handler` the callbacks of everything that runs in this invocation."""
        manager = self._loop.manager
        manager.inheritable_handlers = [*manager.inheritable_handlers, handler]

    @_internals
    def on_exit(self, callback: Callable[[], None]) -> None:
        self._loop.stack.callback(callback)

    @_internals
    def keep(self, note: Mapping[str, Any]) -> None:
        """Store `note` beside the unfinished step, under no task, for whoever resumes it."""
        self._loop.put_writes(str(uuid.uuid4()), [(NO_WRITES, note)])

    @_internals
    def kept(self) -> list[Any]:
        """Not what the null task owns: that is a caller's `Command(update=...)`, which can name any key."""
        others = {*self._loop.tasks, NULL_TASK_ID}
        pending = list(self._loop.checkpoint_pending_writes)
        return [value for owner, key, value in pending if key == NO_WRITES and owner not in others]


def _branch_of(writer: Any) -> Any:
    owner = getattr(getattr(writer, "func", None), "__self__", None)
    return owner if hasattr(owner, "ends") else None


def opening_invocation() -> Invocation | None:
    """For a channel's `from_checkpoint`. `None` when the state is only being read or edited."""
    frame = sys._getframe(2)
    while frame.f_code.co_name.lstrip("a") in ("channels_from_checkpoint", "<dictcomp>") and frame.f_back:
        frame = frame.f_back
    loop = frame.f_locals.get("self")
    return Invocation(loop) if isinstance(loop, PregelLoop) else None


def check_is_edit(task: Task) -> None:
    """A task outside any invocation must come from `update_state`, or its rounds would go uncounted."""
    if "__pregel_scratchpad" in task.config["configurable"] and "__pregel_call" in task.config["configurable"]:
        raise _unsupported("a node is running, but its graph's loop was not found")


@_internals
def node_defaults(builder: Any) -> tuple[object, object]:
    """The error handler and the cache policy from `set_node_defaults`, which only `compile` applies."""
    return builder._node_defaults.error_handler, builder._node_defaults.cache_policy


@_internals
def nodes_of(builder: Any) -> dict[str, tuple[Any, object]]:
    """Each node's spec with its own error handler. LangGraph lists the handlers among the nodes."""
    specs = builder.nodes
    return {
        name: (spec, specs[spec.error_handler_node].runnable if spec.error_handler_node else None)
        for name, spec in specs.items()
        if not spec.is_error_handler
    }


def callable_of(runnable: Any) -> object:
    """As `function_of`, but a method keeps its instance."""
    return (runnable.func or runnable.afunc) if type(runnable) in (RunnableCallable, _Router) else runnable


def is_prebuilt_agent(builder: Any) -> bool:
    """Whether `create_agent` made this builder."""
    model = function_of(getattr(builder.nodes.get("model"), "runnable", None))
    return getattr(model, "__module__", None) == "langchain.agents.factory"


def has_one_middleware(invocation: Invocation) -> bool:
    """Whether an agent is known to have one middleware only, and no hook nodes. When in doubt, it is not."""
    if set(invocation.node_names) != {START, "model", "tools"}:
        return False
    cells = getattr(function_of(invocation.node("model")), "__closure__", None) or ()
    handlers = {getattr(cell.cell_contents, "__name__", None) for cell in cells if isfunction(cell.cell_contents)}
    tools_wrapper = getattr(invocation.node("tools"), "_wrap_tool_call", None)
    return "normalized_single" in handlers and hasattr(tools_wrapper, "__wrapped__")


def reading_runtime() -> object:
    """The `ServerRuntime` that LangGraph's server gives a graph factory when it only wants the graph's shape."""
    from langgraph.store.memory import InMemoryStore

    try:
        from langgraph_sdk.runtime import _ReadRuntime
    except ImportError as error:
        raise _unsupported(error) from error
    return _ReadRuntime(access_context="assistants.read", store=InMemoryStore())


class _WithBackoff:
    """`time` or `asyncio`, with another `sleep` for the retry loop. A node's timeout keeps the real one."""

    def __init__(self, module: Any, sleep: Callable[[float], Any]) -> None:
        self._module, self._sleep = module, sleep

    def __getattr__(self, name: str) -> Any:
        if name == "sleep" and sys._getframe(1).f_code.co_name in ("run_with_retry", "arun_with_retry"):
            return self._sleep
        return getattr(self._module, name)


@_internals
def replace_backoff(sleep: Callable[[float], Any], asleep: Callable[[float], Any]) -> Callable[[], None]:
    """Make every `RetryPolicy` wait with these functions, until the returned function is called."""
    names = vars(sys.modules["langgraph.pregel._retry"])
    real = {"time": names["time"], "asyncio": names["asyncio"]}
    names.update(time=_WithBackoff(real["time"], sleep), asyncio=_WithBackoff(real["asyncio"], asleep))
    return lambda: names.update(real)
