"""`@bounded` around a compiled graph, whose loops only `with_budget` can see."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from langgraph.pregel import Pregel

from .._any_graph.api import with_budget
from .._budget.budget import Budget, changed
from .._budget.tally import KEY
from .._engine.enforcer import Enforcer, enforcers_of
from .._engine.scope import scopes_around
from .._engine.trial import note_attempts, note_would_stop
from .._errors import BudgetExceeded
from .._shared.fields import field_of
from .._shared.wrapping import Around, with_parts_changed, wrapped


def held(node: Any, mark: object) -> Any:
    """`node`, with each compiled graph that it is made of under the loop limits of the enforcer that has `mark`."""
    if isinstance(node, Pregel):
        graph = with_budget(node, lambda state: changed(_enforcer_with(mark).budget, _for_loops))
        return wrapped("@bounded", graph, lambda *_: _HeldGraphCall(_enforcer_with(mark), node))
    return with_parts_changed(node, partial(held, mark=mark))


def _enforcer_with(mark: object) -> Enforcer:
    return next(each for each in enforcers_of(scopes_around()) if each.mark is mark)


def _for_loops(budget: Budget) -> Budget:
    """The enforcer itself holds the rest."""
    return replace(budget, deadline=None, tokens=None, cost=None, quotas=())


class _HeldGraphCall(Around):
    """Turns the graph's stop into the enforcer's refusal."""

    def __init__(self, enforcer: Enforcer, graph: Pregel[Any, Any, Any, Any]) -> None:
        super().__init__(None)
        self._enforcer, self._shows_tally = enforcer, KEY in graph.channels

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
