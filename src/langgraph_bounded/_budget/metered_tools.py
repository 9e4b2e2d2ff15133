"""The class behind `tool_node`. Apart from it, because `langgraph.prebuilt` is slow to import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.prebuilt import ToolNode

from . import history
from .meter import current_meter, task_and_account
from .sub_agents import ToolMeter
from .tool_calls import ToolCallGuard
from .wrapping import acall_within, call_within


def _guard(request: Any) -> ToolCallGuard:
    meter = current_meter.get()
    assert meter
    skipping = [around for around in meter.chain() if around.skips and around.account is meter.account]
    return ToolCallGuard(
        meter.task,
        meter.account,
        request.tool_call,
        lambda error: any(m.refused_with(error) for m in skipping),
    )


def _execute(request: Any, execute: Any) -> Any:
    return execute(request)


class _ToolsMeter(ToolMeter):
    """One run of the node."""

    def __init__(self, node: ToolNode, state: Any, key: str) -> None:
        super().__init__(*task_and_account("tool_node"), node=node, is_proof=False)
        self._state, self._key = state, key

    def after(self, result: Any) -> Any:
        if not (answers := history.answers_to_unparsed(self._state, self._key)):
            return result
        if isinstance(result, dict):
            return result | {self._key: [*result[self._key], *answers]}
        return [*result, {self._key: answers}]


class MeteredToolNode(ToolNode):
    def __init__(self, tools: Sequence[Any], **kwargs: Any) -> None:
        own, aown = kwargs.pop("wrap_tool_call", None), kwargs.pop("awrap_tool_call", None)

        def wrap(request: Any, execute: Any) -> Any:
            return call_within(_guard(request), own or _execute, request, execute)

        async def awrap(request: Any, execute: Any) -> Any:
            return await acall_within(_guard(request), aown or _execute, request, execute)

        # Given only a sync wrapper, ToolNode uses it for async runs too.
        super().__init__(tools, wrap_tool_call=wrap, awrap_tool_call=None if own and not aown else awrap, **kwargs)
        self._history_key: str = kwargs.get("messages_key", "messages")

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return call_within(_ToolsMeter(self, input, self._history_key), super().invoke, input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        meter = _ToolsMeter(self, input, self._history_key)
        return await acall_within(meter, super().ainvoke, input, config, **kwargs)
