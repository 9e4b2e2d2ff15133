"""Reads `langgraph_checkpoint_ns`, which says where a task runs: `"tools:<task id>|model:<task id>"`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import private


def namespace_in(metadata: Mapping[str, Any] | None) -> str:
    """The namespace in a config's or a callback's metadata. It is empty outside a graph."""
    if not metadata or "langgraph_node" not in metadata:
        return ""
    namespace: str = metadata.get("langgraph_checkpoint_ns", "")
    if private.NS_END not in namespace.rpartition(private.NS_SEP)[2]:
        raise private.unsupported("a task's namespace does not end in its id")
    return namespace


def tool_call_in(metadata: Mapping[str, Any] | None) -> str | None:
    """The id of the `ToolNode`'s call that has this metadata, if any. Earlier versions of LangGraph do not say."""
    return metadata.get("lc_tool_call_id") if metadata else None


def task_ids_in(namespace: str) -> list[str]:
    """The ids of the task and of those that it runs in, outermost first."""
    levels = namespace.split(private.NS_SEP)
    return [level.rpartition(private.NS_END)[2] for level in levels if private.NS_END in level]


def nodes_in(namespace: str) -> list[str]:
    """The nodes of the task and of those that it runs in. A subgraph with `checkpointer=True` drops their ids."""
    return [level.partition(private.NS_END)[0] for level in namespace.split(private.NS_SEP) if not level.isdigit()]


def without_task_id(namespace: str) -> str:
    """What all the tasks of one node have in common within one call of its graph."""
    return namespace.rpartition(private.NS_END)[0]


def node_path(namespace: str) -> str:
    """The names of the nodes alone, as in `"tools/model"`."""
    levels = namespace.split(private.NS_SEP)
    return "/".join([level.rpartition(private.NS_END)[0] for level in levels if private.NS_END in level])
