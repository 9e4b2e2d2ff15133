"""Where a LangChain tool keeps the user's code."""

from __future__ import annotations

from typing import Any

from .private import fails_closed


@fails_closed
def functions_of_tool(tool: Any) -> list[Any]:
    """The functions that `@tool` was given, and the methods in which a subclass of `BaseTool` does its work."""
    given = [getattr(tool, name, None) for name in ("func", "coroutine")]
    return [*filter(None, given), *(getattr(method, "__func__", method) for method in (tool._run, tool._arun))]
