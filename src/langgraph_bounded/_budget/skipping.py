"""A node that `@bounded` skips. It makes no update of its own, but must not leave the graph broken."""

from __future__ import annotations

from typing import Any

from langgraph.types import Command

from .._langgraph import Task, tool_calls_given
from . import history, marks
from .budget import Budget
from .meter import Meter
from .run import Account


class SkippingMeter(Meter):
    """One call of `skipped`, the node under the decorator, with the input `state`."""

    def __init__(
        self, task: Task | None, account: Account, budget: Budget, skipped: object, state: Any, **options: Any
    ) -> None:
        super().__init__(task, account, budget, skips=True, **options)
        self._skipped, self._state = skipped, state
        self._has_started = False

    def before(self) -> None:
        super().before()
        self._has_started = True

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if is_skipped := super().__exit__(kind, error, traceback):
            self.fallback = self._way_out() or self._answers()
        return is_skipped

    def _way_out(self) -> Command[Any] | None:
        """Under this decorator, `@bounded_command` does not get to choose `on_exhausted`."""
        routing, stop, invocation = marks.routing_of(self._skipped), self.account.stop, self.account.run.invocation
        label = routing.exhausted_label(stop["reason"]) if routing and stop else None
        return Command(goto=label) if invocation and label in invocation.node_names else None

    def _answers(self) -> dict[str, Any] | None:
        """A tool node's edge leads to the model, which would be sent calls without results."""
        if not (given := tool_calls_given(self._skipped, self._state)):
            return None
        key, calls = given
        text = history.CUT_SHORT if self._has_started else history.NOT_RUN
        answers = [history.error_answer(call, text) for call in calls]
        return {key: answers + history.answers_to_unparsed(self._state, key)}
