"""Nodes as LangGraph keeps them: how to make one, and what a user's node was made from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.pregel import Pregel

from . import private
from .private import fails_closed

F = TypeVar("F", bound=Callable[..., Any])

Write = tuple[str, Any]
"""The name of a channel, and a value for it."""


def as_runnable(call: Callable[..., Any], acall: Callable[..., Any], name: str, *, is_router: bool = False) -> Any:
    """A Runnable in which LangGraph still finds a subgraph.

    As a node it adds no span to a trace. As a router it needs one, since only a span puts the config in the context.
    """
    return private.RunnableCallable(call, acall, name=name, trace=is_router, recurse=False)


class InstantNode(Runnable[Any, Any]):
    """A function that never waits, as a node that is sync and async. It can still be called as the function.

    LangGraph refuses a `timeout` for a node that is only sync, also one that comes from `set_node_defaults`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(cast("Any", self), function)
        self.function, self.name = function, function.__name__
        self._runnable = private.RunnableCallable(function, trace=False, recurse=False)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self._runnable.invoke(input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return self.invoke(input, config, **kwargs)


def as_instant_node(function: F) -> F:
    """Make an `InstantNode`, of a class of its own: LangGraph reads destinations from the hints of `__call__`."""

    def call(self: InstantNode, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    call.__annotations__ = {"return": function.__annotations__["return"]}
    return cast("F", type(InstantNode.__name__, (InstantNode,), {"__call__": call})(function))


def callable_of(runnable: Any) -> object:
    """What the user passed to `add_node` or `add_conditional_edges`."""
    if isinstance(runnable, InstantNode):
        return runnable.function
    return (runnable.func or runnable.afunc) if type(runnable) is private.RunnableCallable else runnable


def function_of(runnable: object) -> object:
    """As `callable_of`, but a method comes without its instance."""
    function = callable_of(runnable)
    return getattr(function, "__func__", function)


def is_same_node(node: object, runnable: object) -> bool:
    """Whether `node` is `runnable`, also under a decorator of ours or a binding."""
    fields = getattr(node, "__dict__", {})
    inner = (fields[name] for name in ("bound", "runnable", "_bounded_around") if name in fields)
    return node is runnable or any(is_same_node(each, runnable) for each in inner)


@fails_closed
def inner_nodes(runnable: object) -> list[object]:
    """A subgraph's nodes. Anything else has none."""
    return [node.bound for node in runnable.nodes.values()] if isinstance(runnable, Pregel) else []


@fails_closed
def updates_of(command: Any) -> Sequence[Write]:
    return list(command._update_as_tuples())


@fails_closed
def node_defaults(builder: Any) -> tuple[object, object]:
    """The error handler and the cache policy from `set_node_defaults`, which only `compile` applies."""
    return builder._node_defaults.error_handler, builder._node_defaults.cache_policy


@fails_closed
def nodes_of(builder: Any) -> dict[str, tuple[Any, object]]:
    """Each node's spec with its own error handler. LangGraph lists the handlers among the nodes."""
    specs = builder.nodes
    return {
        name: (spec, specs[spec.error_handler_node].runnable if spec.error_handler_node else None)
        for name, spec in specs.items()
        if not spec.is_error_handler
    }


def is_prebuilt_agent(builder: Any) -> bool:
    """Whether `create_agent` made this builder."""
    return is_from_create_agent(function_of(getattr(builder.nodes.get("model"), "runnable", None)))


def is_from_create_agent(function: object) -> bool:
    return getattr(function, "__module__", None) == "langchain.agents.factory"
