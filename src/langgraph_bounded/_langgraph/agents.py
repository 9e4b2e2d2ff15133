"""How `create_agent` builds its graph from middleware, and how a message is kept out of its stream."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.constants import START

from . import private
from .invocation import Invocation
from .nodes import callable_of
from .private import fails_closed

MODEL_NODE, TOOLS_NODE = "model", "tools"

_HOOKS = ("before_agent", "before_model", "after_model", "after_agent")


class HookSteps(NamedTuple):
    """The steps that middleware adds to an agent: each of its hooks is a node."""

    each_round: int
    to_leave: int


def hook_steps(invocation: Invocation) -> HookSteps:
    from langchain.agents.middleware import AgentMiddleware

    hooks = []
    for name in invocation.node_names:
        if isinstance(getattr(callable_of(invocation.node(name)), "__self__", None), AgentMiddleware):
            hooks.append(name.rpartition(".")[2])
            if hooks[-1] not in _HOOKS:
                raise private.unsupported(f"the node {name!r} is not named after a middleware's hook")
    _, before_model, after_model, after_agent = map(hooks.count, _HOOKS)
    return HookSteps(before_model + after_model, after_model + after_agent)


@fails_closed
def wrap_nodes(invocation: Invocation, wrap: Callable[[Any], Runnable[Any, Any]]) -> None:
    """For this invocation alone, run `wrap(node)` in place of each node. Its edges run after that, as they did."""
    nodes = dict(invocation.loop.nodes)
    for name in nodes.keys() - {START}:
        # A task runs the cached property `node`. Whatever reads the graph's wiring still finds the node in `bound`.
        node = nodes[name] = copy.copy(nodes[name])
        node.node = node.copy({"bound": wrap(node.bound)}).node
    invocation.loop.nodes = nodes


@fails_closed
def keep_from_message_stream(config: RunnableConfig, message_id: str) -> None:
    """The `messages` stream sends each message in a node's update, unless it has seen that id."""
    for handler in getattr(config.get("callbacks"), "handlers", ()):
        if isinstance(handler, private.StreamMessagesHandler):
            handler.seen.add(message_id)
