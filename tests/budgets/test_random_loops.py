"""The promises, over random shapes, budgets and recursion limits."""

import random

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

from langgraph_bounded import BoundedState, Budget, bounded_command, bounded_router, metered, report
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, as_agent, as_enforced, as_wrapped, is_valid, thread, tool_that_runs
from ..support.pairs import in_pairs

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


@in_pairs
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


def ended_by(reason, reply):
    return reply.model_copy(update={"response_metadata": {"finish_reason": reason}})


REPLIES = {
    "call": tool_call("fetch", size=10),
    "pair": AIMessage("", tool_calls=tool_call("fetch", size=10).tool_calls + tool_call("fetch", size=20).tool_calls),
    "page": tool_call("fetch", size=8_000),
    "book": tool_call("fetch", size=200_000),
    "approval": tool_call("approve"),
    "delegation": tool_call("research"),
    "cut off": ended_by("length", tool_call("fetch", size=-1)),
    "unparsed": AIMessage("", invalid_tool_calls=[{"name": "fetch", "args": "{", "id": "bad", "error": None}]),
    "malformed": ended_by("MALFORMED_FUNCTION_CALL", AIMessage("")),
    "filtered": ended_by("content_filter", AIMessage("")),
    "answer": AIMessage("Done."),
}
WEIGHTS = [5, 2, 3, 0.5, 1, 3, 1.5, 0.7, 0.7, 0.3, 1.5]


class Team:
    """Agents up to three deep, whose replies are drawn at random, and charged by the length of their prompts."""

    def __init__(self, mode, rng, budget, holds_sub_agents):
        self.mode, self.rng, self.budget, self.holds_sub_agents = mode, rng, budget, holds_sub_agents
        self.spent, self.sizes, self.last_replies = 0, [], {}

    def model(self, depth):
        last = [0, 0]

        def reply(messages):
            assert is_valid(messages)
            prompt = sum(len(message.text) for message in messages) // 4
            growth, limit = prompt - last[0], ((self.holds_sub_agents or not depth) and self.budget.tokens) or 10**9
            assert self.spent < limit
            assert growth < 1_100 or self.spent + last[1] + growth <= limit + 100
            last[:] = prompt, prompt + 20
            self.spent += prompt + 20
            [kind] = self.rng.choices(list(REPLIES), WEIGHTS)
            self.last_replies[depth] = kind
            message = REPLIES[kind].model_copy(deep=True)
            for call in message.invalid_tool_calls:
                call["id"] += str(self.spent)
            message.usage_metadata = {"input_tokens": prompt, "output_tokens": 20, "total_tokens": prompt + 20}
            return message

        return ScriptedModel(reply)

    def tools(self, depth):
        fetch = tool("fetch", description="Fetch.")(lambda size: self.sizes.append(size) or "x" * size)
        approve = tool("approve", description="Ask.")(lambda: interrupt("May I?"))
        if depth == 2:
            return [fetch, approve, tool("research", description="Delegate.")(lambda: "Nothing.")]
        form, own = self.rng.choice([as_agent, as_wrapped]), Budget(attempts=self.rng.randint(1, 4))
        return [fetch, approve, tool_that_runs(form(self.mode, self.model(depth + 1), own, self.tools(depth + 1)))]


@in_pairs
@pytest.mark.parametrize("seed", range(60))
def test_agents_that_misbehave_and_delegate_end_honestly(mode, seed):
    rng = random.Random(seed)
    form = rng.choice([as_enforced, as_agent, as_wrapped])
    budget = Budget(
        attempts=rng.randint(1, 8),
        tokens=rng.choice([None, rng.randint(100, 20_000)]),
        tool_calls=rng.choice([None, rng.randint(0, 12)]),
        repeats=rng.choice([None, 2, 3]),
    )
    team, config = Team(mode, rng, budget, holds_sub_agents=form is not as_enforced), thread()
    options = {"warn_at": rng.choice([None, 0.5])} if form is as_agent else {}
    graph = form(mode, team.model(0), budget, team.tools(0), checkpointer=InMemorySaver(), **options)

    result = mode.invoke(graph, QUESTION, config)
    while "__interrupt__" in result:
        assert report(graph.get_state(config)).tokens == team.spent
        result = mode.invoke(graph, Command(resume="yes"), config)

    found, last = report(result), result["messages"][-1]
    assert (found.tokens, found.outcome != "running", is_valid(result["messages"])) == (team.spent, True, True)
    assert (found.outcome == "completed") == (last.text == "Done.") == (team.last_replies[0] == "answer")
    assert -1 not in team.sizes
    if budget.tool_calls is not None and team.holds_sub_agents:
        assert len(team.sizes) <= found.tool_calls <= budget.tool_calls
