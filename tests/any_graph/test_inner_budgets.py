"""Subgraphs that have budgets of their own, in a plain graph under `with_budget`."""

import pytest
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from langgraph_bounded import Budget, continue_node, with_budget
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import (
    ASK,
    QUESTION,
    as_agent,
    as_graph,
    figures,
    model_node,
    runaway,
    thread,
    verdict,
)
from .support import around, assert_closed, plain_tool_loop

LIMIT, DONE, THRICE = "limit_reached", ("completed", None), Budget(attempts=3)


@pytest.mark.parametrize("form", ["middleware", "router", "with_budget"])
def test_a_generous_outer_budget_does_not_tighten_those_of_its_subgraphs(mode, form):
    def agent():
        model, budget = ScriptedModel([ASK, "Rain."]), Budget(tokens=350, tool_calls=1)
        if form == "with_budget":
            return with_budget(plain_tool_loop(mode, model), budget)
        return (as_agent if form == "middleware" else as_graph)(mode, model, budget)

    def texts(wrap):
        builder = StateGraph(MessagesState).add_sequence([("first", agent()), ("second", agent())])
        result = mode.invoke(wrap(builder.add_edge(START, "first").compile()), QUESTION)
        return [message.text for message in result["messages"]]

    assert texts(lambda graph: with_budget(graph, Budget(tokens=90_000))) == texts(lambda graph: graph)


def test_the_notice_is_of_this_stop_and_not_of_an_inner_one(mode):
    builder = StateGraph(MessagesState).add_node("agent", as_agent(mode, runaway(), Budget(attempts=1)))
    graph = builder.add_edge(START, "agent").add_edge("agent", "agent").compile()
    result = mode.invoke(with_budget(graph, Budget(tokens=300), message="Outer."), QUESTION)
    assert (verdict(result), result["messages"][-1].text) == ((LIMIT, "tokens"), "Outer.")


@pytest.mark.parametrize("inner", [Budget(attempts=2), Budget(tokens=200)])
def test_the_stop_of_a_subgraph_shows_in_the_outer_report(mode, inner):
    result = mode.invoke(with_budget(around(as_agent(mode, runaway(), inner)), Budget(tokens=90_000)), QUESTION)
    reason = "tokens" if inner.tokens else "attempts"
    assert figures(result) == (LIMIT, reason, 2, 200, 1)
    assert_closed(result["messages"], reason)


@pytest.mark.parametrize("form", [as_agent, as_graph])
def test_an_approval_in_a_subgraph_counts_nothing_twice(mode, form):
    asking = tool("weather", description="Asks.")(lambda city: interrupt("Sure?"))
    model, config = ScriptedModel([ASK, ASK, "Rain."]), thread()
    bare = around(form(mode, model, Budget(), [asking]), checkpointer=InMemorySaver())
    graph = with_budget(bare, Budget(tokens=90_000))
    for given in (QUESTION, Command(resume="Yes."), Command(resume="Yes.")):
        result = mode.invoke(graph, given, config)
    assert figures(result) == (*DONE, 3, 300, 2)


@pytest.mark.parametrize("nest", [False, True])
def test_a_yes_to_an_inner_budget_does_not_refill_the_outer_one(mode, nest):
    model, saver, config = runaway(), InMemorySaver(), thread()
    agent = as_agent(mode, model, Budget(attempts=2), ask=True, checkpointer=None if nest else saver)
    graph = with_budget(around(agent, checkpointer=saver) if nest else agent, Budget(tokens=550))
    for given in (QUESTION, Command(resume=True), Command(resume=True)):
        result = mode.invoke(graph, given, config)
    assert (verdict(result), model.tokens_served) == ((LIMIT, "tokens"), 500)


def test_a_yes_on_the_way_out_refills_it(mode):
    model, config = ScriptedModel(["Hm."]), thread()
    builder = StateGraph(MessagesState).add_node("a", model_node(mode, model)).add_edge(START, "a").add_edge("a", "a")
    builder.add_node("ask", continue_node(goto="a", otherwise=END))
    graph = with_budget(builder.compile(InMemorySaver()), Budget(tokens=200), on_exhausted="ask")
    for given in (QUESTION, Command(resume=True), Command(resume=True), Command(resume=False)):
        result = mode.invoke(graph, given, config)
    assert (verdict(result), model.tokens_served) == ((LIMIT, "tokens"), 600)
