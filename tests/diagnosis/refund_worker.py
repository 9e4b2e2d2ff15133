"""A worker that refunds an order in a checkpointed graph. With `die`, it is killed right after the effect."""

import asyncio
import os
import signal
import sys

from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition

from langgraph_bounded import (
    BoundedState,
    Budget,
    bounded_router,
    idempotent,
    open_ledger,
    report,
    tool_node,
)
from langgraph_bounded.testing import ScriptedModel, tool_call


class State(MessagesState, BoundedState):
    pass


def main(fate, api):
    @tool
    @idempotent("refund", ledger=open_ledger("sqlite:///writes.db"), key="order_id", scope="global", lease=0.5)
    def refund(order_id: str) -> str:
        """Refund an order."""
        with open("paid", "a") as paid:
            paid.write(f"{order_id}\n")
        if fate == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        return "a second receipt"

    model = ScriptedModel(lambda seen: seen[-1].text if seen[1:] else tool_call("refund", order_id="A1"))
    builder = StateGraph(State).add_edge(START, "llm").add_edge("tools", "llm")
    builder.add_node("llm", lambda state: {"messages": [model.invoke(state["messages"])]})
    builder.add_node("tools", tool_node([refund]))
    builder.add_conditional_edges("llm", bounded_router(tools_condition, Budget(attempts=3)))
    run = {"messages": ["Refund A1."]} if fate == "die" else None, {"configurable": {"thread_id": "1"}}

    async def ainvoke():
        async with AsyncSqliteSaver.from_conn_string("threads.db") as saver:
            return await builder.compile(saver).ainvoke(*run, durability="sync")

    if api == "async":
        result = asyncio.run(ainvoke())
    else:
        with SqliteSaver.from_conn_string("threads.db") as saver:
            result = builder.compile(saver).invoke(*run, durability="sync")
    print(report(result).outcome, result["messages"][-1].text)


if __name__ == "__main__":
    main(*sys.argv[1:])
