"""Gets around each run of a LangChain tool. A callback can refuse one, but cannot answer for it or cut it short."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from .private import fails_closed

_installing = threading.Lock()


class ToolRuns:
    """Wraps `BaseTool.run` and `arun`, by which a `ToolNode`, a sub-agent and a node's own code all run a tool."""

    is_intercepted = False
    maker_for: Callable[[Any, dict[str, Any]], Any]
    """Given the tool and the keywords of its run: what makes that run with `call` or `acall`, or `None`."""

    @classmethod
    def intercept(cls) -> None:
        """Begin, for the rest of the process. A program that can have no `ToolLimit` never gets here."""
        with _installing:
            if not cls.is_intercepted:
                _wrap_runs()
                cls.is_intercepted = True


@fails_closed
def _wrap_runs() -> None:
    from langchain_core.tools import BaseTool  # It is slow to import.

    plain_run, plain_arun = BaseTool.run, BaseTool.arun

    @functools.wraps(plain_run)
    def run(tool: Any, *args: Any, **options: Any) -> Any:
        if maker := ToolRuns.maker_for(tool, options):
            return maker.call(plain_run, *args, **options)
        return plain_run(tool, *args, **options)

    @functools.wraps(plain_arun)
    async def arun(tool: Any, *args: Any, **options: Any) -> Any:
        if maker := ToolRuns.maker_for(tool, options):
            return await maker.acall(plain_arun, *args, **options)
        return await plain_arun(tool, *args, **options)

    BaseTool.run, BaseTool.arun = run, arun  # type: ignore[method-assign,assignment]
