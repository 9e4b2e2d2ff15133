"""`check_graph`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from .._budget import steering
from .._budget.channel import TallyChannel, missing_mixin
from .._budget.marks import AGENT_KEY
from .._budget.rounds import unmetered
from .._budget.tally import KEY
from . import advice
from .loops import Loops
from .problem import Problem, accepted
from .wiring import Wiring, limits_spend


def check_graph(
    graph_or_builder: StateGraph[Any, Any, Any, Any] | Runnable[Any, Any], *, ignore: str | Iterable[str] = ()
) -> list[Problem]:
    """Find the faults in a graph's wiring, and in its subgraphs. It runs no node and no router.

    Args:
        graph_or_builder: A compiled graph, a prebuilt agent, or a `StateGraph`, which need not compile.
        ignore: The findings to accept: each a code, or `"code:node"` for those that concern one node or subgraph.

    Returns:
        The problems. A sound graph gives none.
    """
    rules = accepted(ignore)
    graph = graph_or_builder
    while isinstance(graph, RunnableBindingBase):
        graph = graph.bound
    if not isinstance(graph, StateGraph | Pregel):
        raise TypeError(
            f"check_graph takes a StateGraph or a compiled graph, not {type(graph).__name__}."
            + " If this makes the graph, call it first." * callable(graph)
        )
    problems = _with_subgraphs(Wiring(graph, {}), "", set(), in_meter=False)
    return [problem for problem in dict.fromkeys(problems) if not any(rule.covers(problem) for rule in rules)]


def _with_subgraphs(wiring: Wiring, prefix: str, seen: set[Wiring], *, in_meter: bool) -> Iterator[Problem]:
    if wiring in seen or AGENT_KEY in wiring.channels:
        return
    seen.add(wiring)
    where = f"In the subgraph {prefix[:-1]!r}: " if prefix else ""
    for found in _in_agent(wiring) if wiring.is_agent else _in_graph(wiring, in_meter=in_meter):
        yield Problem(found.code, tuple(prefix + node for node in found.nodes), where + found.message)
    for node, subgraphs in wiring.subgraphs.items():
        is_metered = in_meter or node in wiring.measuring or (node in wiring.counting and node in wiring.metered)
        for subgraph in subgraphs:
            yield from _with_subgraphs(subgraph, f"{prefix}{node}/", seen, in_meter=is_metered)


def _in_agent(wiring: Wiring) -> Iterator[Problem]:
    """Its wiring is LangChain's, and has one fix."""
    if nodes := tuple(node for tangle, _ in Loops(wiring).unbounded() for node in tangle):
        yield Problem("unbounded-loop", nodes, advice.AGENT_LOOP)


def _in_graph(wiring: Wiring, *, in_meter: bool) -> Iterator[Problem]:
    loops = Loops(wiring)
    for tangle, cycle in loops.unbounded():
        yield Problem("unbounded-loop", tuple(tangle), advice.unbounded_loop(cycle, len(tangle)))
    for node in dict.fromkeys(edge.source for edge in loops.bypasses):
        yield Problem("bypassed-router", (node,), steering.bypassed(node))
    for nodes, label, ends in wiring.bad_labels:
        message = steering.unknown_label(nodes[0], label, ends) if nodes else advice.edge_from_nowhere(label)
        yield Problem("unknown-label", nodes or (str(label),), message)
    for loop in wiring.loops:
        if labels := loops.dead_ends(loop):
            yield Problem("unnamed-exit", (loop.node,), advice.unnamed_exit(loop.node, labels))
        if loop.node in wiring.cached:
            yield Problem("cached-router", (loop.node,), steering.cached_source(loop.node))
        if limits_spend(loop.routing) and loops.is_unmetered(loop):
            yield Problem("unmetered", (loop.node,), unmetered(loop.node))
    needy = wiring.counting if in_meter else wiring.counting | wiring.measuring
    if needy and not isinstance(wiring.channels.get(KEY), TallyChannel):
        nodes = tuple(node for node in wiring.order if node in needy)
        yield Problem("missing-state", nodes, missing_mixin("The budget", nodes[0]))
    for nodes, what in wiring.undeclared:
        yield Problem("unknown-routes", nodes, advice.unknown_routes(nodes, what))
