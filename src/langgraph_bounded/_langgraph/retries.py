"""LangGraph's retry loop: which attempt it is at, and how it waits."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .private import fails_closed

_RETRY_MODULE = "langgraph.pregel._retry"


def failed_attempt(error: BaseException) -> tuple[str | None, int | None]:
    """The node and the attempt that a `retry_on` predicate is asked about, for the log.

    LangGraph passes only the error, but its retry loop is the frame that caught it. Both are `None` if someone else
    is asking.
    """
    frame = error.__traceback__ and error.__traceback__.tb_frame
    if frame and frame.f_globals.get("__name__") == _RETRY_MODULE:
        task, earlier = frame.f_locals.get("task"), frame.f_locals.get("attempts")
        if isinstance(earlier, int):
            return getattr(task, "name", None), earlier + 1
    return None, None


class _WithBackoff:
    """Stands in for `time` or `asyncio`, with another `sleep` for the retry loop. A node's timeout keeps its own."""

    def __init__(self, module: Any, sleep: Callable[[float], Any]) -> None:
        self._module, self._sleep = module, sleep

    def __getattr__(self, name: str) -> Any:
        if name == "sleep" and sys._getframe(1).f_code.co_name in ("run_with_retry", "arun_with_retry"):
            return self._sleep
        return getattr(self._module, name)


@fails_closed
def replace_backoff(sleep: Callable[[float], Any], asleep: Callable[[float], Any]) -> Callable[[], None]:
    """Make every `RetryPolicy` wait with these functions, until the returned function is called."""
    import langgraph.pregel  # noqa: F401

    names = vars(sys.modules[_RETRY_MODULE])
    real = {"time": names["time"], "asyncio": names["asyncio"]}
    names.update(time=_WithBackoff(real["time"], sleep), asyncio=_WithBackoff(real["asyncio"], asleep))
    return lambda: names.update(real)
