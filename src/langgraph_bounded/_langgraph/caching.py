"""What caching needs of LangGraph: who is calling, and a hand in its node cache."""

from __future__ import annotations

import sys
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.types import Command

from . import private
from .edges import branches_of
from .private import fails_closed

if TYPE_CHECKING:
    from .._cache.call import CachedCall

# What LangGraph, its server and its tracers put under `configurable` to tell runs apart, and not callers.
# Other names with two underscores count, because that is how a caller keeps a secret out of traces.
_BOOKKEEPING = frozenset(
    {"thread_id", "run_id", "cron_id", "tool_call_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map"}
    | {"request_id", "langgraph_request_id", "x-request-id", "__request_start_time_ms__", "__after_seconds__"}
    | {"__event_streaming_v2", "__otel_traceparent__", "__otel_tracestate__", "__dd_trace_headers__", "ls_agent_type"}
    | {"langsmith-trace", "langsmith-metadata", "langsmith-tags", "langsmith-project"}
    | {"__langsmith_project__", "__langsmith_example_id__"}
)


def is_bookkeeping(name: object) -> bool:
    """Whether this key of `configurable` says nothing about who is calling."""
    return isinstance(name, str) and (name in _BOOKKEEPING or name.startswith("__pregel_"))


def runtime_in(config: Mapping[str, Any]) -> Any:
    """The `Runtime` of the run that `config` belongs to, or `None`."""
    return (config.get("configurable") or {}).get(private.CONFIG_KEY_RUNTIME)


class TaskBeingKeyed(NamedTuple):
    """The task for which LangGraph is calling a `key_func`."""

    loop: Any
    """`None` if the task will not run, because the graph is only being drawn, or its state read or edited."""
    id: str
    config: RunnableConfig
    node: Any
    """`None` for a `@task`."""
    has_cache: bool
    runs_graph: bool

    @fails_closed
    def state_for_routers(self) -> dict[str, Any]:
        """The state that the node's routers will see, whatever its input schema is. Empty if it has none."""
        channels = self.loop.channels if self.node and branches_of(self.node) else {}
        keys = [key for key in channels if ":" not in key and not key.startswith("__")]
        return {key: channels[key].get() for key in keys if channels[key].is_available()}

    def hand_to(self, judge: CachedCall | None) -> None:
        """Let `judge` decide what this task is served, and what is stored. With `None`, it does not use the cache."""
        if not hasattr(self.loop.cache, "judges_by_task"):  # Another wrapper may be around ours.
            self.loop.cache = _JudgedCache(self.loop)
        self.loop.cache.judges_by_task[self.id] = judge


@fails_closed
def task_being_keyed() -> TaskBeingKeyed | None:
    """The task, if it is LangGraph that is asking for a key, and not the user's own code.

    A `key_func` is given only the input, and runs outside the task's context. The rest is in its callers' frames.
    """
    frame: Any = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("langgraph."):
        frame = frame.f_back
    if frame is None or not any(name.endswith("cache_policy") for name in frame.f_code.co_varnames):
        return None
    local = frame.f_locals
    while frame.f_code.co_name.startswith("prepare_"):
        frame = frame.f_back
    loop = owner if isinstance(owner := frame.f_locals.get("self"), private.PregelLoop) else None
    node, has_cache = local.get("proc"), loop is not None and loop.cache is not None
    return TaskBeingKeyed(loop, local["task_id"], local["config"], node, has_cache, bool(node and node.subgraphs))


class _JudgedCache:
    """One invocation's node cache. LangGraph reads it after it has made tasks, and before it runs them.

    LangGraph stores a task's list of writes. For a task with a judge, the judge's dict is stored instead.
    """

    def __init__(self, loop: Any) -> None:
        self._cache = loop.cache
        self._loop = weakref.proxy(loop)
        self.judges_by_task: dict[str, CachedCall | None] = {}
        self._missed: dict[int, _Miss] = {}
        """The tasks that have to run, by the `id` of their writes, which is all that `set` is told of them."""

    def get(self, keys: Sequence[Any]) -> dict[Any, Any]:
        return self._hits(self._cache.get(keys))

    async def aget(self, keys: Sequence[Any]) -> dict[Any, Any]:
        return self._hits(await self._cache.aget(keys))

    def set(self, pairs: Mapping[Any, Any]) -> None:
        if entries := self._entries(pairs):
            self._cache.set(entries)

    async def aset(self, pairs: Mapping[Any, Any]) -> None:
        if entries := self._entries(pairs):
            await self._cache.aset(entries)

    @fails_closed
    def _hits(self, found: Mapping[Any, Any]) -> dict[Any, Any]:
        hits = {key: writes for key, writes in found.items() if not isinstance(writes, dict)}
        tasks = [task for task in list(self._loop.tasks.values()) if task.cache_key and not task.writes]
        served = {task.cache_key[:2]: task for task in tasks}  # Of several with one key, LangGraph serves the last.
        for task in tasks:
            if task.id not in self.judges_by_task:
                continue
            judge, key = self.judges_by_task.pop(task.id), task.cache_key[:2]
            entry = found.get(key) if served[key] is task else None
            if judge is None:
                object.__setattr__(task, "cache_key", None)
            elif entry and isinstance(result := judge.replay(entry, _result_of(entry["result"])), Command):
                hits[key] = _writes_of(result)
            else:
                miss = self._missed[id(task.writes)] = _Miss(task, judge)
                object.__setattr__(task, "proc", miss)
        return hits

    def _entries(self, pairs: Mapping[Any, Any]) -> dict[Any, Any]:
        entries = {}
        for key, (writes, ttl) in pairs.items():
            if (miss := self._missed.pop(id(writes), None)) is None:
                entries[key] = writes, ttl
            elif entry := miss.judge.entry(_result_of(miss.written), miss.config):
                entries[key] = entry | {"result": _writes_of(entry["result"])}, ttl
        return entries


def _result_of(writes: Sequence[Any]) -> Command[Any]:
    """A task's writes as the `Command` that would make them."""
    update = [(key, value) for key, value in writes if key not in (private.TASKS, private.NO_WRITES)]
    return Command(update=update, goto=[value for key, value in writes if key == private.TASKS])


def returned_by_task(update: Mapping[str, Any]) -> Any:
    """What a `@task` returned, if `update` has its writes."""
    return update.get("__return__")


def _writes_of(result: Any) -> list[Any]:
    return [*result.update, *((private.TASKS, send) for send in result.goto)] or [(private.NO_WRITES, None)]


class _Miss:
    """Stands in for the Runnable of a task that has to run, so that its judge can watch."""

    def __init__(self, task: Any, judge: CachedCall) -> None:
        self._runnable, self._writes = task.proc, task.writes
        self.judge, self.config, self.written = judge, task.config, task.writes

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        with self.judge.watch.attempt():
            yield
        self.written = list(self._writes)  # Before LangGraph gives ids to the dicts that stand for messages.

    def invoke(self, *args: Any) -> Any:
        with self._attempt():
            return self._runnable.invoke(*args)

    async def ainvoke(self, *args: Any) -> Any:
        with self._attempt():
            return await self._runnable.ainvoke(*args)

    async def astream(self, *args: Any) -> AsyncIterator[Any]:
        with self._attempt():
            async for chunk in self._runnable.astream(*args):
                yield chunk
