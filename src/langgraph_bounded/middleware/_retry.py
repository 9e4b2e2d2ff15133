"""`TransientRetryMiddleware`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain.agents.middleware.types import ToolCallRequest
from langchain_core.messages import ToolMessage

from .._history.calls import error_answer
from .._retry.classifier import classify
from .._retry.failure import Rule
from .._retry.loop import RetryLoop
from .._retry.sub_agents import SubAgentWatch

_MAX_ERROR_TEXT = 500


class TransientRetryMiddleware(AgentMiddleware[Any, Any, Any]):
    """Retry an agent's model and tool calls on transient errors, inside its budget.

    It waits as long as the server asks, and gives up at once when that would pass the deadline. It re-raises
    the last error. A tool with a side effect needs `@idempotent`, or a retry may repeat the effect.

    A tool call in which a sub-agent ran a tool is not run again, since the sub-agent would start from the
    beginning. Its transient error goes back to the model. Name the tool in `tools` to retry it all the same.

    Args:
        tools: Which tools to retry: all (`True`), none (`False`), or those with these names.

    The other arguments are those of `retrying`.

    Example:
        ```python
        agent = create_agent(model, [search, send_mail], middleware=[TransientRetryMiddleware(tools=["search"])])
        ```
    """

    def __init__(
        self,
        *,
        tools: bool | Iterable[str] = True,
        max_attempts: int = 3,
        rules: Iterable[Rule] = (),
        initial_interval: float = 0.5,
        backoff_factor: float = 2.0,
        max_interval: float = 128.0,
        jitter: bool = True,
        max_retry_after: float = 120.0,
    ) -> None:
        # `self.tools` is taken: there, LangChain looks for tools that a middleware adds to the agent.
        self._retried = tools if isinstance(tools, bool) else _tool_names(tools)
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
        if self._retried is False:
            return handler(request)
        name = request.tool_call["name"]
        with SubAgentWatch(name) as watch:
            try:
                return self._loop.call(name, lambda: handler(request), partial(self._objection, name, watch))
            except Exception as error:
                if answer := self._answer(request, error, watch):
                    return answer
                raise

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        if self._retried is False:
            return await handler(request)
        name = request.tool_call["name"]
        with SubAgentWatch(name) as watch:
            try:
                return await self._loop.acall(name, lambda: handler(request), partial(self._objection, name, watch))
            except Exception as error:
                if answer := self._answer(request, error, watch):
                    return answer
                raise

    def _is_named(self, name: str) -> bool:
        return not isinstance(self._retried, bool) and name in self._retried

    def _objection(self, name: str, watch: SubAgentWatch, error: BaseException) -> str | None:
        """Why this tool call must not run again, as a word for the log."""
        if self._is_named(name):
            return None
        if watch.tools_run() or watch.may_have_missed_tools(error):
            return "sub_agent"
        return None if self._retried is True else "tools"

    def _answer(self, request: ToolCallRequest, error: Exception, watch: SubAgentWatch) -> ToolMessage | None:
        """What to tell the model, if `error` is transient and came after a sub-agent's work."""
        call, tools_run = request.tool_call, watch.tools_run()
        if (
            self._objection(call["name"], watch, error) != "sub_agent"
            or not classify(error, self._loop.rules).transient
        ):
            return None
        what = f"had already run these tools: {', '.join(tools_run)}" if tools_run else "may already have run tools"
        return error_answer(
            call,
            f"Error: {type(error).__name__}: {str(error)[:_MAX_ERROR_TEXT]}\n"
            f"The call was not retried, because it {what}. "
            "Their work may have taken effect, and calling it again may repeat that work.",
        )


def _tool_names(tools: object) -> frozenset[str]:
    names = list(tools) if isinstance(tools, Iterable) and not isinstance(tools, str) else [tools]
    if not all(isinstance(name, str) for name in names):
        raise TypeError('tools must be True, False or the names of tools, as in tools=["search", my_tool.name].')
    stripped = frozenset(str(name).strip() for name in names)
    if "" in stripped:
        raise ValueError("tools holds an empty name.")
    return stripped
