"""`bounded_router`."""

from __future__ import annotations

import typing
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, overload

from langchain_core.runnables import Runnable
from langgraph.constants import END
from langgraph.errors import GraphBubbleUp
from langgraph.types import Send

from .._errors import BudgetExceeded
from .._langgraph import as_router
from . import marks
from .budget import BudgetSource, resolved
from .channel import current
from .reading import state_for
from .routing import Labels, OnExhausted, Progress, Routing
from .steering import Steering
from .stops import failure
from .tally import Tally
from .wrapping import declare_return, hints_of, wrapped

P = ParamSpec("P")
Route = Hashable | Sequence[Hashable]
PathMap = Mapping[Any, str] | Sequence[str]


class _Visit:
    """One call of a bounded router."""

    fallback = None

    def __init__(self, routing: Routing, state: Any) -> None:
        self._routing, self._state = routing, state
        self._task, self._account = current("bounded_router")

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> Literal[False]:
        # When a router raises, LangGraph keeps its node's writes, and a resume ends the run with no route taken.
        lost: Tally | None = None
        if isinstance(error, Exception) and not isinstance(error, BudgetExceeded | GraphBubbleUp):
            lost = {"stop": failure(error, f"the router after {self._task.name}")}
        self._account.save(self._task, lost)
        return False

    def before(self) -> bool:
        """A stopped run does not ask the route, which may need an update that was skipped."""
        return self._account.stop is not None

    def awaited(self, result: Awaitable[Any]) -> Awaitable[Any]:
        return result

    def after(self, result: Any) -> Any:
        routing, task, invocation = self._routing, self._task, self._account.run.invocation
        outer = invocation.path_map(task.name, routing.is_of) if invocation else None
        several = isinstance(result, list | tuple)
        budget = resolved(routing.budget, lambda: state_for(task, self._state))
        steering = Steering(routing, task, self._account, routing.ends(outer))
        chosen = result if several else [] if self._account.stop else [result]
        choices = steering.allowed(chosen, budget, self._state)
        if own := routing.path_map:
            # The same map may have been given to add_conditional_edges as well.
            choices = [c if isinstance(c, Send) or (outer and outer.get(c) == own[c]) else own[c] for c in choices]
        return choices if several or isinstance(choices[0], Send) else choices[0]


@overload
def bounded_router(
    route: Callable[P, Awaitable[Route]],
    budget: BudgetSource,
    *,
    done: Labels = ...,
    failed: Labels = ...,
    on_exhausted: OnExhausted | None = ...,
    path_map: PathMap | None = ...,
    progress: Progress | None = ...,
) -> Callable[P, Awaitable[Route]]: ...
@overload
def bounded_router(
    route: Callable[P, Route],
    budget: BudgetSource,
    *,
    done: Labels = ...,
    failed: Labels = ...,
    on_exhausted: OnExhausted | None = ...,
    path_map: PathMap | None = ...,
    progress: Progress | None = ...,
) -> Callable[P, Route]: ...
@overload
def bounded_router(
    route: Runnable[Any, Any],
    budget: BudgetSource,
    *,
    done: Labels = ...,
    failed: Labels = ...,
    on_exhausted: OnExhausted | None = ...,
    path_map: PathMap | None = ...,
    progress: Progress | None = ...,
) -> Runnable[Any, Route]: ...
def bounded_router(
    route: Any,
    budget: BudgetSource,
    *,
    done: Labels = END,
    failed: Labels = (),
    on_exhausted: OnExhausted | None = None,
    path_map: PathMap | None = None,
    progress: Progress | None = None,
) -> Any:
    """Wrap a routing function for `add_conditional_edges`, so that its loop ends on a budget.

    An exit is taken whatever is left of the budget. Every other label goes round, and is held to it.
    A `Send` counts as its node's name.

    Args:
        route: The routing function. With a `Literal` return type, labels are checked here and destinations at
            `compile()`.
        budget: A `Budget`, or a function from the state to one.
        done: The label or labels that mean success.
        failed: The label or labels that mean failure.
        on_exhausted: The label to take when a limit is reached, or a mapping from reason to label with a
            `"default"` entry. Without it the router raises `BudgetExceeded`.
        path_map: The node for each label, that of `on_exhausted` included. It is checked as a `Literal` is.
        progress: A function of the state that gives what `repeats` watches, in place of tool calls and results.
    """
    routing = Routing(budget, done, failed, on_exhausted, progress)
    router = wrapped("bounded_router", route, lambda _, state: _Visit(routing, state))
    returns = hints_of(getattr(route, "func", route) if isinstance(route, Runnable) else route).get("return")
    routing.declare(typing.get_args(returns) if typing.get_origin(returns) is Literal else None, path_map)
    if declared := routing.declared_returns():
        declare_return(router, Literal[declared])
    return marks.marked(as_router(marks.marked(router, routing=routing)), routing=routing)
