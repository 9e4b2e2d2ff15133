"""Parallel branches that go round a loop out of step with each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import product

from .cycles import Edge, Kind, by_source, components


def _parallel_pairs(leaving: Sequence[Edge]) -> Iterator[tuple[str, str]]:
    """Nodes that start together. Branches that are all in step with the first are in step with each other."""
    if static := [edge for edge in leaving if edge.kind is Kind.STATIC]:
        yield from ((static[0].target, edge.target) for edge in leaving if edge.kind is not Kind.HANDLER)


def with_crowded_rounds(edges: Sequence[Edge], deferred: Collection[str]) -> list[Edge]:
    """The edges, with `CROWDED` for the rounds of a router that one branch reaches while another is under way.

    The first branch's exit restarts the count for the second, which goes round and forks again. A join or a
    deferred node that both branches lead to brings them back into step.
    """
    free = [edge for edge in edges if not edge.joins]
    component = components(free)
    inner = [edge for edge in free if component[edge.source] == component[edge.target]]
    leaving = by_source(inner)
    in_step = defaultdict(set)
    for edge in inner:
        if edge.kind is Kind.ROUND:
            in_step[component[edge.source]].add(edge.source)
    pairs = [pair for fork in leaving.values() for pair in _parallel_pairs(fork)]
    seen, crowded = set(pairs), set()
    for one, other in pairs:
        if one == other or not (routers := in_step[component[one]]):
            continue
        # A deferred node waits while the other branch goes on.
        running = {one, other}.difference(deferred) or {one, other}
        crowded |= routers & running
        routers -= running
        ones, others = ([edge.target for edge in leaving[node]] if node in running else [node] for node in (one, other))
        onward = set(product(ones, others)) - seen
        seen |= onward
        pairs += onward
    return [e._replace(kind=Kind.CROWDED) if e.kind is Kind.ROUND and e.source in crowded else e for e in edges]
