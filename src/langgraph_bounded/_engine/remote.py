"""A run of a `RemoteGraph`: what its tally says was spent is added to its caller's, and its stop may be too."""

from __future__ import annotations

from typing import Any

from langgraph.types import Command

from .._budget import tally as tallies
from .._budget.report import report_of
from .._budget.tally import KEY, STOP_UPDATE, Stop, Tally, Totals
from .._langgraph.namespaces import namespace_in
from .._langgraph.nodes import is_same_node
from .._shared.fields import field_of
from .meter import Meter
from .model_calls import charge_spend
from .scope import one_for_each_run, scopes_around
from .stopping import mark_stopped
from .tools import running_tool

# Spend by node is left out: the remote graph's is put down to the node that called it.
_CARRIED = tallies.SPEND - {"nodes"}


class RemoteRun:
    """Follows one call of a remote graph's `stream`."""

    def __init__(self, graph: Any, input: Any, config: Any) -> None:
        handlers = getattr(field_of(config, "callbacks"), "handlers", ())
        meter = next((handler for handler in handlers if isinstance(handler, Meter)), None)
        self._scopes = scopes_around(meter, namespace_in(field_of(config, "metadata")) or None)
        self._graph, self._is_resume = graph, input is None or isinstance(input, Command)
        self._latest: Tally | None = None

    def received(self, chunk: Any) -> None:
        """Charge what the remote run has spent since it was last heard of."""
        if not (self._scopes and (tally := _tally_in(chunk))):
            return
        account = self._scopes[0].account
        run_id = tally.get("run_id")
        if run_id and any(run_id == each.account.run.root.tally.get("run_id") for each in self._scopes):
            return  # A graph without a budget has handed our own tally back.
        if self._latest and run_id != self._latest.get("run_id"):
            return  # It is a sub-agent's, whose spend the first tally will have too.
        # A tally adds up over its run's resumes, and the account's memory lasts through those of this task.
        key, spent = f"remote {run_id}", tallies.only(tally, _CARRIED)
        before = account.memory.get(key, spent if self._is_resume and not self._latest else {})
        self._latest, account.memory[key] = tally, spent
        if spent != before:
            more = spent.copy()
            tallies.add_spend(more, before, -1)
            self._charge(more, has_own_quotas="quotas" in tally)

    def _charge(self, spend: Tally, *, has_own_quotas: bool) -> None:
        """A remote graph that has charged quotas itself may share ours, which must not be charged twice."""
        amount = Totals(spend.pop("tokens", 0), spend.pop("cost", 0.0))
        if (amount.tokens or amount.cost) and not has_own_quotas:
            charge_spend(self._scopes, amount)
            amount = Totals()
        for account in one_for_each_run(self._scopes):
            figures: Any = {"tokens": amount.tokens, "cost": amount.cost}
            account.charge(spend | figures | {"nodes": {account.node: figures}})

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


def _tally_in(chunk: Any) -> Tally | None:
    """The outermost graph's tally in a chunk of any form: alone, in a tuple after its namespace or mode, or of v2."""
    if isinstance(chunk, tuple):
        chunk = getattr(chunk, "data", chunk[-1])
    elif isinstance(chunk, dict) and chunk.keys() >= {"type", "ns", "data"}:
        chunk = chunk["data"]
    stored = field_of(field_of(chunk, STOP_UPDATE) or chunk, KEY)
    return tallies.opened(stored) if stored and "parent" not in stored else None
