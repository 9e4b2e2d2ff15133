"""How a run ends: the mark that stops it, the verdict at its last step, and the log records of both."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

from langgraph.errors import GraphBubbleUp, ParentCommand

from .._budget.report import Report, report_of
from .._budget.tally import KEY, LoopRecord, Outcome, Stop, Tally, has_router, worse_stop
from .._errors import BoundedError, BudgetExceeded
from .._langgraph.task import Task
from .._shared.context import tell_stop_watchers
from .._shared.log import log_event, logger
from .roles import AGENT_KEY
from .run import Account, Run


def limit_stop(reason: str, detail: str | None = None) -> Stop:
    return {"outcome": "limit_reached", "reason": reason, "detail": detail}


def failure_stop(reason: str, detail: str | None) -> Stop:
    return {"outcome": "failed", "reason": reason, "detail": detail}


def error_stop(error: BaseException, place: str) -> Stop:
    """The detail has only the error's type, since its text may hold content."""
    return failure_stop("error", f"{type(error).__name__} in {place}")


def mark_stopped(task: Task | None, account: Account, stop: Stop) -> None:
    """Give the run this outcome, and make every bounded router from now on take `on_exhausted`."""
    keep_from_caches(account, stop["reason"])
    before = account.stop
    account.add({"stop": stop})
    account.run.wake_waiters()
    if account.stop != before:
        log_stop(account.run, account.node, stop, task)


def keep_from_caches(account: Account | None, reason: str) -> None:
    """Keep the task's result out of caches, which would replay it without its verdict, as if it were an answer."""
    tell_stop_watchers(reason)
    for each in account.with_callers() if account else ():
        each.run.invocation.keep_from_cache(each.task_id)


def ended_tally(run: Run, no_answer: str | None, label: Stop | None) -> Tally:
    """The tally of a graph that has run its last step.

    Args:
        no_answer: Why what it ends on is no answer.
        label: What its last reply says of the ending.
    """
    tally = run.tally | {"ended": True}
    tally.pop("owed", None)
    if label:
        tally["ending"] = label
    # An agent's loop is still running if a tool or a middleware has ended it, and any other if no router saw it leave.
    running = {name: loop for name, loop in tally.get("loops", {}).items() if loop["outcome"] == "running"}
    failed: LoopRecord = {"outcome": "failed", "reason": "no_answer", "detail": no_answer or ""}
    is_agent = bool(no_answer) and run.invocation.has_channel(AGENT_KEY)
    for name, loop in running.items():
        running[name] = loop | (failed if is_agent and has_router(loop) else {"outcome": "completed"})
    if running:
        tally["loops"] = tally["loops"] | running
    if no_answer:
        keep_from_caches(run.parent, "no_answer")
    own = failure_stop("no_answer", no_answer) if no_answer and not is_agent else None
    if stop := _stop_for_open_write(run) or own:
        tally["stop"] = worse_stop(tally.get("stop") or own, stop)
        if tally["stop"] != run.tally.get("stop"):
            tell_stop_watchers(tally["stop"]["reason"])
            log_stop(run, None, tally["stop"])
    return tally


def _stop_for_open_write(run: Run) -> Stop | None:
    """For a run that is ending: the failure that a write which is still running or unknown makes of it."""
    names = [] if run.parent else list(run.open_writes.values())
    return failure_stop("write_unknown", names[0]) if names else None


def as_last_report(run: Run, report: Report) -> Report:
    """The report of a stopped run as it will end, for a notice or an error that is made before the end."""
    if report.outcome == "failed" or not (unknown := _stop_for_open_write(run)):
        return report
    return replace(report, outcome=unknown["outcome"], reason=unknown["reason"], detail=unknown["detail"])


def log_stop(run: Run, node: str | None, stop: Stop, task: Task | None = None) -> None:
    if not logger.isEnabledFor(logging.WARNING):
        return
    state: Mapping[str, object] = task.read(key for key in task.state_keys() if key != KEY) if task else {}
    log_event(
        logging.WARNING,
        "stop",
        "The run was stopped",
        outcome=stop["outcome"],
        reason=stop["reason"],
        detail=stop["detail"],
        node=node,
        step=run.invocation.step_number(),
        **_figures(run, run.report()),
        state={key: _size(value) for key, value in state.items()},
    )


def _figures(run: Run, spent: Report) -> dict[str, Any]:
    """The fields that the records of a stop and of a run's end both have."""
    names = ("attempts", "tokens", "cost", "seconds", "longest_loop", "would_stop")
    return {name: getattr(spent, name) for name in names} | run.identity()


def _size(value: object) -> int | None:
    # An array of no dimensions is Sized, but has no length.
    return len(value) if isinstance(value, Sized) and getattr(value, "ndim", None) != 0 else None


def log_run_end(run: Run, error: BaseException | None) -> None:
    """Log the end of an outermost run. An interrupt or a drain is no end."""
    if not logger.isEnabledFor(logging.INFO):
        return
    if isinstance(error, GraphBubbleUp) and not isinstance(error, ParentCommand | BoundedError):
        return
    spent = run.report() if error else report_of(run.tally)
    outcome: Outcome
    outcome, reason, detail = spent.outcome, spent.reason, spent.detail
    if isinstance(error, ParentCommand):
        outcome = "completed" if outcome == "running" else outcome
    elif isinstance(error, BudgetExceeded):
        outcome, reason, detail = error.report.outcome, error.report.reason, error.report.detail
    elif error and (isinstance(error, Exception) or outcome not in ("limit_reached", "failed")):
        # A reader that leaves the stream of a stopped run has not made it fail.
        outcome, reason, detail = "failed", "error", type(error).__name__
    log_event(
        logging.INFO,
        "run_end",
        "The run has ended",
        outcome=outcome,
        reason=reason,
        detail=detail,
        tool_calls=spent.tool_calls,
        estimated=spent.estimated,
        **_figures(run, spent),
    )
