"""A loop in a process of its own, which kills itself in a given model call."""

import asyncio
import os
import signal

from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_bounded import Budget, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, as_agent, as_graph, figures, weather
from ..support.modes import Mode

CONFIG = {"configurable": {"thread_id": "one"}}
BUDGET = Budget(tokens=650, repeats=9)


def wrapped(mode, model, budget, checkpointer):
    return with_budget(create_agent(model, [weather], checkpointer=checkpointer), budget)


def nested(mode, model, budget, checkpointer):
    agent = create_agent(model, [weather])

    async def acall(state):
        return await agent.ainvoke(state)

    builder = StateGraph(MessagesState).add_node("a", acall if mode.is_async else lambda state: agent.invoke(state))
    return with_budget(builder.add_edge(START, "a").compile(checkpointer), budget)


def with_own_budget(mode, model, budget, checkpointer):
    builder = StateGraph(MessagesState).add_node("a", as_agent(mode, model, Budget()))
    return with_budget(builder.add_edge(START, "a").compile(checkpointer), budget)


FORMS = {"own budget": with_own_budget, "graph": as_graph, "agent": as_agent, "wrapped": wrapped, "nested": nested}


def main(path, form, kind, dies_at, results):
    def reply(messages):
        if model.calls == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return tool_call("weather", city="Oslo")

    model, mode = ScriptedModel(reply), Mode(kind == "async")
    build, given = FORMS[form], QUESTION if dies_at else None

    async def arun():
        async with AsyncSqliteSaver.from_conn_string(path) as saver:
            return await build(mode, model, BUDGET, checkpointer=saver).ainvoke(given, CONFIG, durability="sync")

    if mode.is_async:
        result = asyncio.run(arun())
    else:
        with SqliteSaver.from_conn_string(path) as saver:
            result = build(mode, model, BUDGET, checkpointer=saver).invoke(given, CONFIG, durability="sync")
    results.put([model.calls, *figures(result)])
