"""The class behind `tool_node`. It is imported at first use, because `langgraph.prebuilt` is slow to import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.prebuilt import ToolNode

from .._engine.channel import current_or_unstored
from .._engine.scope import Scope, scopes_around
from .._engine.tool_call import ToolCall, refusal_if_cut_off
from .._history.unfinished import answers_to_unparsed
from .._shared.fields import field_of
from .node_calls import MeteredCall


class _ToolNodeCall(MeteredCall):
    """One call of the node, which also answers the calls that `ToolNode` passes over."""

    def __init__(self, node: ToolNode, state: Any, key: str) -> None:
        super().__init__(Scope(*current_or_unstored("tool_node")), node)
        self._state, self._key = state, key

    def returned(self, result: Any) -> Any:
        if answers := answers_to_unparsed(self._state, self._key):
            if isinstance(result, dict):
                result = result | {self._key: [*result[self._key], *answers]}
            else:
                result = [*result, {self._key: answers}]
        return super().returned(result)


def _execute(request: Any, execute: Any) -> Any:
    return execute(request)


class MeteredToolNode(ToolNode):
    """Runs the node in a scope, and each of its tool calls in a `ToolCall`."""

    def __init__(self, tools: Sequence[Any], **kwargs: Any) -> None:
        own, aown = kwargs.pop("wrap_tool_call", None), kwargs.pop("awrap_tool_call", None)

        def wrap(request: Any, execute: Any) -> Any:
            return self._refusal(request) or _tool_call(request).call(own or _execute, request, execute)

        async def awrap(request: Any, execute: Any) -> Any:
            return self._refusal(request) or await _tool_call(request).acall(aown or _execute, request, execute)

        # Given only a sync wrapper, ToolNode uses it for async runs too.
        super().__init__(tools, wrap_tool_call=wrap, awrap_tool_call=None if own and not aown else awrap, **kwargs)
        self._history_key: str = kwargs.get("messages_key", "messages")

    def _refusal(self, request: Any) -> Any:
        state, task = request.state, scopes_around()[0].task
        messages = state if isinstance(state, list) else field_of(state, self._history_key)
        if task and not (messages and hasattr(messages[-1], "content")):  # A `Send` may carry only the call.
            messages = task.read([self._history_key]).get(self._history_key)
        return refusal_if_cut_off(request.tool_call, messages or ())

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _ToolNodeCall(self, input, self._history_key).call(super().invoke, input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await _ToolNodeCall(self, input, self._history_key).acall(super().ainvoke, input, config, **kwargs)


def _tool_call(request: Any) -> ToolCall:
    of_node = scopes_around()[0]
    return ToolCall(of_node.task, of_node.account, request)
