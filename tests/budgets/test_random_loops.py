"""The promises, over random shapes, budgets and recursion limits."""

import random

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, RetryPolicy, Send

from langgraph_bounded import BoundedState, Budget, bounded_command, bounded_router, metered, report
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import thread

AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


class Shape:
    """Some nodes before a loop, a body of one-step stages of every kind, and some nodes after a stop."""

    def __init__(self, mode, rng):
        self.mode, self.model = mode, ScriptedModel(["Fine."])
        self.before = [rng.randint(0, 3) for _ in range(rng.randint(0, 2))]
        self.body = [
            (rng.choice(["plain", "retried", "subgraph", "fan"]), rng.randint(0, 2)) for _ in range(rng.randint(0, 3))
        ]
        self.last_calls, self.exits = rng.randint(1, 2), rng.randint(1, 3)
        self.is_command, self.succeeds_at = rng.random() < 0.3, rng.choice([None, None, rng.randint(1, 6)])
        self.rounds = 0
        times = {"plain": 1, "retried": 2, "subgraph": 1, "fan": 3}
        self.round_tokens = 100 * (self.last_calls + sum(times[kind] * calls for kind, calls in self.body))
        self.round_steps = len(self.body) + 1

    def tokens_for(self, rounds):
        return 100 * sum(self.before) + rounds * self.round_tokens

    def limit_for(self, rounds):
        return len(self.before) + rounds * self.round_steps + self.exits + 1

    def work(self, calls, fails=False):
        def node(state, runtime):
            for _ in range(calls):
                self.model.invoke("x")
            if fails and runtime.execution_info.node_attempt == 1:
                raise ConnectionError

        return metered(self.mode.node(node))

    def label(self, state):
        self.rounds += 1
        return END if self.rounds == self.succeeds_at else self.entry

    def build(self, budget):
        builder = StateGraph(BoundedState)
        stages = [("plain", calls) for calls in self.before] + self.body
        names = [f"n{index}" for index in range(len(stages))] + ["last"]
        ways_in = [
            [Send(name, {})] * 3 if kind == "fan" else name for name, (kind, _) in zip(names, stages, strict=False)
        ]
        self.entry, entry_name = [*ways_in, "last"][len(self.before)], names[len(self.before)]
        for source, name, way in zip([START, *names], names, [*ways_in, "last"], strict=False):
            builder.add_conditional_edges(source, lambda state, way=way: way, [name])
        for name, (kind, calls) in zip(names, stages, strict=False):
            node = self.work(calls, fails=kind == "retried")
            if kind == "subgraph":
                node = StateGraph(BoundedState).add_node("inner", node).add_edge(START, "inner").compile()
            builder.add_node(name, node, retry_policy=AT_ONCE)
        builder.add_sequence([(f"exit{index}", lambda state: None) for index in range(self.exits)])
        last = self.work(self.last_calls)
        if self.is_command:

            def command(state):
                self.model.batch(["x"] * self.last_calls)
                return Command(goto=self.label(state))

            node = bounded_command(budget, on_exhausted="exit0")(self.mode.node(command))
            return builder.add_node("last", node, destinations=(entry_name, "exit0", END))
        router = bounded_router(self.label, budget, on_exhausted="exit0", path_map=[entry_name, "exit0", END])
        return builder.add_node("last", last).add_conditional_edges("last", router)


def random_shape(mode, rng):
    """Each task of a fan would send a fan after it again, so two in a row are not the shape they look."""
    while True:
        shape = Shape(mode, rng)
        kinds = [kind for kind, _ in shape.body]
        if ("fan", "fan") not in zip(kinds, kinds[1:], strict=False):  # noqa: RUF007
            return shape


@pytest.mark.parametrize("seed", range(120))
def test_a_loop_ends_on_its_budget(mode, seed):
    rng = random.Random(seed)
    shape = random_shape(mode, rng)
    # The first round has to fit: nothing is known about it before it has run.
    limit = shape.limit_for(1) + rng.randint(0, 30)
    tokens = rng.choice([None, shape.tokens_for(1) + rng.randint(0, 3000)])
    budget = Budget(attempts=rng.choice([None, rng.randint(1, 9)]), tokens=tokens, reserve_steps=shape.exits)
    graph = shape.build(budget).compile(rng.choice([None, InMemorySaver()]))

    found = report(mode.invoke(graph, {}, thread(recursion_limit=limit)))

    fitting = max(
        rounds
        for rounds in range(1, 40)
        if rounds <= (budget.attempts or 99) and shape.limit_for(rounds) <= limit
        if tokens is None or shape.tokens_for(rounds) <= tokens
    )
    assert found.tokens == shape.model.tokens_served == shape.tokens_for(shape.rounds)
    assert found.attempts == shape.rounds <= fitting
    assert (found.outcome == "completed") == (shape.rounds == shape.succeeds_at)
    if found.outcome != "completed":
        # Only an unmeasured first round is guessed at, as the steps so far.
        guess = max(2, len(shape.before) + shape.round_steps)
        guessed = shape.rounds == 1 and shape.limit_for(1) + guess > limit
        assert shape.rounds == fitting or (guessed and found.reason == "steps")
