"""The functional API."""

import asyncio

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_bounded import Budget, BudgetExceeded, set_price, with_budget
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import ASK, thread, verdict, weather
from .support import Log


def workflow(mode, model, *, asks=False, checkpointer=None):
    """Calls the model in `given["width"]` parallel tasks, for `given["rounds"]` rounds."""

    @task
    @mode.node
    def think(number):
        weather.invoke({"city": "Oslo"})
        return model.invoke("?").content

    def flow(given):
        for _ in range(given["rounds"]):
            for future in [think(number) for number in range(given.get("width", 1))]:
                future.result()
            if asks:
                interrupt("Go on?")
        return "Done."

    async def aflow(given):
        for _ in range(given["rounds"]):
            await asyncio.gather(*[think(number) for number in range(given.get("width", 1))])
            if asks:
                interrupt("Go on?")
        return "Done."

    return entrypoint(checkpointer)(aflow if mode.is_async else flow)


@pytest.mark.parametrize(
    ("reason", "budget"),
    [
        ("attempts", Budget(attempts=3)),
        ("tokens", Budget(tokens=350)),
        ("cost", Budget(cost=0.00035)),
        ("tool_calls", Budget(tool_calls=3)),
        ("deadline", Budget(deadline=250)),
        ("no_progress", Budget(repeats=3)),
    ],
)
def test_each_limit_raises(mode, reason, budget, advance):
    set_price("priced", input=1, output=1)
    model, config = ScriptedModel(lambda messages: advance(100) or "Hm.", model_name="priced"), thread()
    graph = with_budget(workflow(mode, model, checkpointer=InMemorySaver()), budget)
    with pytest.raises(BudgetExceeded) as raised:
        mode.invoke(graph, {"rounds": 99}, config)
    assert (raised.value.report.reason, raised.value.report.tokens, model.calls) == (reason, 300, 3)
    assert mode.invoke(graph, {"rounds": 2}, config) == "Done."


def test_a_map_is_one_round(mode):
    graph = with_budget(workflow(mode, ScriptedModel(["Hm."])), Budget(attempts=2))
    assert mode.invoke(graph, {"rounds": 2, "width": 20}) == "Done."
    with pytest.raises(BudgetExceeded, match=r"attempts .*, after 2 attempts, 4,000 tokens"):
        mode.invoke(graph, {"rounds": 3, "width": 20})


@pytest.mark.parametrize("budget", [Budget(attempts=3), Budget(tokens=350)])
def test_a_resume_goes_on_with_the_count(mode, budget):
    model, config, given = ScriptedModel(["Hm."]), thread(), {"rounds": 99}
    graph = with_budget(workflow(mode, model, asks=True, checkpointer=InMemorySaver()), budget)
    with pytest.raises(BudgetExceeded) as raised:
        for _ in range(9):
            mode.invoke(graph, given, config)
            given = Command(resume=True)
    assert (raised.value.report.attempts, raised.value.report.tokens, model.calls) == (3, 300, 3)


def test_inside_a_graph_it_ends_the_run_quietly(mode):
    inner = workflow(mode, ScriptedModel(["Hm."]))

    async def acall(state):
        await inner.ainvoke({"rounds": 99})

    node = acall if mode.is_async else lambda state: inner.invoke({"rounds": 99})
    graph = with_budget(StateGraph(Log).add_node("a", node).add_edge(START, "a").compile(), Budget(attempts=3))
    assert verdict(mode.invoke(graph, {})) == ("limit_reached", "attempts")


def test_it_has_no_node_to_go_to(mode):
    with pytest.raises(ValueError, match="BudgetExceeded"):
        with_budget(workflow(mode, ScriptedModel(["Hm."])), Budget(), on_exhausted="flow")


def test_a_task_that_is_defined_anew_in_each_round():
    def ask(number):
        @task
        def step():
            return number

        return step().result()

    @entrypoint()
    def main(rounds):
        return [ask(number) for number in range(rounds)]

    with pytest.raises(BudgetExceeded):
        with_budget(main, Budget(attempts=3)).invoke(20)


def test_a_task_that_calls_itself():
    @task
    async def step(left):
        return await step(left - 1) if left else 0

    @entrypoint()
    async def main(depth):
        return await step(depth)

    with pytest.raises(BudgetExceeded):
        asyncio.run(with_budget(main, Budget(attempts=3)).ainvoke(20))


@pytest.mark.parametrize("pauses", [False, True])
def test_no_call_of_a_cut_off_reply_runs(mode, pauses):
    ran = []
    counting = tool("weather", description="Counts.")(lambda city: ran.append(city))
    model = ScriptedModel([ASK.model_copy(update={"response_metadata": {"finish_reason": "length"}})])
    ask = task(mode.node(lambda question: model.invoke(question)), name="ask")
    run = task(mode.node(lambda call: counting.invoke(call)), name="run")

    def calls_of(reply):
        return (not pauses or interrupt("Run them?")) and reply.tool_calls

    def flow(question):
        return [run(call).result() for call in calls_of(ask(question).result())]

    async def aflow(question):
        return [await run(call) for call in calls_of(await ask(question))]

    graph, config = with_budget(entrypoint(InMemorySaver())(aflow if mode.is_async else flow), Budget()), thread()
    if pauses:
        mode.invoke(graph, "Hi", config)
    with pytest.raises(BudgetExceeded) as raised:
        mode.invoke(graph, Command(resume=True) if pauses else "Hi", config)
    assert (raised.value.report.outcome, raised.value.report.reason, ran) == ("failed", "no_answer", [])
