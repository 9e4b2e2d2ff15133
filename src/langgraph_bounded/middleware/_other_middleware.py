"""Holds other middleware to the quotas. Its hooks, and its wrappers around ours, run outside our scopes.

Without this, a tenant with nothing left could still spend on a summary or a choice of tools with each message.
"""

from __future__ import annotations

from functools import cached_property, partial
from itertools import takewhile
from typing import Any

from langchain.agents.middleware import ExtendedModelResponse, ModelRequest
from langchain_core.runnables import Runnable, RunnableConfig

from .._budget.budget import Budget
from .._budget.limits import QUOTA_REASONS
from .._engine import resume
from .._engine.channel import current
from .._engine.enforcer import Enforcer
from .._engine.quotas import HeldQuotas, allowances_of
from .._engine.scope import Scope, scopes_around
from .._engine.state import budget_for
from .._engine.stopping import limit_stop, mark_stopped
from .._langgraph.agents import MODEL_NODE, TOOLS_NODE, wrap_nodes
from .._langgraph.invocation import Invocation
from .._shared.wrapping import Around
from ._model_step import ModelStep, Settings


class _Refused(BaseException):
    """Ends the node that made a refused call. It is no `Exception`, which the middleware might retry or swallow."""


class _NodeScope(Scope):
    """Around one whole node of the agent."""

    shares_run = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(*current("BoundedMiddleware"))
        self._source = settings.budget
        self._refusal = _Refused()

    def held_quotas(self) -> HeldQuotas | None:
        inside = takewhile(lambda scope: scope is not self, scopes_around())
        is_held_inside = any(isinstance(scope, Enforcer) and scope.account is self.account for scope in inside)
        return None if is_held_inside else self._held_quotas

    @cached_property
    def _held_quotas(self) -> HeldQuotas | None:
        """The budget function is asked only once other middleware spends something."""
        budget = budget_for(self._source, self.task)
        allowances = allowances_of(self.task, self.account, budget)
        return HeldQuotas(budget, allowances, self._refuse if self._may_refuse() else None) if allowances else None

    def _may_refuse(self) -> bool:
        """What follows a reply may be its safety check, so it is skipped only if that reply is a quota's notice."""
        if self.account.node.endswith(("after_model", "after_agent")):
            return self.account.report().reason in QUOTA_REASONS
        return self.account.node != TOOLS_NODE

    def _refuse(self, reason: str, detail: str) -> BaseException:
        mark_stopped(self.task, self.account, limit_stop(reason, detail))
        return self._refusal

    def has_raised(self, error: BaseException) -> bool:
        if isinstance(error, BaseExceptionGroup):
            return all(map(self.has_raised, error.exceptions))
        return error is self._refusal


class _NodeCall(Around):
    """A refusal skips a hook, and the model's node then closes the run."""

    def __init__(self, settings: Settings, state: Any) -> None:
        super().__init__(scope := _NodeScope(settings))
        self._scope, self._settings, self._state = scope, settings, state

    def returned(self, result: Any) -> Any:
        if self._scope.account.node == TOOLS_NODE:  # The counts of its tools must outlive a crash in a sibling.
            resume.save(self._scope.account, self._scope.task)
        return result

    def raised(self, error: BaseException) -> Any:
        if not self._scope.has_raised(error):
            raise error
        update = self._closing_update() if self._scope.account.node == MODEL_NODE else None
        resume.save(self._scope.account, self._scope.task)
        return update

    def _closing_update(self) -> dict[str, Any]:
        self._scope.account.parked_step = None
        no_model: Any = None  # A quota's stop has no wrap-up.
        request: ModelRequest[Any] = ModelRequest(model=no_model, messages=self._state["messages"], state=self._state)
        step = ModelStep(self._settings._replace(ask=False, warn_at=None), request)
        step.begin()
        if step.wants_reply:
            step.judge(None)
        result = step.result()
        response = result.model_response if isinstance(result, ExtendedModelResponse) else result
        earlier_answer = {"structured_response": None} if "structured_response" in self._state else {}
        return {"messages": response.result, **earlier_answer}


class _HeldNode(Runnable[Any, Any]):
    def __init__(self, settings: Settings, node: Runnable[Any, Any]) -> None:
        self._settings, self._node = settings, node

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return _NodeCall(self._settings, input).call(self._node.invoke, input, config, **kwargs)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return await _NodeCall(self._settings, input).acall(self._node.ainvoke, input, config, **kwargs)


def hold_to_quotas(settings: Settings, agent: Invocation) -> None:
    """If the agent's budget may have quotas or `tools`, run each node of this invocation inside a scope."""
    if not isinstance(settings.budget, Budget) or settings.budget.quotas or settings.budget.tools:
        wrap_nodes(agent, partial(_HeldNode, settings))
