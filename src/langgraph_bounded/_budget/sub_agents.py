"""The meter around tool calls, which also sees the rounds and tool calls of the sub-agents in them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import limits
from .meter import Meter


class ToolMeter(Meter):
    """With a budget, it holds each sub-agent to that budget's `attempts` and `tool_calls` as well."""

    ignore_agent = False

    def _sub_agent_node(self, metadata: Mapping[str, Any] | None) -> str | None:
        """The node of a nested graph that a callback comes from."""
        namespace: str = (metadata or {}).get("langgraph_checkpoint_ns", "")
        if not namespace or (self.task and namespace.endswith(self.task.id)):
            return None
        return namespace.rpartition(":")[0]

    def admit_model_call(self, metadata: Mapping[str, Any]) -> None:
        super().admit_model_call(metadata)
        if not (self.budget and self.budget.attempts and (node := self._sub_agent_node(metadata))):
            return
        with self.account.run.lock:
            # In the account, so that an approval inside the sub-agent does not refill it.
            rounds = self.account.held = self.account.held or {}
            last_step, count = rounds.get(node, (None, 0))
            count += last_step != metadata["langgraph_step"]
            rounds[node] = [metadata["langgraph_step"], count]
        if count > self.budget.attempts:
            raise self.refuse("attempts")

    def on_tool_start(self, serialized: Any, input_str: str, **kwargs: Any) -> None:
        if self._sub_agent_node(kwargs.get("metadata")):
            with self.account.run.lock:
                if self.budget and (reason := limits.batch_reason(self.budget, self.account.used(), 1)):
                    raise self.refuse(reason)
                self.account.add({"tool_calls": 1})
