"""A run of a `RemoteGraph`: what its tally says was spent is added to its caller's, and its stop may be too."""

from __future__ import annotations

from typing import Any

from langgraph.types import Command

from .._budget import tally as tallies
from .._budget.report import report_of
from .._budget.tally import KEY, Stop, Tally, Totals
from .._langgraph.nodes import is_same_node
from .._shared.fields import field_of
from .charging import charge_spend
from .scope import Scope, one_for_each_run, scopes_of_config
from .stopping import mark_stopped
from .tools import running_tool

# Spend by node is left out: the remote graph's is put down to the node that called it.
_CARRIED = tallies.SPEND - {"nodes"}


def follow_remote_run(graph: Any, input: Any, config: Any) -> RemoteRun | None:
    """It is `None` outside any run of ours."""
    scopes = scopes_of_config(config)
    return RemoteRun(scopes, graph, is_resume=input is None or isinstance(input, Command)) if scopes else None


class RemoteRun:
    """Follows one call of a remote graph's `stream`."""

    def __init__(self, scopes: list[Scope], graph: Any, *, is_resume: bool) -> None:
        self._scopes, self._graph, self._is_resume = scopes, graph, is_resume
        self._latest: Tally | None = None

    def received(self, state: Any) -> None:
        """Charge what the remote run has spent since it was last heard of."""
        if not (stored := field_of(state, KEY)) or "parent" in stored:
            return
        account, tally = self._scopes[0].account, tallies.opened(stored)
        run_id = tally.get("run_id")
        if run_id and any(run_id == each.account.run.root.tally.get("run_id") for each in self._scopes):
            return  # A graph without a budget has handed our own tally back.
        # A tally adds up over its run's resumes, and the account's memory lasts through those of this task.
        key, spent = f"remote {run_id}", tallies.only(tally, _CARRIED)
        before = account.memory.get(key, spent if self._is_resume and not self._latest else {})
        self._latest, account.memory[key] = tally, spent
        if spent != before:
            more = spent.copy()
            tallies.add_spend(more, before, -1)
            self._charge(more, {name for names in tally.get("quotas", {}).values() for name in names})

    def _charge(self, spend: Tally, own_quotas: set[str]) -> None:
        """A quota that the remote graph has charged itself is taken to be ours of that name."""
        amount = Totals(spend.pop("tokens", 0), spend.pop("cost", 0.0))
        if amount.tokens or amount.cost:
            charge_spend(self._scopes, amount, but_not=own_quotas)
        for account in one_for_each_run(self._scopes):
            account.charge(spend)

    def ended(self) -> None:
        """A stop is the caller's too if the remote graph is its node. For a tool or a function it is a result."""
        if not self._latest or running_tool():
            return
        scope, ending = self._scopes[0], report_of(self._latest)
        is_node = is_same_node(scope.account.run.invocation.node(scope.account.node), self._graph)
        if is_node and ending.outcome in ("limit_reached", "failed") and "ending" not in self._latest:
            stop = Stop(outcome=ending.outcome, reason=ending.reason or "error", detail=ending.detail)
            if not any(each.stop_run(stop) for each in self._scopes if each.account.run.root is scope.account.run.root):
                mark_stopped(scope.task, scope.account, stop)
