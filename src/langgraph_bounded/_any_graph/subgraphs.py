"""A subgraph with a budget of its own, as a node of a plain graph. It has its own run, which the outer one hears of.

The outer scopes charge its model calls as they charge a sub-agent's. This file hands over what they cannot hear.
"""

from __future__ import annotations

from .._budget import tally as tallies
from .._budget.tally import Stop, Tally
from .._engine import resume
from .._engine.run import Account
from .._engine.trial import note_would_stop
from .graph_run import GraphRun


def _outer_account(graph: GraphRun) -> Account | None:
    return graph.caller.account if graph.caller and graph.is_node and not graph.run.parent else None


def recover_spend(graph: GraphRun) -> None:
    """On a resume after a kill, only the subgraph's own checkpoint has what it had spent. An edit has added that."""
    if (account := _outer_account(graph)) and not account.run.invocation.follows_an_edit():
        stored, known = graph.run.spent.copy(), account.spent
        # The outer run counts a tool as it starts, and not when its batch is admitted.
        tallies.add_spend(stored, {"tool_calls": sum(map(len, graph.run.tally.get("admitted", {}).values()))}, -1)
        if any(stored.get(name, 0) > known.get(name, 0) for name in ("tokens", "cost", "tool_calls")):  # type: ignore[operator]
            resume.replace_spend(account, tallies.under(account.node, stored))


def hand_over_verdict(graph: GraphRun) -> None:
    """The subgraph's last message may be the outer graph's too, so its stop must show in the outer report."""
    if account := _outer_account(graph):
        entry = account.verdicts_of(graph.run)
        verdict: Tally = {"loops": entry["loops"]}
        if stop := entry.get("stop"):
            verdict["stop"] = Stop(outcome=stop["outcome"], reason=stop["reason"], detail=stop["detail"])
        account.add(verdict)
        if would_stop := entry.get("would_stop"):
            note_would_stop(account, would_stop[1])
