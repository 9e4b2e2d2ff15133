"""What a graph's edges say about its loops."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import cached_property

from langgraph.constants import START

from .._shared.reach import reachable
from .cycles import EXITS, Edge, Kind, by_source, components, endless, tangles, way_back
from .wiring import Loop, Wiring

# An imaginary node that leads to every other. LangGraph allows no colon in a real node's name.
_ANYWHERE = ":anywhere"
_BOUNDED_CHOICES = (Kind.ROUND, Kind.HELD, Kind.EXIT)


class Loops:
    """Answers questions about the loops of one graph."""

    def __init__(self, wiring: Wiring) -> None:
        self._wiring = wiring
        # Where routes are unknown, any node may come next, so that nothing is reported on a guess.
        unsure = {node for gap in wiring.undeclared for node in gap.nodes}
        unsure.update(node for gap in wiring.bad_labels for node in gap.nodes)
        possible = [
            *wiring.edges,
            *(Edge(node, _ANYWHERE, Kind.CHOSEN) for node in unsure),
            *(Edge(_ANYWHERE, node, Kind.CHOSEN) for node in wiring.order if unsure and node != START),
        ]
        self._component = components(possible)

    def _leads_back(self, target: str, node: str) -> bool:
        return target in self._component and self._component[target] == self._component.get(node)

    def dead_ends(self, loop: Loop) -> list[Hashable]:
        """The labels that are taken as rounds, but cannot lead back."""
        return [label for label, target in loop.rounds.items() if not self._leads_back(target, loop.node)]

    @cached_property
    def bypasses(self) -> list[Edge]:
        """The static edges by which a bounded router's node runs again, whatever the router says."""
        component = components(self._wiring.edges)
        inner = by_source(e for e in self._wiring.edges if component[e.source] == component[e.target])
        return [
            edge for node in dict.fromkeys(loop.node for loop in self._wiring.loops) for edge in _bypasses(node, inner)
        ]

    def unbounded(self, *, has_tally: bool) -> Iterator[tuple[list[str], list[Edge]]]:
        """Each tangle of cycles that no budget holds: its nodes, and one of its cycles."""
        bypasses = set(self.bypasses)
        edges = [e for e in self._wiring.edges if e not in bypasses and not (has_tally and e.kind is Kind.HANDOFF)]
        repeatable = [edge for edge in edges if edge.kind not in (Kind.FAILURE, Kind.HELD)]
        running = endless(repeatable)
        # Once a failure_handler has stopped the run, every bounded router takes on_exhausted.
        after_stop = by_source(edge for edge in edges if edge.kind not in _BOUNDED_CHOICES)
        reached = reachable(
            (edge.target for edge in edges if edge.kind is Kind.FAILURE),
            lambda node: (edge.target for edge in after_stop[node]),
        )
        stopped = endless([edge for node in self._wiring.order if node in reached for edge in after_stop[node]])
        position = self._wiring.order.__getitem__
        for tangle in tangles([*running, *stopped]):
            nodes = sorted({edge.source for edge in tangle}, key=position)
            yield nodes, _cycle_to_show(tangle, nodes[0])


def _bypasses(node: str, leaving: dict[str, list[Edge]]) -> list[Edge]:
    static = [edge for edge in leaving.get(node, ()) if edge.kind is Kind.STATIC]
    return static if way_back(node, static, leaving) else []


def _cycle_to_show(tangle: list[Edge], first: str) -> list[Edge]:
    """A cycle that shows the cause: one that passes no round if there is one, else one through an exit."""
    edges = [edge._replace(joins=frozenset()) for edge in tangle]
    counted = [edge for edge in edges if edge.kind is not Kind.ROUND]
    if unheld := endless(counted):
        leaving = by_source(unheld)
        start = first if first in leaving else unheld[0].source
        return way_back(start, leaving[start], leaving)
    restart = next(edge for edge in edges if edge.kind in EXITS)
    return way_back(restart.source, [restart], by_source(edges))
