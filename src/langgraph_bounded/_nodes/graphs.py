"""`@bounded` around a compiled graph, whose loops only `with_budget` can see."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from langgraph.pregel import Pregel

from .._any_graph.api import with_budget
from .._budget.budget import Budget, changed
from .._budget.tally import KEY
from .._engine.enforcer import Enforcer
from .._engine.scope import scopes_around
from .._engine.trial import note_attempts, note_would_stop
from .._errors import BudgetExceeded
from .._shared.fields import field_of
from .._shared.wrapping import Around


def held(node: Any) -> Any:
    """A compiled graph under the loop limits of the `@bounded` that calls it. Any other node is left as it is."""
    return with_budget(node, _budget_of_caller) if isinstance(node, Pregel) else node


def _budget_of_caller(state: Any) -> Budget:
    budget = next(scope.budget for scope in scopes_around() if isinstance(scope, Enforcer) and scope.holds_graph)
    return changed(budget, lambda each: replace(each, deadline=None, tokens=None, cost=None, quotas=()))


class HeldGraphCall(Around):
    """Calls what `held` gave inside `enforcer`, and turns its stop into that enforcer's refusal."""

    def __init__(self, enforcer: Enforcer, graph: Pregel[Any, Any, Any, Any]) -> None:
        super().__init__(enforcer)
        self._enforcer, self._shows_tally = enforcer, KEY in graph.channels
        enforcer.holds_graph = True

    def returned(self, result: Any) -> Any:
        tally = field_of(result, KEY) or {}
        note_attempts(self._enforcer.account, tally.get("longest_loop", 1))
        if would_stop := tally.get("would_stop"):
            note_would_stop(self._enforcer.account, would_stop[1])
        if (stop := tally.get("stop")) and "net" in stop and stop["outcome"] == "limit_reached":
            raise self._enforcer.refuse(stop["reason"], stop["detail"])
        if isinstance(result, dict) and not self._shows_tally:
            result.pop(KEY, None)
        return result

    def raised(self, error: BaseException) -> Any:
        """An `@entrypoint` raises at its stop."""
        if isinstance(error, BudgetExceeded) and error._enforcer is None and error.report.outcome == "limit_reached":
            raise self._enforcer.refuse(error.report.reason or "attempts", error.report.detail) from None
        raise error
