"""Small graphs, written in a line."""

from typing import Literal

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from langgraph_bounded import BoundedState, Budget, bounded_router, check_graph

BUDGET = Budget(attempts=3)


class State(MessagesState, BoundedState):
    pass


def idle(state):
    return {}


def go_to(node):
    return Command(goto=node)


def route(*labels):
    """A router that declares these labels, and takes the first."""

    def choose(state):
        return labels[0]

    choose.__annotations__["return"] = Literal[labels]
    return choose


def bounded(*labels, budget=BUDGET, **options):
    return bounded_router(route(*labels), budget, **options)


def build(edges, state=State, nodes=(), **routers):
    """`edges` is like "a>b b>c d". The first name is the entry. `nodes` maps a name to its node or options."""
    builder, nodes = StateGraph(state), dict(nodes)
    chains = [chain.split(">") for chain in edges.split()]
    for name in dict.fromkeys(name for chain in chains for name in chain):
        given = nodes.get(name, idle)
        options = {"action": idle} | given if isinstance(given, dict) else {"action": given}
        builder.add_node(name, **options)
    builder.add_edge(START, chains[0][0])
    for chain in chains:
        for at in range(len(chain) - 1):
            builder.add_edge(chain[at], chain[at + 1])
    for name, router in routers.items():
        builder.add_conditional_edges(name, *(router if isinstance(router, tuple) else [router]))
    return builder


def found(graph, **options):
    return [(problem.code, *problem.nodes) for problem in check_graph(graph, **options)]


def both(builder, **options):
    """What the builder gives, which its compiled graph must give too."""
    before = found(builder)
    assert found(builder.compile(**options)) == before == found(builder)
    return before
