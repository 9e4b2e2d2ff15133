"""`check_graph`: the problems of a graph and its subgraphs, each with its fix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from langchain_core.runnables import Runnable
from langchain_core.runnables.base import RunnableBindingBase
from langgraph.graph import START, StateGraph
from langgraph.pregel import Pregel

from .._budget.budget import Budget
from .._budget.labels import listed
from .._budget.tally import KEY
from .._budget.tool_limit import ANY_TOOL
from .._engine.channel import TallyChannel, missing_mixin
from .._engine.roles import AGENT_KEY
from .._routers import decision
from .cycles import EXITS, Edge, Kind, components, grouped, tangles, way_back
from .problem import CODES, Problem, accepted, is_covered, shortened
from .wiring import Key, Wiring

# An imaginary node that leads to every other. LangGraph allows no colon in a real node's name.
_ANYWHERE = ":anywhere"

_AGENT_LOOP = (
    "This agent goes round for as long as its model asks for tools. "
    "Wrap it in with_budget(agent, Budget(...)), or give create_agent middleware=[BoundedMiddleware(Budget(...))]."
)

# `with_budget` holds every cycle, wherever it leads, and brings its own tally.
_MENDED_BY_BUDGET = ("unbounded-loop", "unknown-routes", "missing-state")


def check_graph(
    graph_or_builder: StateGraph[Any, Any, Any, Any] | Runnable[Any, Any], *, ignore: str | Iterable[str] = ()
) -> list[Problem]:
    """Find the faults in a graph's wiring, and in its subgraphs. It runs no node and no router.

    Args:
        graph_or_builder: A compiled graph, a prebuilt agent, or a `StateGraph`, which need not compile.
        ignore: The findings to accept: each a code, or `"code:node"` for those that concern one node or subgraph.

    Returns:
        The problems. A sound graph gives none.

    Example:
        ```python
        def test_wiring():
            assert check_graph(graph) == []
        ```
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
    read: dict[Key, Wiring] = {}
    problems = [*_with_subgraphs(Wiring(graph, read), "", set(), in_meter=False, in_budget=False)]
    problems += [problem for wiring in read.values() for problem in _unknown_tools(wiring)]
    return [problem for problem in dict.fromkeys(problems) if not any(is_covered(problem, *rule) for rule in rules)]


def _with_subgraphs(
    wiring: Wiring, prefix: str, seen: set[tuple[Wiring, bool]], *, in_meter: bool, in_budget: bool
) -> Iterator[Problem]:
    """The problems of one graph and its subgraphs.

    Args:
        in_meter: Whether a metered node runs this graph.
        in_budget: Whether it runs in a graph that `with_budget` holds.
    """
    in_budget = in_budget or wiring.has_budget
    if (wiring, in_budget) in seen or AGENT_KEY in wiring.channels:
        return
    seen.add((wiring, in_budget))
    where = f"In the subgraph {prefix[:-1]!r}: " if prefix else ""
    own = _in_agent(wiring) if wiring.is_agent else _in_graph(wiring, in_meter=in_meter)
    for found in sorted(own, key=lambda problem: CODES.index(problem.code)):
        if not (in_budget and found.code in _MENDED_BY_BUDGET):
            yield Problem(found.code, tuple(prefix + node for node in found.nodes), where + found.message)
    for node, subgraphs in wiring.subgraphs.items():
        is_metered = in_meter or node in wiring.metered
        for subgraph in subgraphs:
            yield from _with_subgraphs(subgraph, f"{prefix}{node}/", seen, in_meter=is_metered, in_budget=in_budget)


def _unknown_tools(wiring: Wiring) -> Iterator[Problem]:
    """A limit under a misspelt name would hold nothing. What a budget function gives cannot be seen."""
    if not (names := {name for each in wiring.budgets if isinstance(each, Budget) for name in each.tools}):
        return
    graphs = [wiring]
    for graph in graphs:
        graphs += {inner for subgraphs in graph.subgraphs.values() for inner in subgraphs}.difference(graphs)
    in_sight = sorted({name for graph in graphs for name in graph.tools})
    for name in sorted(names.difference(in_sight, [ANY_TOOL])):
        yield Problem(
            "unknown-tool",
            (name,),
            f"A budget has a ToolLimit for {name!r}, but no tool in sight has that name (there are: "
            f"{shortened(in_sight) or 'none'}). Correct it, or ignore 'unknown-tool:{name}' if the tool "
            "comes only at run time.",
        )


def _in_agent(wiring: Wiring) -> Iterator[Problem]:
    """The problems of a prebuilt agent. The user did not wire it, so all that it can lack is the middleware."""
    if nodes := tuple(node for tangle, _ in tangles(wiring.edges, wiring.order) for node in tangle):
        yield Problem("unbounded-loop", nodes, _AGENT_LOOP)


