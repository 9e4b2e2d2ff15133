"""Small graphs without messages."""

import operator
from typing import Annotated

from langgraph.graph import END, START, StateGraph

from langgraph_bounded import BoundedState, bounded_router, metered, spend


class Trail(BoundedState):
    trail: Annotated[list[str], operator.add]


def step(name, tokens=0):
    def node(state):
        spend(tokens=tokens)
        return {"trail": [name]}

    return node


def chain(mode, *nodes, state=Trail):
    """A builder with START and the nodes in a row, each metered. A node is a name, or a name and its tokens."""
    builder, before = StateGraph(state), START
    for node in nodes:
        name, tokens = (node, 0) if isinstance(node, str) else node
        builder.add_node(name, metered(mode.node(step(name, tokens)))).add_edge(before, name)
        before = name
    return builder


def spin(mode, budget, tokens=0, route=lambda state: "work", **routing):
    """A builder with one node that goes round to itself."""
    router = bounded_router(route, budget, **({"on_exhausted": END} | routing))
    return chain(mode, ("work", tokens)).add_conditional_edges("work", router)
