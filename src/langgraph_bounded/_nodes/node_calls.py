"""One call of a metered node: what is stored when it ends, and what it returns when `@bounded` skips it."""

from __future__ import annotations

from typing import Any

from langgraph.types import Command

from .._budget.labels import label_for
from .._engine import resume
from .._engine.enforcer import Enforcer
from .._engine.roles import roles_of
from .._engine.scope import Scope
from .._history.calls import CUT_SHORT, NOT_RUN, error_answer, last_batch
from .._history.unfinished import answers_to_unparsed
from .._langgraph.nodes import function_of
from .._langgraph.tool_nodes import tool_calls_given
from .._shared.wrapping import Around


class MeteredCall(Around):
    """One call of `wrapper`, the function or Runnable that a decorator made."""

    def __init__(self, scope: Scope, wrapper: object) -> None:
        super().__init__(scope)
        self._scope, self._wrapper = scope, wrapper

    def returned(self, result: Any) -> Any:
        account = self._scope.account
        # A decorator or function around the wrapper could still fail, and then the task must run again.
        if account.run.invocation.is_checkpointed:
            node = account.run.invocation.node(account.node)
            if self._wrapper is node or self._wrapper is function_of(node):
                resume.save(account, self._scope.task)
        return result


class SkippableCall(MeteredCall):
    """One call under `when_spent="skip"`. A refusal becomes the least update that lets the graph go on."""

    def __init__(self, enforcer: Enforcer, wrapper: object, node: object, state: Any) -> None:
        super().__init__(enforcer, wrapper)
        self._enforcer, self._node, self._state = enforcer, node, state

    def raised(self, error: BaseException) -> Any:
        if not self._enforcer.has_raised(error):
            raise error
        return self.returned(self._way_out() or self._answers())

    def _way_out(self) -> Command[Any] | None:
        """The `on_exhausted` of a `@bounded_command`, which does not get to choose it when it is skipped."""
        routing, account = roles_of(self._node).routing, self._scope.account
        label = label_for(routing.on_exhausted, account.stop["reason"]) if routing and account.stop else None
        return Command(goto=label) if isinstance(label, str) and label in account.run.invocation.node_names else None

    def _answers(self) -> dict[str, Any] | None:
        """Errors for the calls of a tool node. Its edge leads to the model, which must not get them unanswered."""
        if not (given := tool_calls_given(self._node, self._state)):
            return None
        key, calls = given
        text = CUT_SHORT if self._enforcer.has_started else NOT_RUN
        batch = last_batch(self._state, key)
        answers = [error_answer(call, text, batch.reply if batch else None) for call in calls]
        return {key: answers + answers_to_unparsed(self._state, key)}
