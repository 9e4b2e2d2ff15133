"""The messages of the problems that only the check can find. The routers' own refusals word the rest."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from .._budget.routing import listed
from .cycles import EXITS, Edge, Kind

_MOST_NAMES = 8

AGENT_LOOP = (
    "This agent goes round for as long as its model asks for tools. "
    "Give create_agent middleware=[BoundedMiddleware(Budget(...))]."
)

_UNDECLARED = {
    "router": (
        "The router after {} declares no destinations",
        "Give it a Literal[...] return type, or a path_map.",
    ),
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


def _shortened(names: Sequence[str]) -> list[str]:
    shown = [repr(name) for name in names]
    return shown if len(shown) <= _MOST_NAMES else [*shown[: _MOST_NAMES - 2], "...", *shown[-2:]]


def unknown_routes(nodes: Sequence[str], what: str) -> str:
    fault, fix = _UNDECLARED[what]
    return f"{fault.format(', '.join(_shortened(nodes)))}, so cycles cannot be judged. {fix}"


def edge_from_nowhere(name: Hashable) -> str:
    return f"An edge starts at {name!r}, which names no node. Correct the name, or add the node."


def unnamed_exit(node: str, labels: Sequence[Hashable]) -> str:
    return (
        f"After {node!r}, {listed(labels)} cannot lead back, but is in neither done nor failed. It would be held "
        'to the budget, and the run would be reported as "running". Name it in done= or failed=.'
    )


def unbounded_loop(cycle: Sequence[Edge], tangled: int) -> str:
    """`cycle` is one cycle of a tangle of `tangled` nodes."""
    way = " -> ".join(_shortened([*(edge.source for edge in cycle), cycle[0].source]))
    start = f"The cycle {way} can go round for ever"
    more = f" It is one of several cycles among {tangled} nodes." if tangled > len(cycle) else ""
    if crowded := next((edge for edge in cycle if edge.kind is Kind.CROWDED), None):
        return (
            f"{start}: parallel branches reach {crowded.source!r} in different steps, and the exit of one restarts "
            "the count of attempts for the other. Join them with add_edge([a, b], ...), or add the node where they "
            f"meet with defer=True.{more}"
        )
    if handled := next((e for e in cycle if e.kind in (Kind.HANDLER, Kind.FAILURE)), None):
        return (
            f"{start}: when {handled.source!r} fails, its error handler goes to {handled.target!r} and skips its "
            "router. Send the handler out of the loop, such as to a stop_node() or END, or through a node with a "
            f"bounded_router.{more}"
        )
    if left := next((edge for edge in cycle if edge.kind in EXITS), None):
        taken = "on_exhausted" if left.kind is Kind.EXHAUSTED else "an exit"
        return (
            f"{start}: it leaves {left.source!r} by {taken}, which is never refused and restarts the count of "
            f"attempts. Lead that label out of the cycle, or put another bounded_router on the way back.{more}"
        )
    if all(edge.kind is Kind.STATIC for edge in cycle):
        return (
            f"{start}: it has only static edges. Replace one of them with add_conditional_edges and "
            f"bounded_router(route, Budget(...)).{more}"
        )
    chooser = next(edge.source for edge in cycle if edge.kind is not Kind.STATIC)
    return (
        f"{start}: no budget holds it. Wrap the router after {chooser!r} in bounded_router(route, Budget(...)), "
        f"or decorate a node that returns a Command with @bounded_command.{more}"
    )