def _in_graph(wiring: Wiring, *, in_meter: bool) -> Iterator[Problem]:
    yield from wiring.problems
    has_tally = isinstance(wiring.channels.get(KEY), TallyChannel)
    bypassing = dict.fromkeys(_bypasses(wiring))
    edges = [edge for edge in wiring.edges if edge not in bypassing and not (has_tally and edge.kind is Kind.HANDOFF)]
    for tangle, cycle in tangles(edges, wiring.order):
        yield Problem("unbounded-loop", tangle, _unbounded_loop(cycle, len(tangle)))
    for edge in bypassing:
        yield Problem("bypassed-router", (edge.source,), decision.bypassed(edge.source))
    yield from _unnamed_exits(wiring)
    for node, _ in wiring.loops:
        if node in wiring.cached:
            yield Problem("cached-router", (node,), decision.cached_source(node))
    needing_tally = wiring.need_tally if in_meter else wiring.need_tally | wiring.metered
    if needing_tally and not has_tally:
        nodes = tuple(node for node in wiring.order if node in needing_tally)
        yield Problem("missing-state", nodes, missing_mixin("The budget", nodes[0]))


def _bypasses(wiring: Wiring) -> Iterator[Edge]:
    """The static edges by which a bounded router's node runs again, whatever the router says."""
    component = components(wiring.edges)
    leaving = grouped(edge for edge in wiring.edges if component[edge.source] == component[edge.target])
    for node, _ in wiring.loops:
        static = [edge for edge in leaving[node] if edge.kind is Kind.STATIC]
        if way_back(node, static, leaving):
            yield from static


def _unnamed_exits(wiring: Wiring) -> Iterator[Problem]:
    # Where routes are unknown, any node may come next, so that nothing is reported on a guess.
    guesses = [Edge(node, _ANYWHERE, Kind.CHOSEN) for problem in wiring.problems for node in problem.nodes]
    guesses += [Edge(_ANYWHERE, node, Kind.CHOSEN) for node in wiring.order if node != START]
    component = components([*wiring.edges, *guesses])
    for node, rounds in wiring.loops:
        labels = [label for label, to in rounds.items() if to not in component or component[to] != component.get(node)]
        if labels:
            yield Problem(
                "unnamed-exit",
                (node,),
                f"After {node!r}, {listed(labels)} cannot lead back, but is in neither done nor failed. It would count "
                'as a round, and the run would be reported as "completed". Name it in done= or failed=.',
            )


def _unbounded_loop(cycle: Sequence[Edge], tangled: int) -> str:
    """The message for `cycle`, which is one of the cycles among `tangled` nodes."""
    way = shortened([*(edge.source for edge in cycle), cycle[0].source], " -> ")
    cause, rewiring = _cause_and_rewiring(cycle)
    more = f" It is one of several cycles among {tangled} nodes." if tangled > len(cycle) else ""
    return (
        f"The cycle {way} can go round for ever: {cause}. Wrap the compiled graph in with_budget(graph, Budget(...)), "
        f"or mend its wiring. {rewiring}.{more}"
    )


def _cause_and_rewiring(cycle: Sequence[Edge]) -> tuple[str, str]:
    if handled := next((e for e in cycle if e.kind in (Kind.HANDLER, Kind.FAILURE)), None):
        return (
            f"when {handled.source!r} fails, its error handler goes to {handled.target!r} and skips its router",
            "Send the handler out of the loop, such as to a stop_node() or END, or through a node with a "
            "bounded_router",
        )
    if leaving := next((edge for edge in cycle if edge.kind in EXITS), None):
        taken = "on_exhausted" if leaving.kind is Kind.EXHAUSTED else "an exit"
        return (
            f"it leaves {leaving.source!r} by {taken}, which is never refused and restarts the count of attempts",
            "Lead that label out of the cycle, or put another bounded_router on the way back",
        )
    if handoff := next((edge for edge in cycle if edge.kind is Kind.HANDOFF), None):
        return (
            f"the agent {handoff.source!r} hands over, and this graph's state has nowhere to count that",
            "Add BoundedState to the bases of the state schema, which create_swarm takes as state_schema=",
        )
    if all(edge.kind is Kind.STATIC for edge in cycle):
        return (
            "it has only static edges",
            "Replace one of them with add_conditional_edges and bounded_router(route, Budget(...))",
        )
    chooser = next(edge.source for edge in cycle if edge.kind is not Kind.STATIC)
    return (
        "no budget holds it",
        f"Wrap the router after {chooser!r} in bounded_router(route, Budget(...)), or decorate a node that returns a "
        "Command with @bounded_command",
    )
