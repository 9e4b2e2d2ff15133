"""`TransientRetryMiddleware`."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest
from langchain.agents.middleware.types import ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.types import RetryPolicy

from .._history.calls import error_answer
from .._langgraph.tool_bodies import bodies_of, noting_handled_errors
from .._retry.classifier import classify
from .._retry.facts import dig
from .._retry.failure import Rule
from .._retry.loop import RetryLoop
from .._retry.sub_agents import SubAgentWatch

_MAX_ERROR_TEXT = 500
# Clients quote the URL in their errors, and these parts of it may hold a password or a key.
_SECRETS_IN_URL = re.compile(r"(?<=://)[^\s/]*@|\?[^\s=]+=\S*")


class TransientRetryMiddleware(AgentMiddleware[Any, Any, Any]):
    """Retry an agent's model calls, and the tool calls that are safe to repeat, on transient errors.

    A tool is safe to repeat if it is named in `tools`, if it is guarded by `@idempotent`, or if its MCP annotations
    call it read-only or idempotent. Another tool's transient error goes back to the model, which is told that the
    call may have taken effect.

    It waits as long as the server asks, and gives up at once when that would pass the deadline. It then re-raises the
    last error.

    Args:
        tools: The names of more tools that are safe to repeat. `True` stands for all, except a call in which a
            sub-agent has run a tool, since that would start from the beginning. `False` leaves tool calls alone.

    The other arguments are those of `retrying`.

    Example:
        ```python
        agent = create_agent(model, [search, send_mail], middleware=[TransientRetryMiddleware(tools=["search"])])
        ```
    """

    def __init__(
        self,
        *,
        tools: bool | Iterable[str] = (),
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
        backoff = RetryPolicy(initial_interval, backoff_factor, max_interval, max_attempts, jitter)
        self._loop = RetryLoop(backoff, rules, max_retry_after)

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Any]) -> Any:
        return self._loop.call("model", lambda: handler(request))

    async def awrap_model_call(self, request: ModelRequest[Any], handler: Callable[[Any], Awaitable[Any]]) -> Any:
        return await self._loop.acall("model", lambda: handler(request))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Any]) -> Any:
        if self._retried is False:
            return handler(request)
        call = _ToolCall(request, self._retried, self._loop.rules)
        try:
            with call.watch:
                return self._loop.call(call.name, lambda: call.checked(handler(call.request)), call.objection)
        except Exception as error:
            return call.answer_or_raise(error)

    async def awrap_tool_call(self, request: ToolCallRequest, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        if self._retried is False:
            return await handler(request)
        call = _ToolCall(request, self._retried, self._loop.rules)

        async def attempt() -> Any:
            return call.checked(await handler(call.request))

        try:
            with call.watch:
                return await self._loop.acall(call.name, attempt, call.objection)
        except Exception as error:
            return call.answer_or_raise(error)


class _ToolCall:
    """One tool call over all of its attempts: whether it may run again, and what the model is told if not."""

    def __init__(self, request: ToolCallRequest, retried: bool | frozenset[str], rules: tuple[Rule, ...]) -> None:
        self.name = request.tool_call["name"]
        self.watch = SubAgentWatch(self.name)
        self._retried, self._rules, self._tool = retried, rules, request.tool
        # A tool may turn its own error into a message, as those of `langchain.mcp` do with a timeout.
        self._handled: list[Exception] = []
        self._own_answer: tuple[Exception, ToolMessage] | None = None
        if request.tool and request.tool.handle_tool_error:
            request = request.override(tool=noting_handled_errors(request.tool, self._handled.append))
        self.request = request

    def checked(self, result: Any) -> Any:
        """Return an attempt's result, or raise the error that the tool has turned into it."""
        error = self._handled[-1] if self._handled else None
        self._handled.clear()
        if error is not None and isinstance(result, ToolMessage) and result.status == "error":
            self._own_answer = error, result
            raise error
        return result

    def objection(self, error: BaseException) -> str | None:
        """Why the call must not run again, as a word for the log."""
        if not isinstance(self._retried, bool) and self.name in self._retried:
            return None
        if self.watch.tools_run() or self.watch.may_have_missed_tools(error):
            return "sub_agent"
        return None if self._retried is True or _is_safe_to_repeat(self._tool) else "tools"

    def answer_or_raise(self, error: Exception) -> ToolMessage:
        """The end of a call whose last attempt raised `error`."""
        own = self._own_answer[1] if self._own_answer and self._own_answer[0] is error else None
        objection = classify(error, self._rules).transient and self.objection(error)
        if not objection:
            if own is None:
                raise error
            return own
        why = "it is not known to be safe to repeat"
        if objection == "sub_agent":
            ran = ", ".join(self.watch.tools_run())
            why = f"it had already run these tools: {ran}" if ran else "it may already have run tools"
        text = _SECRETS_IN_URL.sub("", str(error)[: 10 * _MAX_ERROR_TEXT])[:_MAX_ERROR_TEXT]
        return error_answer(
            self.request.tool_call,
            f"{own.text if own else f'Error: {type(error).__name__}: {text}'}\n"
            f"The call was not retried, because {why}. It may have taken effect, so check before you repeat it.",
        )


def _is_safe_to_repeat(tool: BaseTool | None) -> bool:
    if tool is None:
        return False
    # `langchain.mcp` nests the annotations and spells them in snake case. langchain-mcp-adapters does neither.
    annotations = dig(tool.metadata, "mcp", "tool", "annotations") or tool.metadata
    hints = ("read_only_hint", "idempotent_hint", "readOnlyHint", "idempotentHint")
    is_guarded = all(hasattr(body, "_bounded_guards") for body in bodies_of(tool).values())
    return is_guarded or any(dig(annotations, hint) is True for hint in hints)


def _tool_names(tools: object) -> frozenset[str]:
    names = list(tools) if isinstance(tools, Iterable) and not isinstance(tools, str) else [tools]
    if not all(isinstance(name, str) for name in names):
        raise TypeError('tools must be True, False or the names of tools, as in tools=["search", my_tool.name].')
    stripped = frozenset(str(name).strip() for name in names)
    if "" in stripped:
        raise ValueError("tools holds an empty name.")
    return stripped
