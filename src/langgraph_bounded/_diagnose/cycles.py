"""Finds the cycles of a directed graph that can go round for ever. Nothing here recurses, as graphs can be large."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple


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


def by_source(edges: Iterable[Edge]) -> defaultdict[str, list[Edge]]:
    grouped = defaultdict(list)
    for edge in edges:
        grouped[edge.source].append(edge)
    return grouped


def components(edges: Iterable[Edge]) -> dict[str, str]:
    """For each node, the one that stands for its strongly connected component (Tarjan's algorithm)."""
    leaving = by_source(edges)
    component: dict[str, str] = {}
    order: dict[str, int] = {}
    lowest: dict[str, int] = {}
    unplaced: list[str] = []
    path: list[tuple[str, Iterator[Edge]]] = []

    def enter(node: str) -> None:
        order[node] = lowest[node] = len(order)
        unplaced.append(node)
        path.append((node, iter(leaving[node])))

    for root in list(leaving):
        if root not in order:
            enter(root)
        while path:
            node, onward = path[-1]
            if edge := next(onward, None):
                if edge.target not in order:
                    enter(edge.target)
                elif edge.target not in component:
                    lowest[node] = min(lowest[node], order[edge.target])
                continue
            path.pop()
            if lowest[node] == order[node]:
                while node not in component:
                    component[unplaced.pop()] = node
            else:
                lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[node])
    return component


def _pruned(edges: Sequence[Edge]) -> list[Edge]:
    """Remove the edges that lead to no cycle, and the rounds of each router whose exits all lead to none.

    Such a router's count never restarts, so its rounds end. Removing them may do the same for another router, so
    one pass leaves nothing of a sound graph, however deeply its loops nest.
    """
    entering, rounds = defaultdict(list), defaultdict(list)
    for index, edge in enumerate(edges):
        entering[edge.target].append(index)
        if edge.kind is Kind.ROUND:
            rounds[edge.source].append(index)
    leaving = Counter(edge.source for edge in edges)
    exits = Counter(edge.source for edge in edges if edge.kind in EXITS)
    waiting = [
        index
        for index, edge in enumerate(edges)
        if not leaving[edge.target] or (edge.kind is Kind.ROUND and not exits[edge.source])
    ]
    gone = set()
    while waiting:
        if (index := waiting.pop()) in gone:
            continue
        gone.add(index)
        source = edges[index].source
        leaving[source] -= 1
        if not leaving[source]:
            waiting += entering[source]
        if edges[index].kind in EXITS:
            exits[source] -= 1
            if not exits[source]:
                waiting += rounds[source]
    return [edge for index, edge in enumerate(edges) if index not in gone]


def endless(edges: Sequence[Edge]) -> list[Edge]:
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


def tangles(edges: Sequence[Edge]) -> list[list[Edge]]:
    """Group edges that all lie on cycles into tangles. A tangle is a set of cycles that are linked by shared nodes."""
    component = components(edges)
    grouped = defaultdict(list)
    for edge in edges:
        grouped[component[edge.source]].append(edge)
    return list(grouped.values())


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
