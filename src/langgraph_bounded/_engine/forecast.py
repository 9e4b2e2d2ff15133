"""Forecasts what parallel work has yet to spend, and the size of a first round. Callers hold the run's lock."""

from __future__ import annotations

from collections.abc import Iterable

from .._budget.tally import Amount
from .run import Account, Run
from .wiring import loop_body


def rest_of_step(account: Account) -> Amount:
    """What the node's other tasks in this step have yet to spend, if each spends what this one did."""
    peers = account.leave_peers()
    return peers.yet_to_spend(account.spent.amount) if peers else Amount()


def other_subgraphs(run: Run, first_round: Amount) -> Amount:
    """What parallel subgraphs have yet to spend on the rounds that they were let into, or begin with."""
    expected = run.wide.promised
    while run.parent:
        expected = expected.beyond(run.promised)
        if peers := run.parent.leave_peers():
            expected = expected.plus(peers.yet_to_spend(first_round))
        run = run.parent.run
    return expected


def round_of_own_nodes(account: Account, destinations: Iterable[str], rounds: int) -> Amount | None:
    """What the loop's own nodes spend in a round, on average. It is `None` if the wiring does not show them."""
    if not (body := loop_body(account.run.invocation, account.node, destinations)):
        return None
    spent = Amount()
    for name, node in account.run.current_tally().get("nodes", {}).items():
        if name in body or name.partition("/")[0] in body:
            spent = spent.plus(Amount(node["tokens"], node["cost"]))
    latest = account.spent
    return Amount(max(spent.tokens / rounds, latest.tokens), max(spent.cost / rounds, latest.cost))
