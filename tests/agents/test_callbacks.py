"""Traces and other callback handlers are whole, and calls are metered whatever config they are given."""

import asyncio
import gc
import logging
from contextlib import suppress
from unittest.mock import MagicMock

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langsmith import Client, tracing_context

from langgraph_bounded import (
    Budget,
    bounded,
    bounded_router,
    metered,
    remaining,
    report,
    retrying,
    spend,
    stop_node,
    tool_node,
    with_budget,
)
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import (
    ASK,
    QUESTION,
    State,
    as_agent,
    as_enforced,
    as_graph,
    as_wrapped,
    model_node,
    runaway,
    tool_that_runs,
    verdict,
    weather,
)
from ..support.modes import Mode

OWN_CONFIG = {"configurable": {"user_id": "u"}}
RESEARCH = tool_call("research")
admitting = pytest.mark.parametrize("form", [as_enforced, as_agent, as_wrapped])


def spans_of(mode, graph):
    """The spans that a mock LangSmith client is sent for one run, with their latest fields."""
    client, spans = MagicMock(spec=Client), {}
    with tracing_context(enabled=True, client=client), suppress(ZeroDivisionError):
        mode.invoke(graph, QUESTION)
    for name, args, fields in client.mock_calls:
        if name in ("create_run", "update_run"):
            span = spans.setdefault(fields.get("id") or fields.get("run_id") or args[0], {})
            span.update((key, value) for key, value in fields.items() if value is not None)
    return list(spans.values())


def as_retrying_agent(mode, model, budget):
    return create_agent(model, [weather], middleware=[BoundedMiddleware(budget), TransientRetryMiddleware()])


@pytest.mark.parametrize("form", [as_graph, as_agent, as_retrying_agent, as_wrapped])
@pytest.mark.parametrize("last", ["Dry.", ZeroDivisionError])
def test_each_span_of_a_trace_lasts_as_long_as_its_work_and_shows_its_error(mode, form, last):
    spans = spans_of(mode, form(mode, ScriptedModel([ASK, last]), Budget()))
    by_id = {span["id"]: span for span in spans}
    assert [span["run_type"] for span in spans if span["run_type"] != "chain"] == ["llm", "tool", "llm"]
    assert "coroutine" not in str([span.get("outputs") for span in spans])
    assert sum("parent_run_id" not in span for span in spans) == 1
    for span in spans:
        parent = by_id.get(span.get("parent_run_id"), span)
        assert parent["start_time"] <= span["start_time"] <= span["end_time"] <= parent["end_time"]
        assert "error" in parent or "error" not in span
    assert ("error" in spans[0]) == (last is ZeroDivisionError)


@admitting
def test_a_refused_call_leaves_no_span_open(mode, form):
    page = tool("weather", description="Look up the weather.")(lambda city: "x" * 40_000)
    spans = spans_of(mode, form(mode, runaway(), Budget(tokens=1000), [page]))
    assert (len(spans) > 4, [span["name"] for span in spans if "end_time" not in span]) == (True, [])


class Counting(BaseCallbackHandler):
    under_way = 0

    def on_chat_model_start(self, *args, **details):
        self.under_way += 1

    def on_llm_end(self, *args, **details):
        self.under_way -= 1

    on_llm_error = on_llm_end
    on_tool_start, on_tool_end, on_tool_error = on_chat_model_start, on_llm_end, on_llm_end


class InlineCounting(Counting):
    run_inline = True


class Awaited(AsyncCallbackHandler):
    async def on_chat_model_start(self, *args, **details):
        pass


@pytest.mark.parametrize("form", [as_agent, as_wrapped])
@pytest.mark.parametrize("budget", [Budget(tokens=300), Budget(tool_calls=2)], ids=["model", "tool"])
def test_a_refusal_gives_only_our_record_and_leaves_no_handler_waiting(mode, form, budget, caplog):
    research = tool_that_runs(create_agent(runaway(), [weather]))
    handlers = [Counting(), InlineCounting()]
    mode.invoke(
        form(mode, ScriptedModel([RESEARCH]), budget, [research]), QUESTION, {"callbacks": [*handlers, Awaited()]}
    )
    gc.collect(1)  # A coroutine that was never awaited warns when it is freed.
    assert [getattr(r, "bounded_event", r.msg) for r in caplog.records if r.levelno >= logging.WARNING] == ["stop"]
    assert [handler.under_way for handler in handlers] == [0, 0]


