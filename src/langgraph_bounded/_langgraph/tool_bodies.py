"""The functions that do a LangChain tool's work, inside its validation and its error handling."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .private import fails_closed

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool


def with_bodies_wrapped(tool: BaseTool, wrap: Callable[[Any], Any]) -> BaseTool:
    """A copy of `tool` in which each call, sync or async, passes through exactly one function made by `wrap`."""
    twin = tool.model_copy()
    # Methods stay bound to the original, so an `_arun` that calls `self._run` does not meet a second wrapper.
    vars(twin).update({name: wrap(body) for name, body in bodies_of(tool).items()})
    return twin


def noting_handled_errors(tool: BaseTool, note: Callable[[Exception], None]) -> BaseTool:
    """A copy of `tool` that shows `note` each error that its `handle_tool_error` turns into a message."""
    handling = tool.handle_tool_error

    def handle(error: Any) -> Any:
        note(error)
        if callable(handling):
            return handling(error)
        return handling if isinstance(handling, str) else next(iter(error.args), "Tool execution error")

    twin = with_bodies_wrapped(tool, lambda body: body)
    vars(twin)["handle_tool_error"] = handle
    return twin


@fails_closed
def bodies_of(tool: BaseTool) -> dict[str, Any]:
    """The functions, by the name of the tool's attribute that holds each."""
    from langchain_core.tools import BaseTool, StructuredTool, Tool  # These are slow to import.

    kind = type(tool)
    if any(kind._run is stock._run and kind._arun is stock._arun for stock in (StructuredTool, Tool)):
        names = [name for name in ("func", "coroutine") if getattr(tool, name)]
    else:
        # The stock `_arun` calls `_run`, whose wrapper is then enough.
        names = ["_run"] if kind._arun is BaseTool._arun else ["_run", "_arun"]
    return {name: getattr(tool, name) for name in names}


@fails_closed
def functions_of_tool(tool: Any) -> list[Any]:
    """The functions that `@tool` was given, and the methods in which a subclass of `BaseTool` does its work."""
    given = [getattr(tool, name, None) for name in ("func", "coroutine")]
    return [*filter(None, given), *(getattr(method, "__func__", method) for method in (tool._run, tool._arun))]
