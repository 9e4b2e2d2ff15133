"""Finds the cycles of a directed graph that can go round for ever. Nothing here recurses, as graphs can be large."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from .._shared.reach import reachable


class Kind(Enum):
    """What decides whether an edge is taken, and what limits how often."""

    STATIC = auto()
    """It is always taken."""
    CHOSEN = auto()
    """A router or a command with no budget chooses it."""
    HANDOFF = auto()
    """A bounded agent's tool hands over by it. That is counted only if the graph around the agent has a tally."""
    ROUND = auto()
    """A bounded router counts it as an attempt. Each exit from the same node restarts that count."""
    HELD = auto()
    """It is limited by something that nothing restarts: a total of the run, or a person's answer."""
    EXIT = auto()
    """It is a bounded router's `done` or `failed` label."""
    EXHAUSTED = auto()
    """It is a bounded router's `on_exhausted` label."""
    HANDLER = auto()
    """The user's own error handler takes it."""
    FAILURE = auto()
    """A `failure_handler` takes it, which leaves the run stopped."""


EXITS = (Kind.EXIT, Kind.EXHAUSTED)


class Edge(NamedTuple):
    source: str
    target: str
    kind: Kind
    joins: frozenset[str] = frozenset()
    """For an edge that waits for several nodes: all of them."""


def grouped(edges: Iterable[Edge], key: Callable[[Edge], str] = attrgetter("source")) -> defaultdict[str, list[Edge]]:
    """The edges by their source, or by another key."""
    groups = defaultdict(list)
    for edge in edges:
        groups[key(edge)].append(edge)
    return groups


def components(edges: Sequence[Edge]) -> dict[str, str]:
    """For each node, the one that stands for its strongly connected component (Kosaraju's algorithm)."""
    leaving, entering = grouped(edges), grouped(edges, attrgetter("target"))
    entered, finished = set(), []
    stack = [(node, False) for node in leaving]
    while stack:
        node, is_finished = stack.pop()
        if is_finished:
            finished.append(node)
        elif node not in entered:
            entered.add(node)
            stack += [(node, True), *((edge.target, False) for edge in leaving[node])]
    component: dict[str, str] = {}
    for root in reversed(finished):
        if root not in component:
            members = reachable([root], lambda node: (e.source for e in entering[node] if e.source not in component))
            component.update(dict.fromkeys(members, root))
    return component


def _pruned(edges: Sequence[Edge]) -> list[Edge]:
    """Remove the edges that lead to no cycle, and the rounds of each router whose exits all lead to none.

    Such a router's count never restarts, so its rounds end. Removing them may do the same for another router, so
    one pass leaves nothing of a sound graph, however deeply its loops nest.
    """
    leaving, entering = grouped(edges), grouped(edges, attrgetter("target"))
    ways_on = {node: set(its_edges) for node, its_edges in leaving.items()}
    exits = {node: {edge for edge in its_edges if edge.kind in EXITS} for node, its_edges in leaving.items()}
    in_doubt = list(edges)
    while in_doubt:
        edge = in_doubt.pop()
        can_repeat = ways_on.get(edge.target) and (edge.kind is not Kind.ROUND or exits[edge.source])
        if not can_repeat and edge in ways_on[edge.source]:
            ways_on[edge.source].remove(edge)
            exits[edge.source].discard(edge)
            if not ways_on[edge.source]:
                in_doubt += entering[edge.source]
            elif edge.kind in EXITS and not exits[edge.source]:
                in_doubt += leaving[edge.source]
    return [edge for edge in edges if edge in ways_on[edge.source]]


def _endless(edges: Sequence[Edge]) -> list[Edge]:
    """The edges that lie on a cycle which no budget holds."""
    while True:
        edges = _pruned(edges)
        component = components(edges)
        # A join fires again only if all of its nodes run again.
        joins = {edge.joins for edge in edges}
        broken_joins = {nodes for nodes in joins if len({component.get(node) for node in nodes}) > 1}
        inner = [e for e in edges if component[e.source] == component[e.target] and e.joins not in broken_joins]
        if len(inner) == len(edges):
            return inner
        edges = inner


def way_back(node: str, first: Iterable[Edge], leaving: Mapping[str, Sequence[Edge]]) -> list[Edge]:
    """A shortest cycle from `node` that begins with one of the edges `first`. Empty if there is none."""
    reached_by: dict[str, Edge] = {}
    arrived: defaultdict[tuple[frozenset[str], str], set[str]] = defaultdict(set)
    waiting = deque(first)
    while waiting and node not in reached_by:
        edge = waiting.popleft()
        arrived[edge.joins, edge.target].add(edge.source)
        if edge.target not in reached_by and len(arrived[edge.joins, edge.target]) >= len(edge.joins):
            reached_by[edge.target] = edge
            waiting += leaving.get(edge.target, ())
    way = [reached_by[node]] if node in reached_by else []
    while way and way[-1].source != node:
        way.append(reached_by[way[-1].source])
    return way[::-1]


def tangles(edges: list[Edge], order: dict[str, int]) -> Iterator[tuple[tuple[str, ...], list[Edge]]]:
    """Each set of cycles that no budget holds and that are linked by shared nodes: its nodes, and one of its cycles."""
    running = _endless([edge for edge in edges if edge.kind not in (Kind.FAILURE, Kind.HELD)])
    # Once a failure_handler has stopped the run, every bounded router takes on_exhausted.
    after_stop = grouped(edge for edge in edges if edge.kind not in (Kind.ROUND, Kind.HELD, Kind.EXIT))
    failures = (edge.target for edge in edges if edge.kind is Kind.FAILURE)
    reached = reachable(failures, lambda node: (edge.target for edge in after_stop[node]))
    unheld = running + _endless([edge for node in order if node in reached for edge in after_stop[node]])
    component = components(unheld)
    for tangle in grouped(unheld, lambda edge: component[edge.source]).values():
        nodes = tuple(sorted({edge.source for edge in tangle}, key=order.__getitem__))
        yield nodes, _cycle_to_show(tangle, nodes[0])


def _cycle_to_show(tangle: list[Edge], first: str) -> list[Edge]:
    """A cycle that shows the cause: one that passes no round if there is one, else one through an exit."""
    edges = [edge._replace(joins=frozenset()) for edge in tangle]
    if leaving := grouped(_endless([edge for edge in edges if edge.kind is not Kind.ROUND])):
        start = first if first in leaving else next(iter(leaving))
        return way_back(start, leaving[start], leaving)
    restart = next(edge for edge in edges if edge.kind in EXITS)
    return way_back(restart.source, [restart], grouped(edges))
