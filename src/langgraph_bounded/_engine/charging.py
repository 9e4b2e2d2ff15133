"""Adds what a model call or the user's own code has spent to the runs around it."""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import Any

from .._budget.tally import ModelRecord, Tally, Totals
from .._shared.log import log_event, logger
from .enforcer import Enforcer, enforcers_of
from .forecasts import note_unheld_spend
from .quotas import Quotas, quotas_around
from .run_holds import RunHold
from .scope import Scope, one_for_each_run
from .tools import running_tool
from .waiting import HoldOfWork

NO_USAGE: ModelRecord = {"calls": 0, "input_tokens": 0, "output_tokens": 0, "cached_tokens": 0, "cost": 0.0}


def charge_spend(scopes: list[Scope], spent: Totals, but_not: Collection[str] = ()) -> None:
    """Add what the user's own code has spent to the runs and the quotas around it, but not to the named quotas."""
    if quotas := quotas_around(scopes, but_not):
        quotas.charge(spent, 0, (), None)
    account, tool = scopes[0].account, running_tool()
    if not (tool and account.task_id in tool.namespace):
        note_unheld_spend(account, spent)
    charge_runs(scopes, enforcers_of(scopes), spent, {}, ())
    log_charge(scopes, None, spent.tokens, NO_USAGE | {"cost": spent.cost}, quotas, estimated=False, unpriced=False)


def charge_runs(
    scopes: list[Scope], enforcers: list[Enforcer], spent: Totals, more: Tally, holds: Sequence[HoldOfWork]
) -> None:
    """Add the spend, with `more` figures of it, to each run around the scopes, in the place of its holds there."""
    tokens, cost = spent.tokens, spent.cost
    for account in one_for_each_run(scopes):
        root = account.run.root
        with root.lock:  # The tokens move from a hold to the totals as one.
            nodes: Any = {account.node: {"tokens": tokens, "cost": cost}}
            account.charge({"tokens": tokens, "cost": cost, "nodes": nodes, **more})
            for hold in holds:
                if isinstance(hold, RunHold) and hold.run is root:
                    hold.leave()
            for enforcer in enforcers:
                if enforcer.reserved and enforcer.account.run.root is root:
                    enforcer.spend_reserved(tokens)
            if root.waiters or holds:
                root.serve_line()


def log_charge(
    scopes: list[Scope], model: str | None, tokens: int, figures: ModelRecord, quotas: Quotas | None, **flags: bool
) -> None:
    if logger.isEnabledFor(logging.INFO):
        threads = (scope.account.run.invocation.thread_id() for scope in reversed(scopes))
        identity = scopes[-1].account.run.identity() | {"thread_id": next(filter(None, threads), None)}
        log_event(
            logging.INFO,
            "model_call",
            "Charged to the run",
            model=model,
            node=scopes[0].account.node,
            tokens=tokens,
            **figures,
            **flags,
            **identity | {"scopes": quotas.tenants if quotas else {}},
        )
