"""A router cannot admit a model call, so something in its loop has to hold its quotas."""

from __future__ import annotations

from collections.abc import Iterator

from .._budget.budget import Budget, BudgetSource
from .._engine.enforcer import enforcers_of
from .._engine.quotas import quotas_held_by
from .._engine.roles import AGENT_KEY, roles_of
from .._engine.run import Account
from .._engine.scope import scopes_around
from .._engine.wiring import is_in_loop
from .._errors import UsageError
from .._langgraph.nodes import inner_nodes


def require_holders(budget: Budget, account: Account) -> None:
    """Raise if one of the quotas is held neither around the account's graph nor by a node of its loop."""
    invocation = account.run.invocation
    if not (budget.quotas and invocation.is_running):
        return
    unheld = {quota.name for quota in budget.quotas} - quotas_held_by(account, account.node)
    unheld -= {quota.name for enforcer in enforcers_of(scopes_around()) for quota in enforcer.budget.quotas}
    for node in invocation.node_names if unheld else ():
        if not is_in_loop(invocation, node, account.node):
            continue
        unheld -= quotas_held_by(account, node)
        for source in _enforced_budgets(invocation.node(node)):
            if isinstance(source, Budget):
                unheld -= {quota.name for quota in source.quotas if source.enforce}
            elif node not in account.view().get("nodes", {}):
                return  # What a budget function gives is not known until its node has run.
    if unheld:
        raise UsageError(
            f"The budget of the loop at {account.node!r} has the quota {min(unheld)!r}, but nothing in the loop "
            "applies it. Put @bounded(budget) on each node that calls a model, or use with_budget(graph, budget)."
        )


def _enforced_budgets(node: object) -> Iterator[BudgetSource]:
    """The budgets that admit the model calls of a node, or of the nodes of a subgraph or agent."""
    agent_channel = getattr(node, "channels", {}).get(AGENT_KEY)
    yield from filter(None, (*roles_of(node).budgets, getattr(agent_channel, "budget", None)))
    for inner in inner_nodes(node):
        yield from _enforced_budgets(inner)
