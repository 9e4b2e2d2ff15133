"""The calls of a graph's `ToolNode`s, which `with_budget` makes as `tool_node` does."""

from __future__ import annotations

from typing import Any

from langchain_core.messages import ToolMessage

from .._engine.roles import AGENT_KEY
from .._engine.scope import scopes_around
from .._engine.tool_call import ToolCall
from .._engine.wiring import bounded_loops
from .._errors import BudgetExceeded
from .._history.calls import CUT_SHORT, error_answer
from .graph_run import Caller, caller_among


class HeldToolCall(ToolCall):
    def __init__(self, request: Any) -> None:
        caller = caller_among(scopes_around())
        assert caller
        self._caller: Caller = caller
        super().__init__(caller.task, caller.account, request)

    def returned(self, result: Any) -> Any:
        """A `ToolNode` that is cut short returns nothing, so each result is kept for the closing."""
        if isinstance(result := super().returned(result), ToolMessage):
            self._caller.graph.early_results[result.tool_call_id] = result
        return result

    def raised(self, error: BaseException) -> Any:
        """A refusal ends this call alone, so that the others can finish with what their sub-agents have found."""
        if isinstance(error, BudgetExceeded) and self._caller.graph.stopped_net() and not self._unknown_writes:
            return error_answer(self._call, CUT_SHORT)
        return super().raised(error)

    def stop_run(self, write: str) -> None:
        """A graph that has a router or the middleware closes its own run. Any other is closed by its gate."""
        graph = self._caller.graph
        if not graph.nets or bounded_loops(graph.invocation) or graph.invocation.has_channel(AGENT_KEY):
            super().stop_run(write)
        else:
            graph.nets[-1].fail("write_unknown", write)
