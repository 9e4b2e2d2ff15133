"""Limits hold for calls that share an id, for streams, for crowds of workers, and only while their run lasts."""

import asyncio
import warnings

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from langgraph_bounded import BoundedState, Budget, BudgetExceeded, bounded, remaining, report, spend
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, as_agent, as_enforced, as_graph, as_wrapped, runaway, verdict, weather
from ..support.modes import Mode

admitting = pytest.mark.parametrize("form", [as_enforced, as_agent, as_wrapped])


@pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])
@pytest.mark.parametrize(("limit", "expected"), [(4, 0), (7, 5)])
def test_calls_are_counted_and_not_their_ids(mode, form, limit, expected):
    ran = []
    note = tool("note", description="Take a note.")(lambda: ran.append(1))
    model = ScriptedModel([AIMessage("", tool_calls=[{"name": "note", "args": {}, "id": "same"}] * 5)])
    result = mode.invoke(form(mode, model, Budget(tool_calls=limit), [note]), QUESTION)
    assert (verdict(result), len(ran), report(result).tool_calls) == (
        ("limit_reached", "tool_calls"),
        expected,
        expected,
    )


@admitting
def test_a_sync_stream_is_cut_at_its_first_chunk_after_the_deadline(form, advance):
    sent = []

    class Slow(ScriptedModel):
        def _stream(self, *args, **kwargs):
            for word in range(40):
                advance(100)
                sent.append(word)
                yield ChatGenerationChunk(message=AIMessageChunk("word "))

    graph = form(Mode(False), Slow(["unused"]), Budget(deadline=450))
    result = [part for kind, part in graph.stream(QUESTION, stream_mode=["messages", "values"]) if kind == "values"][-1]
    assert (verdict(result), len(sent), report(result).estimated) == (("limit_reached", "deadline"), 5, True)
    assert "bounded" in result["messages"][-1].response_metadata


def crowd(mode, model, workers, budget):
    worker = bounded(budget, when_spent="skip", reserve_tokens=4000)(
        mode.node(lambda state: model.invoke("x") and None)
    )
    builder = StateGraph(BoundedState).add_node("worker", worker)
    return builder.add_conditional_edges(START, lambda state: [Send("worker", {})] * workers).compile()


@pytest.mark.parametrize(
    ("workers", "tokens", "calls", "outcome"), [(500, 200_000, 500, "completed"), (60, 8_000, 41, "limit_reached")]
)
def test_workers_that_only_reservations_keep_out_wait(mode, workers, tokens, calls, outcome):
    result = mode.invoke(crowd(mode, model := ScriptedModel(["Fine."]), workers, Budget(tokens=tokens)), {})
    assert (model.calls, report(result).tokens, report(result).outcome) == (calls, 100 * calls, outcome)


def test_a_worker_inside_a_reservation_does_not_wait(mode):
    budget, model = Budget(tokens=9_000), ScriptedModel(["Fine."])
    inner = bounded(budget, when_spent="skip", reserve_tokens=6000)(lambda state: model.invoke("x") and None)
    outer = bounded(budget, when_spent="skip", reserve_tokens=4000)(mode.node(lambda state: inner(state)))
    builder = StateGraph(BoundedState).add_node("worker", outer)
    graph = builder.add_conditional_edges(START, lambda state: [Send("worker", {})] * 4).compile()
    assert report(mode.invoke(graph, {})).tokens == model.tokens_served <= 400


@admitting
def test_a_shared_worker_outlives_the_run_that_started_it(form, advance):
    helper, workers, lefts = ScriptedModel(["Dry."]), [], []

    async def serve(requests):
        while answer := await requests.get():
            try:
                answer.set_result((await helper.ainvoke("x")).text)
                spend(tokens=1)
                lefts.append(remaining().seconds)
            except Exception as error:
                answer.set_exception(error)

    async def runs():
        requests = asyncio.Queue()

        @tool
        async def weather(city: str) -> str:
            """Ask the shared worker."""
            workers[:] = workers or [asyncio.create_task(serve(requests))]
            requests.put_nowait(answer := asyncio.Future())
            return await answer

        model = ScriptedModel(
            lambda messages: "Done." if messages[-1].type == "tool" else tool_call("weather", city="")
        )
        graph, results = form(Mode(True), model, Budget(deadline=100), [weather]), []
        for _ in range(3):
            results.append(await graph.ainvoke(QUESTION))
            advance(200)
        requests.put_nowait(None)
        await workers[0]
        return results

    results = asyncio.run(runs())
    assert [(verdict(result), report(result).tokens) for result in results] == [
        (("completed", None), tokens) for tokens in (301, 200, 200)
    ]
    assert lefts[1:] == [None, None]


def test_work_that_a_cancelled_node_left_behind_is_still_refused(advance):
    model, left_behind = ScriptedModel(["Fine."]), []

    async def run():
        is_over = asyncio.Event()

        async def straggle():
            await is_over.wait()
            await model.ainvoke("x")

        @bounded(Budget(deadline=0.2), when_spent="skip")
        async def node(state):
            left_behind.append(asyncio.create_task(straggle()))
            await asyncio.Future()

        result = await StateGraph(BoundedState).add_node(node).add_edge(START, "node").compile().ainvoke({})
        is_over.set()
        with pytest.raises(BudgetExceeded):
            await left_behind[0]
        return result

    assert (verdict(asyncio.run(run())), model.calls) == (("limit_reached", "deadline"), 0)


@pytest.mark.parametrize(
    ("budget", "reason", "calls"),
    [
        (Budget(attempts=3), "attempts", 3),
        (Budget(attempts=3, tokens=10**6), "attempts", 3),
        (Budget(tool_calls=1), "tool_calls", 2),
        (Budget(repeats=2), "no_progress", 2),
    ],
)
def test_bounded_holds_the_loops_of_a_graph(mode, budget, reason, calls):
    model = runaway()
    with pytest.raises(BudgetExceeded) as raised:
        mode.invoke(bounded(budget)(create_agent(model, [weather])), QUESTION)
    assert (raised.value.report.reason, model.calls) == (reason, calls)
    result = mode.invoke(bounded(budget)(create_agent(ScriptedModel(["Rain."]))), QUESTION)
    assert list(result) == ["messages"]


def test_and_is_silent_where_it_holds_something():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        bounded(Budget(tokens=5))(as_graph(Mode(False), runaway(), Budget()))
        bounded(Budget(attempts=3))(lambda state: None)
    assert caught == []
