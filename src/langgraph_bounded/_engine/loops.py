"""The one rule for a round: whether a budget allows another, and what that is expected to take."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._budget import limits
from .._budget.budget import Budget
from .._budget.tally import LoopRecord, Stop, Totals
from . import repeats
from .run import Account, Run
from .stopping import limit_stop


def judge_round(
    budget: Budget,
    used: Totals,
    rounds: int,
    loop: LoopRecord,
    needed: Totals,
    least: Callable[[], Totals],
    spare_steps: float = math.inf,
) -> Stop | None:
    """The stop that forbids another round. Of several limits, it is the first that is asked here.

    Args:
        rounds: Those that the loop has had.
        loop: What `repeats` has seen of them.
        needed: The tokens, cost and tool calls of a round like the last.
        least: Gives the tokens and cost that the round cannot do without. It is asked only if `needed` does not fit.
        spare_steps: What would be left under `recursion_limit` after it, where that is the round's business.
    """
    if budget.attempts is not None and rounds >= budget.attempts:
        return limit_stop("attempts")
    if reason := limits.spent_reason(budget, used, needed.tokens, needed.cost):
        reason = limits.spent_reason(budget, used, *least()[:2])
    if reason := reason or limits.batch_reason(budget, used, needed.tool_calls):
        return limit_stop(reason)
    if stuck := repeats.stop_if_stuck(loop, budget.repeats):
        return stuck
    # Reaching END takes one more than the nodes do.
    return limit_stop("steps") if spare_steps < budget.reserve_steps + 1 else None


def rest_of_step(account: Account) -> Totals:
    """What the node's other tasks in this step have yet to spend, if each spends what this one did. Hold the lock."""
    run = account.run
    if len(tasks := run.invocation.tasks()) < 2:
        return Totals()
    key, own = ("waiting", account.node), _spent_by(account)
    if key not in run.of_step:
        ids = {task.id for task in list(tasks.values()) if task.name == account.node}
        run.of_step[key] = ids, Totals.of(run.tally)
    # Those that have come to the router are taken out, so the rest of the step's spend is that of the others.
    waiting, judged = run.of_step[key]
    if account.task_id in waiting:
        waiting.remove(account.task_id)
        run.of_step[key] = waiting, (judged := judged.plus(own))
    expected = own.times(len(waiting)).since(Totals.of(run.spent).since(judged))
    return Totals(max(expected.tokens, 0), max(expected.cost, 0.0))


def _spent_by(account: Account) -> Totals:
    spent = Totals.of(account.spent)
    for subgraph in account.subgraphs.values():
        spent = spent.plus(Totals.of(subgraph.spent))
    return spent


def other_subgraphs(run: Run, first_round: Totals) -> Totals:
    """What parallel subgraphs have yet to spend on the rounds that they were let into, or begin with. Hold the lock."""
    expected = run.root.all_promised
    while parent := run.parent:
        expected, run = expected.since(run.promised), parent.run
        if ("width", parent.node) not in run.of_step:
            tasks = [task for task in list(run.invocation.tasks().values()) if task.name == parent.node]
            begun = run.of_step.get(("begun", parent.node), ())
            run.of_step["width", parent.node] = sum(task.id in begun or not task.writes for task in tasks)
        begun = run.of_step.get(("begun", parent.node), set())
        idle = run.of_step["width", parent.node] - len(begun) - (parent.task_id not in begun)
        expected = expected.plus(first_round.times(max(idle, 0)))
    return expected
