"""The bounded routers whose loops some code runs in, for the limits that cannot wait for the round's end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from .._budget.budget import Budget, for_work
from .._budget.labels import Progress, Routing
from .scope import Scope
from .state import budget_for
from .wiring import bounded_loops, is_in_loop


class Router(NamedTuple):
    budget: Budget
    progress: Progress | None
    scope: Scope
    """The innermost scope of the task that is in its loop."""


def routers_around(scopes: Sequence[Scope]) -> Iterator[Router]:
    """This may call a budget function, so do not hold the run's lock."""
    for account, scope in {scope.account: scope for scope in reversed(scopes)}.items():
        invocation = account.run.invocation
        for source, routing in bounded_loops(invocation):
            is_around = invocation.remembered(is_in_loop, account.node, source)
            if is_around and (budget := _budget_of(routing, source, scope)):
                yield Router(budget, routing.progress, scope)


def _budget_of(routing: Routing, source: str, scope: Scope) -> Budget | None:
    if isinstance(routing.budget, Budget):
        return for_work(routing.budget)
    known, task = scope.account.run.router_budgets, scope.task
    if task and source not in known:
        # Before the router's first turn, its function may miss a key that this round has yet to write.
        with suppress(LookupError, AttributeError, TypeError, ValueError):
            known[source] = budget_for(routing.budget, task)
    return known.get(source)
