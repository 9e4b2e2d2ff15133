"""Seeded random agents and graphs without parallel tasks, run bare, under a tried budget and under an enforced one."""

import random
from dataclasses import replace
from functools import partial

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import StructuredTool
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph

from langgraph_bounded import Budget, BudgetExceeded, Quota, ToolLimit, open_ledger, report, set_price, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..any_graph.support import Log
from ..scenarios.table import FRONT_ENDS
from ..support.loops import QUESTION, thread

set_price("tried", input=1000, output=1000)


def sized(reply, tokens):
    usage = {"input_tokens": tokens - 20, "output_tokens": 20, "total_tokens": tokens}
    return reply.model_copy(update={"usage_metadata": usage})


class World:
    """One run of what the seed stands for. `effects` has each model call and each tool that really ran."""

    def __init__(self, form, mode, seed, advance):
        self.form, self.mode, self.advance, self.effects = form, mode, advance, []
        self.rng = random.Random(f"{form} {seed}")

    def model(self, replies):
        replies = [sized(reply, self.rng.choice([100, 100, 300])) for reply in replies]

        def reply(messages):
            self.effects.append(("model", len(messages)))
            return replies[min(sum(message.type == "ai" for message in messages), len(replies) - 1)]

        return ScriptedModel(reply, model_name="tried")

    def script(self, tools, most):
        rng = self.rng
        cities = rng.choice([["Oslo"], ["Oslo", "Rome", "Lima", "Pune"]])
        calls = [tool_call(rng.choice(tools), city=rng.choice(cities)) for _ in range(rng.randint(0, most))]
        return [*calls, AIMessage("Rain.")]

    def agent_parts(self):
        def weather(city: str):
            self.effects.append(("weather", city))
            self.advance(100)
            return "wet"

        tool = partial(StructuredTool.from_function, description="Look it up.")
        helper = create_agent(self.model(self.script(["weather"], 6)), [tool(weather)])

        def delegate(city: str):
            return helper.invoke(QUESTION)["messages"][-1].text

        return self.model(self.script(["weather", "weather", "delegate"], 6)), [tool(weather), tool(delegate)]

    def graph(self, depth=0):
        """A row of nodes and subgraphs. Each may lead back some number of times."""
        rng, builder, model = self.rng, StateGraph(Log), self.model([AIMessage("Hm.")])

        def work(name, state):
            model.invoke("?")
            self.advance(100)
            return {"log": [name]}

        names = [f"n{depth}{number}" for number in range(rng.randint(1, 3))]
        builder.add_edge(START, names[0])
        for position, (name, after) in enumerate(zip(names, [*names[1:], END], strict=True)):
            if depth == 0 and rng.random() < 0.3:
                builder.add_node(name, RunnableLambda(lambda state: {"log": []}) | self.graph(1))
            else:
                builder.add_node(name, self.mode.node(partial(work, name)))
            ways = iter([rng.choice(names[: position + 1]) for _ in range(rng.choice([0, 1, 4]))])
            builder.add_conditional_edges(name, lambda state, ways=ways, after=after: next(ways, after))
        return builder.compile()

    def run(self, budget):
        """The result without its tally, and the report."""
        if self.form == "graph":
            graph = self.graph()
            result = self.mode.invoke(with_budget(graph, budget) if budget else graph, {"log": []})
            return result["log"], budget and report(result)
        model, tools = self.agent_parts()
        agent = FRONT_ENDS[self.form](self.mode, model, tools, budget) if budget else create_agent(model, tools)
        result = self.mode.invoke(agent, QUESTION, thread())
        return [(message.type, message.text) for message in result["messages"]], budget and report(result)


def random_budget(seed, form, **fields):
    rng = random.Random(seed)
    limits = {
        "attempts": rng.randint(1, 6),
        "tokens": rng.randrange(0, 2500, 50),
        "cost": rng.randrange(5, 250, 10) / 100,
        "deadline": rng.randrange(50, 1000, 100),
        "tool_calls": rng.randint(0, 8),
        "repeats": rng.randint(1, 4),
    }
    if form != "router":
        limit = rng.choice([{"tokens": rng.randrange(0, 2500, 50)}, {"calls": rng.randint(0, 9)}])
        limits["quotas"] = [Quota("daily", ledger=open_ledger("memory://"), scope="global", per="day", **limit)]
    chosen = dict(rng.sample(sorted(limits.items()), rng.randint(1, 3)))
    return Budget(**chosen, reserve=rng.choice([0, 0.2]) if "tokens" in chosen else 0, **fields)


def cases(count):
    rows = [
        (form, seed, ["sync", "async"][seed % 2])
        for form in ("wrapped", "middleware", "router", "graph")
        for seed in range(count)
    ]
    return pytest.mark.parametrize(("form", "seed", "mode"), rows, indirect=["mode"])


@cases(20)
def test_a_tried_budget_changes_nothing_and_says_what_it_would_have_done(form, seed, mode, advance):
    bare, tried, enforced = (World(form, mode, seed, advance) for _ in range(3))
    limits = {"weather": ToolLimit(calls=1)} if seed % 10 == 0 else {}
    result, ended = tried.run(random_budget(seed, form, enforce=False, tools=limits))
    assert (result, tried.effects) == (bare.run(None)[0], bare.effects)
    assert (ended.outcome, ended.reason) == ("completed", None)
    if not limits:  # A refused tool changes what the model is told.
        stopped = enforced.run(random_budget(seed, form))[1]
        assert (ended.would_stop, stopped.would_stop) == (stopped.reason, None)


@cases(8)
def test_longest_loop_is_the_least_attempts_that_let_the_run_complete(form, seed, mode, advance):
    def under(budget):
        return World(form, mode, seed, advance).run(budget)[1]

    least = under(Budget(attempts=1, enforce=False)).longest_loop
    enough = under(Budget(attempts=least))
    assert (enough.outcome, enough.longest_loop) == ("completed", least)
    if least > 1:
        assert under(Budget(attempts=least - 1)).reason == "attempts"


def test_the_tasks_of_an_entrypoint(caplog):
    double = task(lambda number: 2 * number, name="double")

    @entrypoint()
    def count(number):
        while number < 20:
            number = double(number).result()
        return number

    budget = Budget(attempts=4, enforce=False)
    with caplog.at_level("INFO", "langgraph_bounded"):
        assert with_budget(count, budget).invoke(1) == 32
    assert (caplog.records[-1].bounded_longest_loop, caplog.records[-1].bounded_would_stop) == (5, "attempts")
    with pytest.raises(BudgetExceeded):
        with_budget(count, replace(budget, enforce=True)).invoke(1)