def in_a_node(mode, runnable, given, how):
    """Run a graph whose one node calls `runnable` with a `configurable` of its own."""

    async def anode(state):
        await runnable.ainvoke(given, OWN_CONFIG)

    node = anode if mode.is_async else lambda state: runnable.invoke(given, OWN_CONFIG) and None
    budget = Budget(tokens=1000, deadline=1000)
    builder = StateGraph(State).add_node("node", bounded(budget)(node) if how == "bounded" else node)
    graph = builder.add_edge(START, "node").compile()
    return report(mode.invoke(with_budget(graph, budget) if how == "wrapped" else graph, QUESTION))


@pytest.mark.parametrize("how", ["plain", "bounded", "wrapped"])
def test_a_tool_with_its_own_config_is_retried_and_metered(mode, how):
    model, seen = ScriptedModel([ConnectionResetError, "Dry."]), []
    helper = metered(lambda city: model.invoke(city).text)

    @retrying(initial_interval=0)
    @mode.node
    def flaky(city: str) -> str:
        """Look up the weather."""
        seen.append(remaining().tokens)
        spend(tokens=1)
        return helper(city)

    assert in_a_node(mode, tool(flaky), {"city": "Oslo"}, how).tokens == 102
    assert seen == ([None, None] if how == "plain" else [1000, 999])


@pytest.mark.parametrize("how", ["bounded", "wrapped"])
@pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])
def test_a_bounded_sub_agent_with_its_own_config_is_metered(mode, form, how):
    found = in_a_node(mode, form(mode, model := runaway(), Budget(attempts=3)), QUESTION, how)
    assert (found.tokens, model.calls) == (300, 3)


def test_so_is_a_chain_in_another_middleware(mode):
    seen = []
    chain = RunnableLambda(lambda text: seen.append(remaining().tokens) or text) | ScriptedModel(["Safe."])
    check = before_model(lambda state, runtime: chain.invoke("x", OWN_CONFIG) and None)
    middleware = [check, BoundedMiddleware(Budget(tokens=1000))]
    result = mode.invoke(create_agent(ScriptedModel([ASK, "Dry."]), [weather], middleware=middleware), QUESTION)
    assert (report(result).tokens, seen) == (400, [1000, 800])


@pytest.mark.parametrize("tools", [[], [weather]], ids=["no tools", "tools"])
def test_and_a_call_that_a_subclass_makes_before_ours(mode, tools):
    helper = ScriptedModel(["Safe."])

    class Checking(BoundedMiddleware):
        def wrap_model_call(self, request, handler):
            helper.invoke("x")
            return super().wrap_model_call(request, handler)

        async def awrap_model_call(self, request, handler):
            await helper.ainvoke("x")
            return await super().awrap_model_call(request, handler)

    result = mode.invoke(create_agent(ScriptedModel(["Dry."]), tools, middleware=[Checking(Budget())]), QUESTION)
    assert (verdict(result), report(result).tokens) == (("completed", None), 200)


@pytest.mark.parametrize("form", [as_agent, as_wrapped, "router"])
def test_a_handler_that_fails_at_a_cancellation_does_not_hide_the_deadline(form):
    class Broken(BaseCallbackHandler):
        raise_error = True

        def on_tool_error(self, error, **details):
            raise KeyError("broken")

    async def hang(city: str):
        await asyncio.sleep(30)

    mode, budget, tools = Mode(True), Budget(deadline=0.2), [tool("weather", description="Hang.")(hang)]
    if form == "router":
        builder = StateGraph(State).add_node("llm", model_node(mode, runaway())).add_node("stop", stop_node())
        builder.add_node("tools", bounded(budget, when_spent="skip")(tool_node(tools))).add_edge("tools", "llm")
        builder.add_conditional_edges("llm", bounded_router(lambda state: "tools", budget, on_exhausted="stop"))
    graph = builder.add_edge(START, "llm").compile() if form == "router" else form(mode, runaway(), budget, tools)
    assert verdict(mode.invoke(graph, QUESTION, {"callbacks": [Broken()]})) == ("limit_reached", "deadline")
