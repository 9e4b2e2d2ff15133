"""LangGraph's own `timeout=` works under a budget, wherever it is set."""

import asyncio

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.errors import NodeTimeoutError
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, TimeoutPolicy

from langgraph_bounded import Budget, UsageError, report, with_budget
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION
from .support import Log


def on_the_node(work, seconds):
    return StateGraph(Log).add_node("work", work, timeout=seconds).add_edge(START, "work").compile()


def when_idle(work, seconds):
    return on_the_node(work, TimeoutPolicy(idle_timeout=seconds))


def by_default(work, seconds):
    return StateGraph(Log).set_node_defaults(timeout=seconds).add_node("work", work).add_edge(START, "work").compile()


def on_a_send(work, seconds):
    builder = StateGraph(Log).add_node("work", work)
    return builder.add_conditional_edges(START, lambda state: Send("work", state, timeout=seconds)).compile()


def on_a_task(work, seconds):
    async def calls(state):
        return await task(timeout=seconds)(work)(state)

    return on_the_node(calls, 60)


def on_an_entrypoint(work, seconds):
    async def calls(state):
        return await entrypoint(timeout=seconds)(work).ainvoke(state)

    return on_the_node(calls, None)


@pytest.mark.parametrize("build", [on_the_node, when_idle, by_default, on_a_send, on_a_task, on_an_entrypoint])
@pytest.mark.parametrize("budget", [Budget(), Budget(deadline=60)])
def test_a_timeout_spares_quick_work_and_ends_slow_work(build, budget):
    model = ScriptedModel(["Done."])

    async def quick(state):
        return {"log": [(await model.ainvoke("Go.")).text]}

    async def slow(state):
        await asyncio.sleep(30)

    result = asyncio.run(with_budget(build(quick, 30), budget).ainvoke({"log": []}))
    assert (result["log"], report(result).outcome, report(result).tokens) == (["Done."], "completed", 100)
    with pytest.raises(NodeTimeoutError):
        asyncio.run(with_budget(build(slow, 0.02), budget).ainvoke({"log": []}))


def test_handoffs_from_a_node_with_a_timeout_are_still_limited():
    @tool
    def again():
        """Hand over."""
        return Command(goto="agent", graph=Command.PARENT)

    middleware = [BoundedMiddleware(Budget(attempts=3))]
    agent = create_agent(model := ScriptedModel([tool_call("again")]), [again], middleware=middleware)
    graph = StateGraph(MessagesState).add_node("agent", agent, timeout=30).add_edge(START, "agent").compile()
    with pytest.raises(UsageError, match="handed over more than 3 times"):
        asyncio.run(graph.ainvoke(QUESTION))
    assert model.calls == 4
