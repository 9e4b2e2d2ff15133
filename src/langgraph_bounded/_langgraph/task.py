"""The task that is running: one call of a node, with the routers after it."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.channels import BaseChannel

from . import private
from .invocation import config_of_task
from .namespaces import namespace_in, task_ids_in
from .nodes import Write
from .private import fails_closed


class Task:
    """Reaches every channel of the task's graph, whatever its node's input schema is.

    Args:
        config: The config that LangGraph gave the task.
        sees_own_writes: Pass `False` to read the channels as they are, without what the task has written.
    """

    __slots__ = ("channels", "config", "id", "is_edit", "name", "runtime", "writes")

    def __init__(self, config: RunnableConfig, *, sees_own_writes: bool = True) -> None:
        try:
            configurable = config["configurable"]
            # The public sources will not do. A router that `update_state` runs has no `langgraph_node`, and an error
            # handler's `execution_info` has the id of the task that failed.
            _, channels, _, task = configurable[private.CONFIG_KEY_READ].args
            self.name: str = task.name
            self.id: str = configurable[private.CONFIG_KEY_TASK_ID]
            self.writes: Any = task.writes if sees_own_writes else ()
            runtime = self.runtime = configurable.get(private.CONFIG_KEY_RUNTIME)
            info = runtime and runtime.execution_info
        except private.SURPRISES as error:
            raise private.unsupported(repr(error)) from error
        self.is_edit = info is None
        """Whether `update_state` is running the node's routers, and not the node."""
        self.config = config
        self.channels: Mapping[str, BaseChannel[Any, Any, Any]] = channels

    def state_keys(self) -> list[str]:
        """The keys of the channels, but for those that stand for edges and LangGraph's own."""
        return [key for key in self.channels if ":" not in key and not key.startswith("__")]

    def read(self, keys: Iterable[str], more: Sequence[Write] = ()) -> dict[str, Any]:
        """The keys' values after this task's writes and `more`."""
        values, writes = {}, (*self.writes, *more)
        for key in keys:
            if (channel := self.channels.get(key)) is None:
                continue
            if writes and (updates := [value for written, value in writes if written == key]):
                channel = channel.copy()
                channel.update(updates)
            if channel.is_available():
                values[key] = channel.get()
        return values

    def attach(self, note: Mapping[str, Any]) -> None:
        """Store `note` with the task's writes, where no stream shows it.

        Call it only once the task can no longer fail: on a resume, LangGraph skips a task that has any write.
        """
        for write in [write for write in self.writes if write[0] == private.NO_WRITES]:
            self.writes.remove(write)
        self.writes.append((private.NO_WRITES, note))

    @property
    @fails_closed
    def invocation_key(self) -> object:
        """An object that lives as long as the task's invocation, to key a weak mapping with, in any graph."""
        call = self.config["configurable"][private.CONFIG_KEY_CALL]
        while inspect.isfunction(call):  # A node's timeout wraps the hook in a closure, and so does `with_budget`.
            call = inspect.getclosurevars(call).nonlocals["call"]
        return call.keywords["schedule_task"].__self__


def current_task() -> Task | None:
    """The task that this code runs in, if any."""
    config = var_child_runnable_config.get()
    if not config:
        return None
    if private.CONFIG_KEY_READ in config.get("configurable", ()):
        return Task(config)
    # A caller's own `configurable` replaces the task's, but the metadata still says whose call this is.
    task_ids = task_ids_in(namespace_in(config.get("metadata")))
    own_config = config_of_task(task_ids[-1]) if task_ids else None
    return Task(own_config) if own_config else None
