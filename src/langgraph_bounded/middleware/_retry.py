"""`TransientRetryMiddleware`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain.agents.middleware.types import ToolCallRequest

from .. import _run
from .._budget.channel import account_of
from .._langgraph import current_task
from .._retry.failure import Rule
from .._retry.loop import RetryLoop


@contextmanager
def _deadline_in_view() -> Iterator[None]:
    """Let the retry loop see the deadline of a `BoundedMiddleware` that comes after this one."""
    task, outer = current_task(), _run.time_left.get()
    account = account_of(task) if task else None

    def seconds_left() -> float | None:
        read = (account and account.seconds_left) or outer
        return read() if read else None

    token = _run.time_left.set(seconds_left)
    try:
        yield
    finally:
        _run.time_left.reset(token)


class TransientRetryMiddleware(AgentMiddleware[Any, Any, Any]):
    """Retry an agent's model and tool calls on transient errors, inside its budget.

    It waits as long as the server asks, and gives up at once when that would pass the deadline. It re-raises
    the last error. A tool with a side effect needs `@idempotent`, or a retry may repeat the effect.

    The arguments are those of `retrying`.
    """

    def __init__(
        self,
        *,
        max_attempts: int = 3,
        rules: Iterable[Rule] = (),
        initial_interval: float = 0.5,
        backoff_factor: float = 2.0,
        max_interval: float = 128.0,
        jitter: bool = True,
        max_retry_after: float = 120.0,
    ) -> None:
        self._loop = RetryLoop(
            max_attempts=max_attempts,
            rules=rules,
            initial_interval=initial_interval,
            backoff_factor=backoff_factor,
            max_interval=max_interval,
            jitter=jitter,
            max_retry_after=max_retry_after,
        )

    def _call(self, name: str, handler: Callable[[Any], Any], request: object) -> Any:
        with _deadline_in_view():
            return self._loop.call(name, lambda: handler(request))

    async def _acall(self, name: str, handler: Callable[[Any], Awaitable[Any]], request: object) -> Any:
        with _deadline_in_view():
            return await self._loop.acall(name, lambda: handler(request))

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Any]) -> Any:
        return self._call("model", handler, request)

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        return await self._acall("model", handler, request)

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Any]) -> Any:
        return self._call(request.tool_call["name"], handler, request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]
    ) -> Any:
        return await self._acall(request.tool_call["name"], handler, request)
