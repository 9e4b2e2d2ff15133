"""What a run learns about budgets that it could have had: its `would_stop` and its `longest_loop`.

The engine is given a budget with `enforce=False` as one without limits, so no rule can refuse for it by mistake. The
rules that can stop a run are asked through `held_to`, which also asks them about the limits that are being tried.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Literal, TypeVar

from .._budget import limits
from .._budget.budget import Budget
from .._budget.tally import Stop
from .._shared.log import log_event
from .run import Account, Run

Verdict = TypeVar("Verdict", str, Stop)


def held_to(budget: Budget, account: Account, rule: Callable[[Budget], Verdict | None]) -> Verdict | None:
    """The reason or the stop that `rule` finds for the budget. One that it finds for tried limits is only noted."""
    if budget._tried and "would_stop" not in account.run.tally and (verdict := rule(budget._tried)):
        note_would_stop(account, verdict if isinstance(verdict, str) else verdict["reason"])
    return rule(budget)


def note_would_stop(account: Account, reason: str, seconds: float | None = None) -> None:
    """The tally keeps the reason that came first, by the run's `seconds`."""
    account.add({"would_stop": [account.run.seconds() if seconds is None else seconds, reason]})


def note_attempts(account: Account, attempts: int) -> None:
    """The run has done something that fewer `attempts` would have forbidden."""
    if attempts > account.run.tally.get("longest_loop", 1):
        account.add({"longest_loop": attempts})


def is_too_deep(budget: Budget, account: Account, depth: int) -> bool:
    """Whether a graph, a `@task` or a tool may not be inside itself so many times."""
    if held_to(budget, account, lambda budget: "attempts" if limits.is_too_deep(budget, depth) else None):
        return True
    note_attempts(account, depth)
    return False


def warn_of_lack(run: Run, lacks: Literal["price", "ledger", "scope"], name: str) -> None:
    """Log, once for a run, what an enforced budget would have raised an error for. `name` is a model or a quota."""
    if (key := f"{lacks} {name}") not in run.root.warnings:
        run.root.warnings.add(key)
        text = f"A budget that is being tried cannot count everything, for want of a {lacks}"
        log_event(logging.WARNING, "trial_incomplete", text, lacks=lacks, name=name, **run.identity())
