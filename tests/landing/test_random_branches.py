"""Seeded random graphs with parallel branches, joins, `Send` and pauses, each stopped by a random limit."""

import random
from collections import Counter
from itertools import count

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

from langgraph_bounded import Budget, report, with_budget
from langgraph_bounded.testing import ScriptedModel

from ..any_graph.support import Log
from ..support.loops import thread
from ..support.modes import Mode


class World:
    """A random graph, and the nodes that have finished in it."""

    def __init__(self, mode, rng):
        self.mode, self.rng, self.model = mode, rng, ScriptedModel(["Hm."])
        self.numbers, self.finished, self.names, self.is_short = count(), [], [], False
        self.graph = self.random_graph("n", depth=0).compile(InMemorySaver())

    def leaf(self, name, asks=False):
        def work(state):
            if asks and not self.is_short:
                interrupt(name)
            self.model.invoke("?")
            self.finished.append(entry := f"{name}#{next(self.numbers)}")
            return {"log": [entry]}

        return self.mode.node(work)

    def random_node(self, name, depth):
        if depth == 2 or self.rng.random() > 0.3:
            return self.leaf(name)
        inner = self.random_graph(name, depth + 1).compile()

        async def acall(state):
            return await inner.ainvoke({"log": []})

        return self.rng.choice([inner, acall if self.mode.is_async else lambda state: inner.invoke({"log": []})])

    def random_graph(self, prefix, depth):
        rng, builder, joins = self.rng, StateGraph(Log), []
        names = [f"{prefix}{number}" for number in range(rng.randint(1, 3))]
        has_closing = rng.random() < 0.75
        end = f"{prefix}_closing" if has_closing and rng.random() < 0.6 else END
        builder.add_edge(START, names[0])
        for position, (name, after) in enumerate(zip(names, [*names[1:], end], strict=True)):
            way = rng.choice(["edge", "back", "back", "join", "send", "side"])
            branches = [name + letter for letter in {"join": "xy", "send": "x", "side": "x"}.get(way, "")]
            for each in (name, *branches):
                builder.add_node(each, self.random_node(each, depth))
            if way == "back":
                back = rng.choice(names[: position + 1])
                builder.add_conditional_edges(name, lambda s, a=after, b=back: a if self.is_short else b, [after, back])
            elif way == "send":
                builder.add_conditional_edges(name, lambda s, to=branches[0]: [Send(to, {"log": []})] * 2, branches)
                builder.add_edge(branches[0], after)
            else:
                for each in branches if way == "join" else (*branches, after):
                    builder.add_edge(name, each)
                joins += [(branches, after)] * (way == "join")
        if has_closing:
            closing, last = f"{prefix}_closing", f"{prefix}_last"
            builder.add_node(closing, self.leaf(closing)).add_node(last, self.leaf(last, asks=rng.random() < 0.25))
            builder.add_edge(closing, last)
            self.names.append(closing)
        for branches, after in joins:
            builder.add_edge(branches, after)
        return builder


@pytest.mark.parametrize("seed", range(60))
def test_a_landing_keeps_all_finished_work_and_counts_it(seed):
    mode, rng, config = Mode(is_async=seed % 2 == 1), random.Random(seed), thread()
    world, tokens = World(mode, rng), rng.randrange(200, 2500, 100)
    budget = rng.choice([Budget(attempts=rng.randint(1, 2)), Budget(tokens=tokens), Budget(tokens=tokens, reserve=0.5)])
    names = [name if name == "n_closing" else f"*/{name}" for name in world.names]
    graph = with_budget(world.graph, lambda state: Budget() if world.is_short else budget, on_exhausted=names or None)

    result = mode.invoke(graph, {"log": []}, config)
    while questions := graph.get_state(config).interrupts:
        result = mode.invoke(graph, Command(resume={each.id: True for each in questions}), config)
    ran = Counter(entry.partition("#")[0] for entry in world.finished)
    assert set(result["log"]) == set(world.finished)
    assert max(ran["n_closing"], ran["n_last"]) <= 1
    assert (report(result).tokens, graph.get_state(config).next) == (world.model.tokens_served, ())
    assert not budget.reserve or world.model.tokens_served <= tokens

    world.is_short = True
    assert report(mode.invoke(graph, {"log": []}, config)).outcome == "completed"
