"""`TransientRetryMiddleware`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain.agents.middleware.types import ToolCallRequest

from .._retry.failure import Rule
from .._retry.loop import RetryLoop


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

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Any]) -> Any:
        return self._loop.call("model", lambda: handler(request))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return await self._loop.acall("model", lambda: handler(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Any]) -> Any:
        return self._loop.call(request.tool_call["name"], lambda: handler(request))

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return await self._loop.acall(request.tool_call["name"], lambda: handler(request))
