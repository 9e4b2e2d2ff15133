"""What the wiring of a running graph says about a loop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from .._budget.labels import Routing
from .._langgraph.invocation import MaybeInvocation
from .._shared.reach import reachable
from . import roles


def loop_body(invocation: MaybeInvocation, source: str, destinations: Iterable[str]) -> set[str] | None:
    """The nodes on a way from `destinations` back to `source`, or `None` if a router on it is undeclared."""
    links = invocation.links()
    ahead = reachable(
        links.keys() & destinations,
        lambda name: () if name == source else links[name].always | links[name].maybe,
    )
    for name in ahead - {source}:
        if not links[name].complete or (not links[name].maybe and roles.routing_of(invocation.node(name))):
            return None
    before = defaultdict(list)
    for name in ahead - {source}:
        for successor in links[name].always | links[name].maybe:
            before[successor].append(name)
    return reachable(ahead & {source}, before.__getitem__)


def is_in_loop(invocation: MaybeInvocation, node: str, source: str) -> bool:
    """Whether `node` may run in a round of the loop at `source`. True if the wiring does not tell."""
    if node == source:
        return True
    links = invocation.links()[source]
    body = loop_body(invocation, source, links.always | links.maybe) if links.complete else None
    return not body or node in body


def may_lead_to(invocation: MaybeInvocation, start: str, target: str) -> bool:
    """Whether there is a way from `start` to `target`, or a router on the way that does not say where it leads."""
    links = invocation.links()

    def successors(name: str) -> set[str]:
        handled = roles.destinations_of(invocation.node(name)) or ()
        return links[name].always | links[name].maybe | (links.keys() & handled)

    ahead = reachable(links.keys() & {start}, successors)
    return target in ahead or not all(links[name].complete for name in ahead)


def is_bypassed(invocation: MaybeInvocation, source: str) -> bool:
    """Whether static edges alone lead from `source` back to it."""
    links = invocation.links()
    return source in links and source in reachable(links[source].always, lambda name: links[name].always)


def bounded_loops(invocation: MaybeInvocation) -> list[tuple[str, Routing]]:
    """Each bounded router and command of the graph, with the name of its node."""
    return invocation.remembered(_all_bounded_loops)


def _all_bounded_loops(invocation: MaybeInvocation) -> list[tuple[str, Routing]]:
    loops = []
    for name in invocation.node_names:
        for runnable in (invocation.node(name), *(branch.path for branch in invocation.branches(name))):
            if routing := roles.routing_of(runnable):
                loops.append((name, routing))
    return loops
