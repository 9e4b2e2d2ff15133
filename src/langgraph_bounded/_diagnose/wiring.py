"""One graph's nodes and edges, with what each edge is held to."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from langgraph.constants import END, START
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from .._any_graph.api import GatedTally
from .._budget.budget import Budget
from .._budget.labels import Routing, unknown_label
from .._budget.tally import KEY
from .._engine.roles import AGENT_KEY, roles_of
from .._langgraph.nodes import is_prebuilt_agent, node_defaults, nodes_of
from .code import Callees, Code
from .cycles import Edge, Kind
from .problem import Problem, shortened

Builder = StateGraph[Any, Any, Any, Any]
Ends = Mapping[Hashable, str]
Key = tuple[Any, bool]
"""What tells graphs apart: the builder, and whether `with_budget` holds the graph."""

# What may fail to declare its routes, and the fix.
_UNDECLARED = {
    "router": ("The router after {} declares no destinations", "Give it a Literal[...] return type, or a path_map."),
    "command": (
        "The node {} returns a Command, itself or from a helper or a tool, but declares no destinations",
        "Give it a Command[Literal[...]] return type, or pass destinations= to add_node.",
    ),
    "subgraph": (
        "The subgraph at {} sends a Command to this graph, but its node declares no destinations",
        "Pass destinations= to add_node.",
    ),
    "handler": (
        "The error handler of {} returns a Command, but declares no destinations",
        "Give it a Command[Literal[...]] return type.",
    ),
}


def _round_kind(routing: Routing) -> Kind:
    """A budget function cannot be judged, and counts as limiting only attempts."""
    budget = routing.budget
    has_total = isinstance(budget, Budget) and (budget.deadline, budget.tokens, budget.cost) != (None, None, None)
    return Kind.HELD if has_total else Kind.ROUND


def _exits(routing: Routing) -> tuple[Hashable, ...]:
    return (*routing.done, *routing.failed, *routing.on_exhausted.values())


def _handler_destinations(handler: object) -> tuple[str, ...]:
    return roles_of(handler).destinations or Code(handler).command_hint() or ()


class Wiring:
    """Reads a graph and its subgraphs, and changes nothing in them.

    Args:
        read: The graphs read so far. A subgraph may be used twice, and a node may name its own graph.
    """

    def __init__(self, graph: Builder | Pregel[Any, Any, Any, Any], read: dict[Key, Wiring]) -> None:
        builder, has_budget = key = _key_of(graph)
        read[key] = self
        self._read = read
        self.has_budget = has_budget
        """Whether `with_budget` holds the graph, and all that runs in it."""
        self.channels: Mapping[str, object] = builder.channels
        self.is_agent = is_prebuilt_agent(builder)
        self.order: dict[str, int] = {START: 0}
        self.edges: list[Edge] = []
        # The node of each bounded router or command, and where each of its labels that goes round leads.
        self.loops: list[tuple[str, dict[Hashable, str]]] = []
        # The labels that name no node, and the routes that are not declared.
        self.problems: list[Problem] = []
        self.subgraphs: defaultdict[str, list[Wiring]] = defaultdict(list)
        self.cached: set[str] = set()
        self.tools: set[str] = set()
        # The budgets of `with_budget`, the middleware, routers and nodes.
        self.budgets: list[object] = [terms.budget for terms in getattr(graph.channels.get(KEY), "terms", ())]
        self.budgets.append(getattr(builder.channels.get(AGENT_KEY), "budget", None))
        # The nodes that need the tally in the state.
        self.need_tally: set[str] = set()
        # Those that are `@metered` or the like, which need it only if no such node runs this graph.
        self.metered: set[str] = set()
        # For each node that sends a command to the parent graph, its `bounded_command` settings or `None`.
        self.handoffs: list[Routing | None] = []
        if isinstance(builder, StateGraph):
            self._read_builder(builder, caches=isinstance(graph, StateGraph) or graph.cache is not None)
        else:
            for name, node in builder.nodes.items():
                self.order[name] = len(self.order)
                self._read_code(name, Code(node.bound))

    def _read_builder(self, builder: Builder, *, caches: bool) -> None:
        default_handler, default_policy = node_defaults(builder)
        nodes = nodes_of(builder)
        self.order.update((name, position) for position, name in enumerate(nodes, 1))
        static = [Edge(source, target, Kind.STATIC) for source, target in sorted(builder.edges)]
        for sources, target in sorted(builder.waiting_edges):
            joins = frozenset(sources)
            static += [Edge(source, target, Kind.STATIC, joins) for source in sources]
        with_edges = {edge.source for edge in static} | {name for name, b in builder.branches.items() if b}
        for source in sorted(with_edges - self.order.keys()):
            message = f"An edge starts at {source!r}, which names no node. Correct the name, or add the node."
            self.problems.append(Problem("unknown-label", (source,), message))
        self._add(edge for edge in static if edge.source in self.order)

        handled: dict[int, tuple[object, dict[str, Sequence[str]]]] = {}
        for name, (spec, own_handler) in nodes.items():
            if caches and (spec.cache_policy or default_policy):
                self.cached.add(name)
            # A stop node does not fail, so a default handler that leads to it makes no cycle.
            handler = None if roles_of(spec.runnable).ready_node == "stop_node" else own_handler or default_handler
            given = tuple(spec.ends or ())
            if handler:
                handled.setdefault(id(handler), (handler, {}))[1][name] = given
            self._read_node(name, spec.runnable, given, handler, has_edges=name in with_edges)
        for handler, given_by_node in handled.values():
            self._read_handler(handler, given_by_node)
        for source, branches in builder.branches.items():
            for branch in branches.values() if source in self.order else ():
                self._read_router(source, branch.path, branch.ends)

    def _add(self, edges: Iterable[Edge]) -> None:
        for edge in edges:
            if edge.target in self.order and edge.target != START:
                self.edges.append(edge)
            elif edge.target != END:
                self._unknown_label((edge.source,), edge.target)

    def _read_code(self, name: str, code: Code) -> tuple[Routing | None, Callees]:
        """Note what the code of a node or a router needs and runs."""
        runnable, routing, callees = code.target, code.routing(), Callees(code)
        if routing or roles_of(runnable).destinations or roles_of(runnable).ready_node == "stop_node":
            self.need_tally.add(name)
        if roles_of(runnable).needs_tally:
            self.metered.add(name)
        self.tools |= callees.tools
        self.budgets += [routing and routing.budget, *roles_of(runnable).budgets]
        wirings = [self._read.get(_key_of(graph)) or Wiring(graph, self._read) for graph in callees.graphs]
        self.subgraphs[name] += [wiring for wiring in wirings if wiring is not self]
        return routing, callees

    def _read_node(self, name: str, node: object, given: Sequence[str], handler: object, *, has_edges: bool) -> None:
        """Add the edges by which a node routes itself. `given` is the destinations that `add_node` knows of."""
        code = Code(node)
        routing, callees = self._read_code(name, code)
        if self.is_agent:
            if callees.goes_to_parent:
                self.handoffs.append(None)
            return
        hint = code.command_hint()
        own = roles_of(node).destinations or hint or ()
        # Users list a handler's destinations on its node so that they are drawn. They are not the node's own.
        drawn = _handler_destinations(handler) if handler else ()
        declared = list(dict.fromkeys((*own, *(end for end in given if end not in drawn))))
        if callees.goes_to_parent:
            self.handoffs.append(routing)
            declared = [end for end in declared if end in self.order or end == END]
            if not declared:
                return
        subgraphs = self.subgraphs[name]
        handoffs = [handoff for inner in subgraphs for handoff in inner.handoffs]
        # The node is held by its own `bounded_command`, or by those in its subgraphs if every handoff has one.
        holders = [routing] if routing else list(dict.fromkeys(filter(None, handoffs))) if all(handoffs) else []
        for holder in holders:
            self.need_tally.add(name)
            others = {label for other in holders if other is not holder for label in _exits(other)}
            self._read_loop(name, holder, [end for end in declared if end not in others], None)
        if not holders:
            kind = Kind.HELD if roles_of(node).ready_node == "continue_node" else Kind.CHOSEN
            routes_itself = callees.goes_to or hint is not None or code.makes_command
            if not routes_itself and subgraphs and all(AGENT_KEY in graph.channels for graph in subgraphs):
                kind = Kind.HANDOFF
            self._add(Edge(name, end, kind) for end in declared)
        only_updates = code.only_updates or (code.makes_command and has_edges)
        if not (declared or given):
            if handoffs:
                self._undeclared("subgraph", name)
            elif routing or callees.goes_to or (hint is not None and not only_updates):
                self._undeclared("command", name)

    def _read_handler(self, handler: object, given_by_node: Mapping[str, Sequence[str]]) -> None:
        names, destinations, code = tuple(given_by_node), _handler_destinations(handler), Code(handler)
        if roles_of(handler).needs_tally:
            self.need_tally.update(names)
        callees = Callees(code)
        if callees.goes_to_parent:
            self.handoffs.append(None)
            return
        kind = Kind.FAILURE if roles_of(handler).ready_node == "failure_handler" else Kind.HANDLER
        for end in destinations:
            if end in self.order:
                self._add(Edge(name, end, kind) for name in names)
            elif end != END:
                self._unknown_label(names, end)
        if not destinations and (callees.goes_to or (code.command_hint() is not None and not code.makes_command)):
            self._add(Edge(name, end, kind) for name in names for end in given_by_node[name])
            if silent := tuple(name for name in names if not given_by_node[name]):
                self._undeclared("handler", *silent)

    def _read_router(self, name: str, router: object, outer: Ends | None) -> None:
        """Add a router's edges. `outer` is the `path_map` that LangGraph applies to what the router returns."""
        code = Code(router)
        routing, _ = self._read_code(name, code)
        labels = (routing and routing.labels) or code.labels()
        # Nothing leads back to START, so its router is in no cycle.
        if not (labels or outer) and name != START:
            self._undeclared("router", name)
        if routing:
            self._read_loop(name, routing, labels or list(outer or ()), outer)
            return
        for label in dict.fromkeys((*labels, *(outer or ()))):
            if (target := self._destination(name, label, outer)) is not None:
                self._add([Edge(name, target, Kind.CHOSEN)])

    def _read_loop(self, name: str, routing: Routing, labels: Sequence[Hashable], outer: Ends | None) -> None:
        rounds: dict[Hashable, str] = {}
        self.loops.append((name, rounds))
        own, exhausted = routing.path_map, routing.on_exhausted.values()
        # END is an exit unless said otherwise, and a Send is known by its node: neither need be in the map.
        unmapped = (END, *(outer or {}).values())
        exits = [label for label in (*routing.done, *routing.failed) if label not in unmapped]
        for label in dict.fromkeys((*labels, *exits, *exhausted)):
            returned = label
            if own and label in own and not (outer and outer.get(label) == own[label]):
                returned = own[label]
            if (target := self._destination(name, returned, outer)) is None:
                continue
            kind = Kind.EXHAUSTED if label in exhausted else Kind.EXIT
            if label not in exhausted and not routing.is_exit(label):
                kind, rounds[label] = _round_kind(routing), target
            self._add([Edge(name, target, kind)])

    def _destination(self, name: str, label: Any, ends: Ends | None) -> str | None:
        target: str | None = ends.get(label) if ends else label
        if target == END or target in self.order:
            return target
        self._unknown_label((name,), label, ends or None)
        return None

    def _unknown_label(self, nodes: tuple[str, ...], label: Hashable, ends: Ends | None = None) -> None:
        self.problems.append(Problem("unknown-label", nodes, unknown_label(nodes[0], label, ends)))

    def _undeclared(self, what: str, *nodes: str) -> None:
        fault, fix = _UNDECLARED[what]
        message = f"{fault.format(shortened(nodes))}, so cycles cannot be judged. {fix}"
        self.problems.append(Problem("unknown-routes", nodes, message))


def _key_of(graph: Builder | Pregel[Any, Any, Any, Any]) -> Key:
    # A graph of the functional API has no builder, and stands for itself.
    return getattr(graph, "builder", graph), isinstance(graph.channels.get(KEY), GatedTally)
