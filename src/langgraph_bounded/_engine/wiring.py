"""What the wiring of a running graph says about a loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from .._budget.budget import Budget, for_work
from .._budget.labels import Routing
from .._langgraph.invocation import Invocation
from .._langgraph.tool_nodes import tool_nodes_of
from .._shared.reach import reachable
from .roles import roles_of
from .run import Run


def loop_body(invocation: Invocation, source: str, destinations: Iterable[str]) -> set[str] | None:
    """The nodes on a way from `destinations` back to `source`, or `None` if a router on it is undeclared."""
    links = invocation.links()
    ahead = reachable(
        links.keys() & destinations,
        lambda name: () if name == source else links[name].successors,
    )
    for name in ahead - {source}:
        if not links[name].complete or (not links[name].maybe and roles_of(invocation.node(name)).routing):
            return None
    before = defaultdict(list)
    for name in ahead - {source}:
        for successor in links[name].successors:
            before[successor].append(name)
    return reachable(ahead & {source}, before.__getitem__)


def is_in_loop(invocation: Invocation, node: str, source: str) -> bool:
    """Whether `node` may run in a round of the loop at `source`. True if the wiring does not tell."""
    if node == source:
        return True
    links = invocation.links()[source]
    body = loop_body(invocation, source, links.successors) if links.complete else None
    return not body or node in body


def may_lead_to(invocation: Invocation, start: str, target: str) -> bool:
    """Whether there is a way from `start` to `target`, or a router on the way that does not say where it leads."""
    links = invocation.links()

    def successors(name: str) -> set[str]:
        handled = roles_of(invocation.node(name)).destinations
        return links[name].successors | (links.keys() & handled)

    ahead = reachable(links.keys() & {start}, successors)
    return target in ahead or not all(links[name].complete for name in ahead)


def may_reach(invocation: Invocation, start: str, target: str) -> bool:
    """Whether the declared edges lead from `start` to `target`."""
    links = invocation.links()
    return target in reachable(links.keys() & {start}, lambda name: links[name].successors)


def is_bypassed(invocation: Invocation, source: str) -> bool:
    """Whether static edges alone lead from `source` back to it."""
    links = invocation.links()
    return source in links and source in reachable(links[source].always, lambda name: links[name].always)


def bounded_loops(invocation: Invocation) -> list[tuple[str, Routing]]:
    """Each bounded router and command of the graph, with the name of its node."""
    return invocation.remembered(_all_bounded_loops)


def _all_bounded_loops(invocation: Invocation) -> list[tuple[str, Routing]]:
    loops = []
    for name in invocation.node_names:
        for runnable in (invocation.node(name), *(branch.path for branch in invocation.branches(name))):
            if routing := roles_of(runnable).routing:
                loops.append((name, routing))
    return loops


def loops_around(run: Run, node: str) -> dict[str, Budget]:
    """By node, the budget of each router whose loop `node` is in. A budget function's is known once it was asked."""
    budgets = {
        source: for_work(routing.budget) if isinstance(routing.budget, Budget) else run.router_budgets.get(source)
        for source, routing in bounded_loops(run.invocation)
        if run.invocation.remembered(is_in_loop, node, source)
    }
    return {source: budget for source, budget in budgets.items() if budget}


def longest_round(invocation: Invocation, source: str, destinations: tuple[str, ...]) -> int:
    """The steps of the longest way round, or 0 if the wiring does not tell. A shorter branch may come back first."""
    links, body = invocation.links(), loop_body(invocation, source, destinations) or set()
    # Each step moves all branches on. A cycle inside the body is followed only as far as the body has nodes.
    steps, running = 1, body.intersection(destinations) - {source}
    while running and steps < len(body):
        running = {after for name in running for after in links[name].successors} & body - {source}
        steps += 1
    # A cycle makes a wide body look long. That is taken for its length only if branches are sure to run side by side.
    forks = len(body.intersection(destinations)) > 1 or any(len(links[name].always & body) > 1 for name in body)
    return steps if forks or not running else 0


def tool_runners(invocation: Invocation) -> set[str]:
    """The nodes that are a `ToolNode`, also under a decorator or a wrapper."""
    return invocation.remembered(_all_tool_runners)


def _all_tool_runners(invocation: Invocation) -> set[str]:
    decorated = {name for name in invocation.node_names if roles_of(invocation.node(name)).runs_tools}
    return decorated | invocation.remembered(tool_nodes_of).names
