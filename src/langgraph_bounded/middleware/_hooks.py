"""What other middleware add to an agent's run: the steps of their hooks, and their own model calls."""

from __future__ import annotations

from typing import Any, Self
from uuid import UUID

from langgraph.channels import LastValue

from .. import _langgraph
from .._budget.channel import account_of
from .._budget.marks import AGENT_KEY
from .._budget.meter import Meter, ModelListener, current_meter
from .._langgraph import Invocation


def count_hooks(invocation: Invocation, *hooks: str) -> int:
    return sum(name.endswith(hooks) for name in invocation.node_names)


class _HookListener(ModelListener):
    """Meters the model calls that other middleware make outside ours: a summary, or a choice of tools."""

    def __init__(self) -> None:
        self._meters: dict[UUID, Meter] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any) -> None:
        task, around = _langgraph.current_task(), current_meter.get()
        channel = task.channels.get(AGENT_KEY) if task else None
        if not (task and isinstance(channel, AgentChannel) and channel.listener is self):
            return
        if (account := account_of(task)) and not (around and around.account is account):
            meter = self._meters[run_id] = Meter(task, account)
            meter.follow(serialized, messages[0], run_id, kwargs.get("metadata"))

    def on_llm_new_token(self, token: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if meter := self._meters.get(run_id):
            meter.on_llm_new_token(token, run_id=run_id, **kwargs)

    def on_llm_end(self, response: Any, *, run_id: UUID, **kwargs: Any) -> None:
        if meter := self._meters.pop(run_id, None):
            meter.on_llm_end(response, run_id=run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **kwargs: Any) -> None:
        if meter := self._meters.pop(run_id, None):
            meter.on_llm_error(error, run_id=run_id, **kwargs)


class AgentChannel(LastValue[Any]):
    """Never holds a value. It is opened before the agent's first step, which no hook is without adding one."""

    listener: _HookListener | None = None

    def from_checkpoint(self, checkpoint: Any) -> Self:
        channel = super().from_checkpoint(checkpoint)
        if invocation := _langgraph.opening_invocation():
            channel.listener = _HookListener()
            invocation.listen(channel.listener)
        return channel
