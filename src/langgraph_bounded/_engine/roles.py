"""The roles that the library's functions have in a graph, for the routers' checks and for `check_graph`.

A role is an attribute, so `functools.wraps` carries it through any decorator.
"""

from __future__ import annotations

import sys
from functools import partial
from typing import Any, TypeVar

from .._budget.budget import BudgetSource
from .._budget.labels import Routing
from .._langgraph.nodes import function_of
from .._langgraph.tool_nodes import is_tool_node

T = TypeVar("T")

# A private key that only an agent with a `BoundedMiddleware` has in its state.
AGENT_KEY = "bounded_agent"


def with_roles(target: T, **roles: Any) -> T:
    """Give `target` these roles. It also needs the tally in the state, unless they say otherwise."""
    for name, value in ({"needs_tally": True} | roles).items():
        setattr(target, f"_bounded_{name}", value)
    return target


def _role(runnable: object, name: str) -> Any:
    function = function_of(runnable)
    while issubclass(type(function), partial):
        function = function.func  # type: ignore[attr-defined]
    holders = (function, runnable, type(function).__call__)
    attribute = sys.intern(f"_bounded_{name}")  # Python's cache of attributes would keep each new copy of the name.
    return next(filter(None, (getattr(holder, attribute, None) for holder in holders)), None)


def needs_tally(runnable: object) -> bool:
    return bool(_role(runnable, "needs_tally"))


def is_metered(runnable: object) -> bool:
    """Whether it is `@metered` or the like. `tool_node` is not, so that it cannot hide a forgotten model node."""
    return bool(_role(runnable, "metered"))


def runs_tools(runnable: object) -> bool:
    """Whether it is a `ToolNode`, or one under `@metered` or `@bounded`."""
    return is_tool_node(runnable) or bool(_role(runnable, "runs_tools"))


def enforced_budgets(runnable: object) -> tuple[BudgetSource, ...]:
    """The budgets of its `@bounded` decorators."""
    return _role(runnable, "budgets") or ()


def routing_of(runnable: object) -> Routing | None:
    routing: Routing | None = _role(runnable, "routing")
    return routing


def destinations_of(runnable: object) -> tuple[str, ...] | None:
    """Where a node made by one of the factories goes."""
    destinations: tuple[str, ...] | None = _role(runnable, "destinations")
    return destinations


def asks_a_person(runnable: object) -> bool:
    """Whether it is a `continue_node`."""
    return bool(_role(runnable, "asks"))


def stops_the_run(runnable: object) -> bool:
    """Whether it is a `failure_handler`."""
    return bool(_role(runnable, "stops"))


def is_stop_node(runnable: object) -> bool:
    return bool(_role(runnable, "closes"))


def mends_history(runnable: object) -> bool:
    """Whether it is a `stop_node` or a `start_node`."""
    return bool(_role(runnable, "mends"))
