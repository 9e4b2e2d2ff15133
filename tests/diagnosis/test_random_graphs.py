"""The check against real runs of small random graphs, with routers that try to go on for ever."""

import random
from typing import Literal

from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from langgraph_bounded import (
    BoundedState,
    Budget,
    UsageError,
    bounded_command,
    bounded_router,
    check_graph,
    failure_handler,
    report,
)

GRAPHS, RUNS = 900, 2
# Four nested loops of two attempts take far fewer steps.
LIMIT = {"recursion_limit": 150}
KINDS = ("last", "static", "fork", "router", "command", *["bounded router"] * 3, *["bounded command"] * 2)


class Chooser:
    """Never picks END while there is another label, and fails half of the nodes that have a handler."""

    def __init__(self):
        self.random = random.Random()
        self.visits = []

    def pick(self, labels):
        return self.random.choice([label for label in labels if label != END] or labels)


def add_node(builder, name, names, wiring, chooser):
    kind = wiring.choice(KINDS)
    labels = tuple(wiring.sample([*names, END], wiring.randint(1, 3)))
    has_handler = wiring.random() < 0.2

    def node(state):
        chooser.visits.append(name)
        if has_handler and chooser.random.random() < 0.5:
            raise KeyError
        return Command(goto=chooser.pick(labels)) if "command" in kind else {}

    def router(state):
        return chooser.pick(labels)

    def handler(state):
        return Command(update={}, goto=after_error)

    after_error = wiring.choice([*names, END])
    handler.__annotations__["return"] = Command[Literal[after_error]]
    router.__annotations__["return"] = Literal[labels]
    node.__annotations__["return"] = Command[Literal[labels if "command" in kind else END]]
    exits = {
        "done": [label for label in labels if label == END or wiring.random() < 0.4],
        "on_exhausted": wiring.choice([*names, END, END]),
    }
    if kind == "bounded command":
        node = bounded_command(Budget(attempts=2), **exits)(node)
    handlers = [handler, failure_handler(goto=after_error)] if has_handler else [None]
    builder.add_node(name, node, error_handler=wiring.choice(handlers), defer=wiring.random() < 0.15)
    if kind == "static":
        builder.add_edge(name, labels[0])
    elif kind == "fork":
        for label in labels:
            builder.add_edge(name, label)
    elif kind == "router":
        builder.add_conditional_edges(name, router)
    elif kind == "bounded router":
        builder.add_conditional_edges(name, bounded_router(router, Budget(attempts=2), **exits))


def random_graph(seed, chooser):
    wiring = random.Random(seed)
    names = list("abcd"[: wiring.randint(2, 4)])
    builder = StateGraph(BoundedState).add_edge(START, "a")
    for name in names:
        add_node(builder, name, names, wiring, chooser)
    return builder


def ends(mode, graph, chooser, seed):
    """By itself or on its attempts. A loop that only the step limit stops has not ended."""
    chooser.random.seed(seed)
    chooser.visits.clear()
    try:
        return report(mode.invoke(graph, {}, LIMIT)).reason != "steps" and len(chooser.visits) < 100
    except (GraphRecursionError, UsageError):
        return False


def seeds(mode, count):
    """Sync and async runs take half of the graphs each."""
    return range(mode.is_async, count, 2)


def test_a_graph_without_an_unbounded_loop_ends_whatever_its_routers_choose(mode):
    chooser, clean, looped = Chooser(), 0, 0
    for seed in seeds(mode, GRAPHS):
        builder = random_graph(seed, chooser)
        if check_graph(builder, ignore="unnamed-exit"):
            continue
        graph = builder.compile()
        clean += 1
        for run in range(RUNS):
            assert ends(mode, graph, chooser, run), f"graph {seed}, run {run}: {chooser.visits[:30]}"
            looped += len(chooser.visits) > len(set(chooser.visits))
    assert clean > 50
    assert looped > 15


def test_a_run_that_does_not_end_goes_through_the_reported_nodes(mode):
    chooser, endless = Chooser(), 0
    for seed in seeds(mode, 40):
        builder = random_graph(seed, chooser)
        if not ends(mode, builder.compile(), chooser, 0):
            endless += 1
            reported = {node for p in check_graph(builder) if p.code == "unbounded-loop" for node in p.nodes}
            assert set(chooser.visits[-20:-5] if len(chooser.visits) > 20 else chooser.visits) & reported, (
                f"graph {seed}"
            )
    assert endless > 2
