"""`bounded_router`."""

from __future__ import annotations

import typing
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import Any, Literal, ParamSpec, overload

from langchain_core.runnables import Runnable
from langgraph.constants import END
from langgraph.errors import GraphBubbleUp
from langgraph.types import Send

from .._budget.budget import BudgetSource
from .._budget.labels import Labels, OnExhausted, Progress, Routing
from .._budget.tally import Tally
from .._engine import resume
from .._engine.channel import current
from .._engine.roles import roles_of, with_roles
from .._engine.state import budget_for
from .._engine.stopping import error_stop
from .._errors import BudgetExceeded
from .._langgraph.invocation import Invocation
from .._shared.callables import hints_of
from .._shared.wrapping import declare_return, wrapped
from .decision import Decision, prepare_for

P = ParamSpec("P")
Route = Hashable | Sequence[Hashable]
PathMap = Mapping[Any, str] | Sequence[str]


class _RouterCall:
    """One call of a bounded router. A stopped run does not ask the route, which may need an update that was skipped."""

    def __init__(self, routing: Routing, state: Any) -> None:
        self._routing, self._state = routing, state
        self._task, self._account = current("bounded_router")

    def call(self, route: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self._allowed(None if self._account.stop else route(*args, **kwargs))

    async def acall(self, route: Callable[..., Awaitable[Any]], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return self._allowed(None if self._account.stop else await route(*args, **kwargs))

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Save the account. If a router raises, LangGraph keeps its node's writes, and a resume takes no route."""
        for_resume: Tally | None = None
        if isinstance(error, Exception) and not isinstance(error, BudgetExceeded | GraphBubbleUp):
            for_resume = {"stop": error_stop(error, f"the router after {self._task.name}")}
        resume.save(self._account, self._task, for_resume)

    def _allowed(self, result: Any) -> Any:
        routing, task, account = self._routing, self._task, self._account
        outer = account.run.invocation.remembered(_outer_path_map, task.name, routing)
        several = isinstance(result, list | tuple)
        budget = budget_for(routing.budget, task, self._state)
        chosen = result if several else [] if account.stop else [result]
        choices = Decision(routing, task, account, routing.path_map or outer).allowed(chosen, budget, self._state)
        if own := routing.path_map:
            # The same map may have been given to add_conditional_edges as well.
            choices = [c if isinstance(c, Send) or (outer and outer.get(c) == own[c]) else own[c] for c in choices]
        return choices if several or isinstance(choices[0], Send) else choices[0]


def _outer_path_map(invocation: Invocation, node: str, routing: Routing) -> Mapping[Hashable, str] | None:
    """The map that LangGraph applies to what this router returns."""
    return next((branch.ends for branch in invocation.branches(node) if roles_of(branch.path).routing is routing), None)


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

    An exit is taken whatever is left of the budget. Every other label goes round, if the budget allows.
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

    Example:
        ```python
        router = bounded_router(tools_condition, Budget(attempts=8), on_exhausted="stop")
        builder.add_conditional_edges("llm", router)
        ```
    """
    routing = Routing(budget, done, failed, on_exhausted, progress)
    prepare_for(budget)
    router = wrapped("bounded_router", route, lambda _, state: _RouterCall(routing, state), is_router=True)
    returns = hints_of(getattr(route, "func", route) if isinstance(route, Runnable) else route).get("return")
    routing.declare(typing.get_args(returns) if typing.get_origin(returns) is Literal else None, path_map)
    if declared := routing.declared_returns():
        declare_return(router, Literal[declared])
    return with_roles(router, routing=routing)
