"""A real MCP server over stdio. Each effect is a line in the file that its argument names."""

import asyncio
import os
import sys

from fastmcp import Context, FastMCP
from fastmcp.exceptions import ToolError
from mcp.types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult

server = FastMCP("desk")
effects = []


def note(effect):
    effects.append(effect)
    with open(sys.argv[1], "a") as file:
        print(effect, file=file)


def add_tool_whose_first_call_hangs(name, **hints):
    @server.tool(name=name, annotations=hints or None)
    async def work(order_id: str) -> str:
        """Do it."""
        note(name)
        await asyncio.sleep(60 if effects.count(name) == 1 else 0)
        return "done"


@server.tool
def refuse(order_id: str) -> str:
    """Refuse."""
    raise ToolError("That needs a manager.")


@server.tool
def crash(order_id: str) -> str:
    """Write, and die."""
    note("crash")
    os._exit(1)


@server.tool
def ask(order_id: str, context: Context) -> str | InputRequiredResult:
    """Ask, and then write."""
    if not context.input_responses:
        form = ElicitRequestFormParams(message="Sure?", requested_schema={"type": "object", "properties": {}})
        return InputRequiredResult(input_requests={"sure": ElicitRequest(params=form)})
    note("ask")
    return "done"


if __name__ == "__main__":
    add_tool_whose_first_call_hangs("look", readOnlyHint=True)
    add_tool_whose_first_call_hangs("put", idempotentHint=True)
    add_tool_whose_first_call_hangs("send", readOnlyHint=False)
    add_tool_whose_first_call_hangs("refund")
    server.run(show_banner=False, log_level="CRITICAL")
