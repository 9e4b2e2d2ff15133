"""Calls the tools of `desk.py` through `langchain.mcp`, and prints what came of each as JSON."""

import asyncio
import json
import sys
from pathlib import Path

from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from langchain.agents import create_agent
from langchain.mcp import MCPAdapter
from langchain_core.tools import ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.types import Command

from langgraph_bounded import Budget, UsageError, idempotent, open_ledger, report
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

THREAD = {"configurable": {"thread_id": "t"}}


async def call(tool, **guarded):
    ledger = open_ledger("memory://")
    if guarded:
        tool = idempotent("write", ledger=ledger, key="order_id", scope="global", **guarded)(tool)
    model = ScriptedModel([*[tool_call(tool.name, order_id="A1")] * (2 if guarded else 1), "Done."])
    middleware = [BoundedMiddleware(Budget()), TransientRetryMiddleware(initial_interval=0)]
    agent = create_agent(model, [tool], middleware=middleware, checkpointer=InMemorySaver())
    try:
        state = await agent.ainvoke({"messages": "Do it."}, THREAD)
    except UsageError as error:
        return {"said": str(error), "ending": "raised", "unknown": len(ledger.unknown())}
    if "__interrupt__" in state:
        state = await agent.ainvoke(Command(resume={"responses": {"sure": {"action": "accept"}}}), THREAD)
    said = next(message.text for message in state["messages"] if message.type == "tool")
    return {"said": said, "ending": report(state).reason or "completed", "unknown": len(ledger.unknown())}


async def main(server):
    client = Client(StdioTransport(sys.executable, [server, "effects"]), timeout=2, init_timeout=60)
    async with MCPAdapter(client) as adapter:
        tools = {tool.name: tool for tool in await adapter.list_tools()}
        calls = {
            **{name: call(tools[name]) for name in ("look", "put", "send")},
            **{name: call(tools[name], not_applied=ToolException) for name in ("refund", "refuse")},
            "ask, not accepted": call(tools["ask"], not_applied=ToolException),
            "ask": call(tools["ask"], not_applied=(ToolException, GraphInterrupt)),
        }
        found = dict(zip(calls, await asyncio.gather(*calls.values()), strict=True))
        print(json.dumps(found | {"crash": await call(tools["crash"], not_applied=ToolException)}))


if __name__ == "__main__":
    asyncio.run(main(str(Path(__file__).with_name("desk.py"))))
