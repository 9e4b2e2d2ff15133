"""Seeded random graphs, nested in nodes and functions, each stopped at a random moment."""

import random
from collections import Counter
from itertools import count

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph

from langgraph_bounded import Budget, idempotent, open_ledger, report, with_budget
from langgraph_bounded.testing import ScriptedModel

from ..any_graph.support import Log
from ..support.loops import thread


class World:
    """A random graph, and what happens in it. The clock jumps past the deadline in the `stop_at`th node to run."""

    def __init__(self, mode, seed, advance):
        self.mode, self.rng, self.advance = mode, random.Random(seed), advance
        self.model, self.ledger, self.numbers = ScriptedModel(["Hm."]), open_ledger("memory://"), count()
        self.stop_at, self.is_stopped, self.is_short = self.rng.randint(0, 9), False, False
        self.finished, self.started_late, self.written_late = [], [], []
        self.names, self.after_names = [], set()
        self.graph = self.random_graph("n", depth=0).compile(InMemorySaver())

    def leaf(self, name):
        @idempotent("write", ledger=self.ledger, key="number", scope="global")
        def write(number):
            self.written_late += [name] * self.is_stopped

        def work(state):
            self.started_late += [name] * self.is_stopped
            if (number := next(self.numbers)) == self.stop_at:
                self.advance(1000)
                self.is_stopped = True
            self.model.invoke("?")
            write(number)
            self.finished.append(number)
            return {"log": [number]}

        return self.mode.node(work)

    def nested(self, name, depth):
        inner = self.random_graph(name, depth + 1).compile()

        async def acall(state):
            return await inner.ainvoke({"log": []})

        return self.rng.choice([inner, acall if self.mode.is_async else lambda state: inner.invoke({"log": []})])

    def random_graph(self, prefix, depth):
        """A row of nodes, some of which may lead back."""
        rng, builder = self.rng, StateGraph(Log)
        names = [f"{prefix}{number}" for number in range(rng.randint(1, 3))]
        builder.add_edge(START, names[0])
        for position, (name, after) in enumerate(zip(names, [*names[1:], END], strict=True)):
            builder.add_node(name, self.nested(name, depth) if depth < 2 and rng.random() < 0.4 else self.leaf(name))
            if rng.random() < 0.5:
                back = rng.choice(names[: position + 1])
                builder.add_conditional_edges(name, lambda s, a=after, b=back: a if self.is_short else b, [after, back])
            else:
                builder.add_edge(name, after)
        if rng.random() < 0.7:
            closing, last = f"{prefix}_closing", f"{prefix}_last"
            builder.add_node(closing, self.leaf(closing)).add_node(last, self.leaf(last)).add_edge(closing, last)
            self.names.append(closing)
            self.after_names |= {closing, last}
        return builder


@pytest.mark.parametrize("seed", range(60))
def test_a_landing_keeps_its_promises(mode, seed, advance):
    world, config = World(mode, seed, advance), thread()
    graph = with_budget(world.graph, Budget(deadline=500), on_exhausted=world.names or None)
    result = mode.invoke(graph, {"log": []}, config)
    if world.is_stopped:
        assert (report(result).outcome, report(result).reason) == ("limit_reached", "deadline")
        assert ("n_last" in world.started_late) == ("n_closing" in world.names)
    assert set(world.started_late + world.written_late) <= world.after_names
    assert max(Counter(world.started_late).values(), default=1) == 1
    assert set(result["log"]) == set(world.finished)
    assert (graph.get_state(config).next, world.ledger.unknown()) == ((), [])

    world.is_short, world.stop_at = True, None
    assert report(mode.invoke(graph, {"log": []}, config)).outcome == "completed"
