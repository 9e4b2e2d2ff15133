"""A subgraph with a budget of its own, as a node of a plain graph. It has its own run, which the outer one hears of.

The outer meters charge its model calls as they charge a sub-agent's. This file hands over what they cannot hear.
"""

from __future__ import annotations

from .._budget import tally as tallies
from .._budget.tally import Stop, Tally
from .._engine.run import Account
from .graph_run import GraphRun


def _outer_account(graph: GraphRun) -> Account | None:
    return graph.caller.account if graph.caller and graph.is_node and not graph.run.parent else None


def recover_spend(graph: GraphRun) -> None:
    """On a resume after a kill, only the subgraph's own checkpoint has what it had spent."""
    if account := _outer_account(graph):
        stored, known = graph.run.spent, account.spent
        if stored.metered > known.metered or stored.tool_calls > known.tool_calls:
            account.replace(tallies.spend_of(account.entry_of(graph.run)) | {"tool_calls": stored.tool_calls})


def hand_over_verdict(graph: GraphRun) -> None:
    """The subgraph's last message may be the outer graph's too, so its stop must show in the outer report."""
    if account := _outer_account(graph):
        entry = account.entry_of(graph.run)
        verdict: Tally = {"loops": entry["loops"]}
        if stop := entry.get("stop"):
            verdict["stop"] = Stop(outcome=stop["outcome"], reason=stop["reason"], detail=stop["detail"])
        account.add(verdict)
