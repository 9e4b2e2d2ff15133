"""The roles that the library's functions have in a graph, for the routers' checks and for `check_graph`.

They are kept in an attribute, so `functools.wraps` carries them through any decorator.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple, TypeVar

from .._budget.budget import BudgetSource
from .._budget.labels import Routing
from .._langgraph.nodes import function_of
from .._langgraph.tool_nodes import is_tool_node

T = TypeVar("T")

# A private key that only an agent with a `BoundedMiddleware` has in its state.
AGENT_KEY = "bounded_agent"


class Roles(NamedTuple):
    needs_tally: bool = False
    runs_tools: bool = False
    """Whether it is a `ToolNode`, or one under `@metered` or `@bounded`."""
    budgets: tuple[BudgetSource, ...] = ()
    """Those of its `@bounded` decorators."""
    routing: Routing | None = None
    destinations: tuple[str, ...] = ()
    """Where a ready node goes."""
    ready_node: str | None = None
    """The name of the function that made it, such as `"stop_node"`."""


def with_roles(target: T, **roles: Any) -> T:
    """Give `target` these roles beside those that it has. It also needs the tally, unless they say otherwise."""
    vars(target)["_bounded_roles"] = roles_of(target)._replace(needs_tally=True)._replace(**roles)
    return target


def roles_of(runnable: object) -> Roles:
    function = function_of(runnable)
    while issubclass(type(function), partial):
        function = function.func  # type: ignore[attr-defined]
    for holder in (function, runnable, type(function).__call__):
        if type(roles := getattr(holder, "_bounded_roles", None)) is Roles:
            return roles
    return Roles(runs_tools=is_tool_node(runnable))
