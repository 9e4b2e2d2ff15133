"""A real MCP server over stdio. Each call is a line in the file that its argument names, and a first call hangs."""

import asyncio
import sys
from pathlib import Path

from mcp.server.fastmcp import FastMCP
from mcp.types import ToolAnnotations

server = FastMCP("desk", log_level="CRITICAL")


def add_tool(name, **hints):
    @server.tool(name, annotations=ToolAnnotations(**hints) if hints else None)
    async def work(to: str) -> str:
        """Do it."""
        with Path(sys.argv[1]).open("a") as calls:  # noqa: ASYNC230
            print(name, file=calls)
        called.append(name)
        await asyncio.sleep(60 if called.count(name) == 1 else 0)
        return "done"


if __name__ == "__main__":
    called = []
    add_tool("look", readOnlyHint=True)
    add_tool("put", readOnlyHint=False, idempotentHint=True)
    add_tool("send", readOnlyHint=False, idempotentHint=False, destructiveHint=False)
    add_tool("plain")
    server.run()
