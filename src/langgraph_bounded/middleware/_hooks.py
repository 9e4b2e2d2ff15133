"""What other middleware add to an agent's run: the steps of their hooks, and their own model calls."""

from __future__ import annotations

import functools
from collections import Counter
from typing import Any, NamedTuple, Self
from uuid import UUID

from langgraph.channels import LastValue

from .. import _langgraph
from .._budget.channel import account_of
from .._budget.marks import AGENT_KEY
from .._budget.meter import Meter, ModelListener, current_meter
from .._langgraph import Task


class HookSteps(NamedTuple):
    each_round: int
    after_the_model: int
    """On the way out."""


@functools.lru_cache(maxsize=64)
def hook_steps(nodes: tuple[str, ...]) -> HookSteps:
    hooks = Counter(name.rpartition(".")[2] for name in nodes)
    return HookSteps(hooks["before_model"] + hooks["after_model"], hooks["after_model"] + hooks["after_agent"])


class _HookListener(ModelListener):
    """Meters the model calls that other middleware make outside ours: a summary, or a choice of tools."""

    def __init__(self) -> None:
        self._meters: dict[UUID, Meter] = {}

    def _is_ours(self, task: Task | None) -> bool:
        return getattr(task and task.channels.get(AGENT_KEY), "listener", None) is self

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **kwargs: Any) -> None:
        around = current_meter.get()
        if around and self._is_ours(around.task):
            return
        task = _langgraph.current_task()
        if task and self._is_ours(task) and (account := account_of(task)):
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
        # A handler that hears the whole run slows every step, so it is left out where there is nothing to hear.
        if (invocation := _langgraph.opening_invocation()) and not _langgraph.has_one_middleware(invocation):
            channel.listener = _HookListener()
            invocation.listen(channel.listener)
        return channel
