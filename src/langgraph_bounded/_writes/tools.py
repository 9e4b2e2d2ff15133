"""Guards a ready tool, inside its validation and outside its error handling."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from langchain_core.tools import BaseTool, StructuredTool, Tool
from langchain_core.tools.base import get_all_basemodel_annotations


def guarded_tool(tool: object, guard: Callable[[Any, Mapping[str, Any]], Any]) -> BaseTool:
    if not isinstance(tool, BaseTool):
        raise TypeError(
            f"@idempotent guards a function or a tool, not a {type(tool).__name__}. Guard a function that invokes it."
        )
    kind, schema = type(tool), tool.args_schema
    hints: Mapping[str, Any]
    if isinstance(schema, dict):
        hints = dict.fromkeys(schema.get("properties", ()), Any)
    else:
        hints = get_all_basemodel_annotations(schema) if schema else {}
    if any(kind._run is stock._run and kind._arun is stock._arun for stock in (StructuredTool, Tool)):
        bodies = [name for name in ("func", "coroutine") if getattr(tool, name)]
    else:
        # The stock `_arun` calls `_run`, which is guarded already.
        bodies = ["_run"] if kind._arun is BaseTool._arun else ["_run", "_arun"]
    twin = tool.model_copy()
    # Methods stay bound to the original, so an `_arun` that calls `self._run` does not meet its own guard.
    vars(twin).update({name: guard(getattr(tool, name), hints) for name in bodies})
    return twin
