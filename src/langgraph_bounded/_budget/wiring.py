"""What the wiring of a running graph says about a loop. Asked only on rare paths, as it reads every node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from .._langgraph import Invocation
from .._reach import reachable
from . import marks
from .tally import Tally


def loop_body(invocation: Invocation, source: str, destinations: Iterable[str]) -> set[str] | None:
    """The nodes on a way from `destinations` back to `source`, or `None` if a router on it is undeclared."""
    links = invocation.links()
    ahead = reachable(
        links.keys() & destinations,
        lambda name: () if name == source else links[name].always | links[name].maybe,
    )
    for name in ahead - {source}:
        if not links[name].complete or (not links[name].maybe and marks.routing_of(invocation.node(name))):
            return None
    before = defaultdict(list)
    for name in ahead - {source}:
        for successor in links[name].always | links[name].maybe:
            before[successor].append(name)
    return reachable(ahead & {source}, before.__getitem__)


def is_in_loop(invocation: Invocation, node: str, source: str) -> bool:
    """Whether `node` may run in a round of the loop at `source`. True if the wiring does not tell."""
    if node == source:
        return True
    links = invocation.links()[source]
    body = loop_body(invocation, source, links.always | links.maybe) if links.complete else None
    return not body or node in body


def may_lead_to(invocation: Invocation, start: str, target: str) -> bool:
    links = invocation.links()

    def successors(name: str) -> set[str]:
        handled = marks.destinations_of(invocation.node(name)) or ()
        return links[name].always | links[name].maybe | (links.keys() & handled)

    ahead = reachable(links.keys() & {start}, successors)
    return target in ahead or not all(links[name].complete for name in ahead)


def is_bypassed(invocation: Invocation, source: str) -> bool:
    """Whether static edges alone lead from `source` back to it."""
    links = invocation.links()
    return source in reachable(links[source].always, lambda name: links[name].always)


def closed_at_end(tally: Tally, invocation: Invocation) -> Tally:
    """The tally of a graph that has ended. A loop that was left by some other route is completed.

    One whose last label could never have led back stays open: that label is an exit that nobody named.
    """
    tally = tally | {"ended": True}
    for name, loop in tally.get("loops", {}).items():
        if loop["outcome"] == "running" and (
            not loop.get("next") or loop_body(invocation, name, loop["next"]) != set()
        ):
            tally["loops"] = tally["loops"] | {name: loop | {"outcome": "completed"}}
    return tally
