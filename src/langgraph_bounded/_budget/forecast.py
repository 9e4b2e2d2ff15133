"""What a round has spent, and what work that is already under way has yet to spend. Hold the run's lock."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .run import Account, Run
from .wiring import loop_body


@dataclass(slots=True)
class Amount:
    tokens: float = 0
    cost: float = 0.0

    def __add__(self, other: Amount) -> Amount:
        return Amount(self.tokens + other.tokens, self.cost + other.cost)

    def beyond(self, other: Amount) -> Amount:
        return Amount(max(0, self.tokens - other.tokens), max(0.0, self.cost - other.cost))

    def at_most(self, other: Amount) -> Amount:
        return Amount(min(self.tokens, other.tokens), min(self.cost, other.cost))


def total(parts: Iterable[Mapping[str, Any]]) -> Amount:
    amount = Amount()
    for part in parts:
        amount.tokens += part.get("tokens", 0)
        amount.cost += part.get("cost", 0.0)
    return amount


def _unfinished_beside(account: Account) -> Iterator[tuple[bool, Account | None]]:
    """The step's other tasks: whether each runs the same node, and its account if it has one yet."""
    invocation = account.run.invocation
    for task in invocation.step.tasks if invocation else ():
        if task.id != account.task_id and not task.writes:
            yield task.name == account.node, account.run.accounts.get(task.id)


def rest_of_step(account: Account) -> Amount:
    """What the node's other tasks in this step have yet to spend, if each spends what this one did."""
    expected = Amount()
    if not (account.run.invocation and account.run.invocation.is_parallel):
        return expected
    for is_same_node, other in _unfinished_beside(account):
        if is_same_node and not (other and "loops" in other.entry):
            expected += total(account.parts()).beyond(total(other.parts() if other else ()))
    return expected


def _subgraphs_under(account: Account) -> Iterator[Run]:
    for run in account.subgraphs.values():
        yield run
        for inner in run.accounts.values():
            yield from _subgraphs_under(inner)


def other_subgraphs(run: Run, first_round: Amount) -> Amount:
    """What parallel subgraphs have yet to spend on the rounds that they were let into, or begin with."""
    expected = Amount()
    while run.parent:
        for is_same_node, other in _unfinished_beside(run.parent):
            admitted = [(sub, sub.admitted) for sub in _subgraphs_under(other) if sub.admitted] if other else []
            for subgraph, up_to in admitted:
                expected += Amount(*up_to).beyond(total(subgraph.parts()))
            if is_same_node and not admitted:
                expected += first_round.beyond(total(other.parts() if other else ()))
        run = run.parent.run
    return expected


def round_of_own_nodes(account: Account, destinations: Iterable[str], rounds: int) -> Amount | None:
    """What the loop's own nodes spend in a round, on average. `None` if the wiring does not tell them."""
    invocation = account.run.invocation
    if not (body := loop_body(invocation, account.node, destinations) if invocation else None):
        return None
    nodes = account.run.whole().get("nodes", {})
    spent = total(node for name, node in nodes.items() if name in body or name.partition("/")[0] in body)
    latest = total(account.parts())
    return Amount(max(spent.tokens / rounds, latest.tokens), max(spent.cost / rounds, latest.cost))
