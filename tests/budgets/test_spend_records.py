"""What was spent can be seen by model in the report, and by call and by run in the log."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import astuple

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_bounded import Budget, BudgetExceeded, bounded, metered, report, set_price, spend
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import (
    ASK,
    QUESTION,
    State,
    as_agent,
    as_graph,
    as_wrapped,
    runaway,
    thread,
    tool_that_runs,
    weather,
)
from ..support.modes import Mode
from ..writes.support import events

FORMS = [as_graph, as_agent, as_wrapped]
every_form = pytest.mark.parametrize("form", FORMS)
CONFIG = {"configurable": {"thread_id": "7"}}


@pytest.fixture
def logged(caplog):
    caplog.set_level(logging.INFO, "langgraph_bounded")
    return lambda event, *names: [
        tuple(getattr(record, f"bounded_{name}") for name in names) for record in events(caplog, event)
    ]


@pytest.mark.parametrize(
    ("fields", "flags"),
    [({}, (False, False)), ({"input_tokens": None}, (True, False)), ({"model_name": "unknown"}, (False, True))],
)
def test_a_calls_record_says_if_it_was_estimated_or_has_no_price(mode, logged, fields, flags):
    set_price("known", input=1, output=1)
    mode.invoke(as_agent(mode, ScriptedModel(["Rain."], **{"model_name": "known"} | fields), Budget()), QUESTION)
    assert logged("model_call", "estimated", "unpriced") == [flags]


def as_tool(function):
    return [tool("weather", description="Look up the weather.")(function)]


@every_form
@pytest.mark.parametrize("inner_form", [*FORMS, lambda mode, model, budget: create_agent(model, [weather])])
def test_each_call_is_seen_once_at_any_depth(mode, form, inner_form, logged):
    set_price("large", input=1000, output=1000)
    set_price("small", input=0, output=500)
    usage = {"input_tokens": 50, "output_tokens": 4, "total_tokens": 54, "input_token_details": {"cache_read": 30}}
    small = ScriptedModel([ASK.model_copy(update={"usage_metadata": usage}), "Dry."], model_name="small")
    large = ScriptedModel([tool_call("research"), ASK, "Done."], model_name="large")
    tools = [tool_that_runs(inner_form(mode, small, Budget())), *as_tool(lambda city: spend(tokens=6, cost=1))]
    found = report(mode.invoke(form(mode, large, Budget(), tools, checkpointer=InMemorySaver()), QUESTION, CONFIG))

    assert {name: astuple(model) for name, model in found.models.items()} == {
        "large": pytest.approx((3, 240, 60, 0, 0.3)),
        "small": pytest.approx((2, 130, 24, 30, 0.012)),
    }
    of_large = ("large", 1, 80, 20, 0)
    assert logged("model_call", "model", "calls", "input_tokens", "output_tokens", "cached_tokens") == [
        *(of_large, ("small", 1, 50, 4, 30), ("small", 1, 80, 20, 0)),
        *(of_large, (None, 0, 0, 0, 0), of_large),
    ]
    assert logged("model_call", "thread_id", "scopes") == [("7", {})] * 6
    assert sum(cost for (cost,) in logged("model_call", "cost")) == pytest.approx(found.cost) == 1.312
    assert logged("run_end", "outcome", "attempts", "tokens", "cost", "tool_calls", "thread_id") == [
        ("completed", found.attempts, 460, found.cost, found.tool_calls, "7")
    ]


@every_form
def test_a_stop_has_one_record_of_each_kind(mode, form, logged):
    set_price("large", input=1000, output=1000)
    mode.invoke(form(mode, runaway(model_name="large"), Budget(attempts=2)), QUESTION, CONFIG)
    for event in ("stop", "run_end"):
        assert logged(event, "outcome", "reason", "cost", "thread_id") == [("limit_reached", "attempts", 0.2, "7")]


@every_form
@pytest.mark.parametrize("pause", ["interrupt", "breakpoint"])
def test_a_pause_is_no_end_and_loses_no_model(mode, form, pause, logged):
    tools = as_tool(lambda city: interrupt("May I?")) if pause == "interrupt" else [weather]
    graph, config = form(mode, ScriptedModel([ASK, "Dry."]), Budget(), tools, checkpointer=InMemorySaver()), thread()
    mode.invoke(graph, QUESTION, config, interrupt_before=["tools"] if pause == "breakpoint" else None)
    assert logged("run_end") == []
    result = mode.invoke(graph, Command(resume="yes") if pause == "interrupt" else None, config)
    graph.get_state(config)
    mode.invoke(graph, None, config)  # Nothing is left to run.
    assert (logged("run_end", "outcome", "tokens"), report(result).models["scripted"].calls) == (
        [("completed", 200)],
        2,
    )


@every_form
def test_an_exception_is_a_failure(mode, form, logged):
    with pytest.raises(ZeroDivisionError):
        mode.invoke(form(mode, ScriptedModel([ASK, ZeroDivisionError]), Budget()), QUESTION)
    assert logged("run_end", "outcome", "reason", "tokens") == [("failed", "error", 100)]


@every_form
def test_so_is_a_cancellation(form, logged):
    async def run():
        async def cancel(city: str):
            running.cancel()
            await asyncio.Future()

        running = asyncio.create_task(form(Mode(True), runaway(), Budget(), as_tool(cancel)).ainvoke(QUESTION))
        with suppress(asyncio.CancelledError):
            await running

    asyncio.run(run())
    assert logged("run_end", "outcome", "reason", "tokens") == [("failed", "error", 100)]


@every_form
def test_and_a_stream_that_is_left(form, logged):
    stream = form(Mode(False), runaway(), Budget()).stream(QUESTION, stream_mode="updates")
    next(part for part in stream if "tools" in part)
    stream.close()
    assert logged("run_end", "outcome", "reason", "tokens") == [("failed", "error", 100)]


def test_a_budget_that_raises_keeps_its_outcome(mode, logged):
    graph = as_graph(mode, runaway(), Budget(), meter=bounded(Budget(tokens=200)))
    with pytest.raises(BudgetExceeded):
        mode.invoke(graph, QUESTION)
    assert logged("run_end", "outcome", "reason", "tokens") == [("limit_reached", "tokens", 200)]


@every_form
@pytest.mark.parametrize("how", ["as a node", "in a metered node"])
def test_a_graph_inside_a_run_logs_no_end(mode, form, how, logged):
    inner = form(mode, ScriptedModel([ASK, "Dry."]), Budget())
    node = (
        inner if how == "as a node" else metered(RunnableLambda(lambda state: QUESTION) | inner | (lambda result: None))
    )
    mode.invoke(StateGraph(State).add_node("inner", node).add_edge(START, "inner").compile(), QUESTION)
    assert logged("run_end", "outcome", "tokens") == [("completed", 200)]
