"""What a graph's `ToolNode`s are set up to do."""

from __future__ import annotations

from typing import Any, NamedTuple

from .invocation import Invocation
from .private import fails_closed


class ToolNodes(NamedTuple):
    """All the `ToolNode`s of one graph."""

    names: set[str]
    history_keys: set[str]
    tools: dict[str, Any]
    """By name."""
    plain: set[str]
    """The names of those without a `wrap_tool_call`, whose results are what their tools return."""


def is_tool_node(node: object) -> bool:
    """By name, because `langgraph.prebuilt` is slow to import."""
    return "ToolNode" in [base.__name__ for base in type(node).__mro__]


@fails_closed
def tool_nodes_of(invocation: Invocation) -> ToolNodes:
    found = ToolNodes(set(), set(), {}, set())
    for name in invocation.node_names:
        node: Any = invocation.node(name)
        if is_tool_node(node):
            found.names.add(name)
            found.history_keys.add(node._messages_key)
            found.tools.update(node.tools_by_name)
            if not (node._wrap_tool_call or node._awrap_tool_call):
                found.plain.add(name)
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
