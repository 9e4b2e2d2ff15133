"""What the library's functions say about themselves, to the routers' checks and to `check_graph`.

A mark is an attribute, so `functools.wraps` carries it through any decorator.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from .._langgraph import function_of, inner_nodes

if TYPE_CHECKING:
    from .routing import Routing

T = TypeVar("T")

# A private key that only an agent with a `BoundedMiddleware` has in its state.
AGENT_KEY = "bounded_agent"


def marked(target: T, **marks: Any) -> T:
    """Every marked function needs the tally in the state."""
    for name, value in (marks | {"needs_tally": True}).items():
        setattr(target, f"_bounded_{name}", value)
    return target


def _mark(runnable: object, name: str) -> Any:
    function = function_of(runnable)
    while issubclass(type(function), partial):
        function = function.func  # type: ignore[attr-defined]
    holders = (function, runnable, type(function).__call__)
    return next(filter(None, (getattr(holder, f"_bounded_{name}", None) for holder in holders)), None)


def needs_tally(runnable: object) -> bool:
    return bool(_mark(runnable, "needs_tally"))


def is_metered(runnable: object) -> bool:
    """Not true of `tool_node`, whose being there must not hide a model node that was forgotten."""
    return bool(_mark(runnable, "metered"))


def has_metered_node(runnable: object) -> bool:
    """Looks into subgraphs too."""
    return is_metered(runnable) or any(map(has_metered_node, inner_nodes(runnable)))


def routing_of(runnable: object) -> Routing | None:
    routing: Routing | None = _mark(runnable, "routing")
    return routing


def destinations_of(runnable: object) -> tuple[str, ...] | None:
    """Where a node made by one of the factories goes."""
    destinations: tuple[str, ...] | None = _mark(runnable, "destinations")
    return destinations


def asks_a_person(runnable: object) -> bool:
    return bool(_mark(runnable, "asks"))


def stops_the_run(runnable: object) -> bool:
    return bool(_mark(runnable, "stops"))


def is_stop_node(runnable: object) -> bool:
    return bool(_mark(runnable, "closes"))
