"""What a graph's `ToolNode`s are set up to do."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from .invocation import Invocation
from .private import fails_closed


class ToolNodes(NamedTuple):
    """All the `ToolNode`s of one graph."""

    names: set[str]
    history_keys: set[str]
    tools: dict[str, Any]
    """By name."""
    stock: set[str]
    """The names of those that `tool_node` did not make."""


def is_tool_node(node: object) -> bool:
    """By name, because `langgraph.prebuilt` is slow to import."""
    return "ToolNode" in [base.__name__ for base in type(node).__mro__]


def _wrapped_field(node: object) -> str | None:
    """Where the result of `with_config`, `with_retry` or `with_fallbacks` keeps its Runnable."""
    return next((name for name in ("bound", "runnable") if name in getattr(type(node), "model_fields", ())), None)


def _inside_wrappers(node: object) -> object:
    return _inside_wrappers(getattr(node, field)) if (field := _wrapped_field(node)) else node


@fails_closed
def tool_nodes_of(invocation: Invocation) -> ToolNodes:
    found = ToolNodes(set(), set(), {}, set())
    for name in invocation.node_names:
        node: Any = _inside_wrappers(invocation.node(name))
        if is_tool_node(node):
            found.names.add(name)
            if not hasattr(node, "_bounded_roles"):
                found.stock.add(name)
            found.history_keys.add(node._messages_key)
            found.tools.update(node.tools_by_name)
    return found


@fails_closed
def tool_calls_given(node: Any, given: Any) -> tuple[str, list[Any]] | None:
    """A `ToolNode`'s key of messages, and the calls in its input, which is a state or what a `Send` carries."""
    if not is_tool_node(node):
        return None
    try:
        return node._messages_key, node._parse_input(given)[0]
    except ValueError:  # The input holds no reply.
        return None


@fails_closed
def with_calls_made_by(node: Any, maker_for: Callable[[Any], Any]) -> Any:
    """A copy of a `ToolNode` in which `maker_for(request).call` or `.acall` makes each tool call.

    This is outside the node's own wrappers and error handling. A `wrap_tool_call` would change which errors it handles.
    """
    from langgraph.prebuilt.tool_node import ToolCallRequest

    if field := _wrapped_field(node):
        return node.model_copy(update={field: with_calls_made_by(getattr(node, field), maker_for)})

    def maker(call: Any, runtime: Any) -> Any:
        return maker_for(ToolCallRequest(call, node.tools_by_name.get(call["name"]), runtime.state, runtime))

    twin, run, arun = copy.copy(node), node._run_one, node._arun_one
    twin._run_one = lambda call, kind, runtime: maker(call, runtime).call(run, call, kind, runtime)
    twin._arun_one = lambda call, kind, runtime: maker(call, runtime).acall(arun, call, kind, runtime)
    twin.func, twin.afunc = twin._func, twin._afunc
    return twin


def runs_as_usual(tool: Any) -> bool:
    """Whether `invoke` leads to `BaseTool.run`, as far as the tool's class tells."""
    return all(getattr(type(tool), name).__module__.startswith("langchain_core.") for name in ("invoke", "run"))


class ToolNotRun(Exception):
    """A tool was refused as it started. The text is for the model."""


def error_that_tool_nodes_answer(text: str) -> ToolNotRun:
    """An error that a `ToolNode` with its default settings turns into the call's result."""
    error = _answered_class()(text)
    vars(error)["message"] = text
    return error


@functools.cache
def _answered_class() -> type[ToolNotRun]:
    from langgraph.prebuilt.tool_node import ToolInvocationError

    return type(ToolNotRun.__name__, (ToolNotRun, ToolInvocationError), {"__init__": Exception.__init__})
