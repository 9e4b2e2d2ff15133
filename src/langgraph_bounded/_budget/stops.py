"""Forced stops: the mark that stops a whole run, and the log record of any stop."""

from __future__ import annotations

import logging
from collections.abc import Sized

from .._langgraph import Task
from .._log import log_event, logger
from .._run import note_stop
from .run import Account
from .tally import KEY, Outcome, Stop


def log_stop(task: Task | None, account: Account, stop: Stop) -> None:
    if not logger.isEnabledFor(logging.WARNING):
        return
    invocation, spent = account.run.invocation, account.report()
    state = task.read(key for key in task.state_keys() if key != KEY) if task else {}
    log_event(
        logging.WARNING,
        "stop",
        "The run was stopped",
        outcome=stop["outcome"],
        reason=stop["reason"],
        detail=stop["detail"],
        node=account.node,
        step=invocation.step_number if invocation else None,
        attempts=spent.attempts,
        tokens=spent.tokens,
        seconds=spent.seconds,
        state={key: _size(value) for key, value in state.items()},
    )


def _size(value: object) -> int | None:
    # An array of no dimensions is Sized, but has no length.
    return len(value) if isinstance(value, Sized) and getattr(value, "ndim", None) != 0 else None


def failure(error: BaseException, place: str) -> Stop:
    """Only the error's type: its text may hold content."""
    return {"outcome": "failed", "reason": "error", "detail": f"{type(error).__name__} in {place}"}


def keep_from_caches(account: Account | None, reason: str) -> None:
    """A cache would replay what a stopped or failed task wrote, but not its verdict, as if it were an answer."""
    note_stop(reason)
    while account and account.run.invocation:
        account.run.invocation.keep_from_cache(account.task_id)
        account = account.run.parent


def mark_stopped(task: Task | None, account: Account, outcome: Outcome, reason: str, detail: str | None = None) -> None:
    """Give the run this outcome, and make every bounded router from now on take `on_exhausted`."""
    stop: Stop = {"outcome": outcome, "reason": reason, "detail": detail}
    keep_from_caches(account, reason)
    before = account.stop
    account.add({"stop": stop})
    if account.stop != before:
        log_stop(task, account, stop)
