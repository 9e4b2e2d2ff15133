"""`remaining`: finds the budgets around the code that is running."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._budget.budget import Budget, resolved, resolving
from .._budget.remaining import Remaining, least, remaining_of
from .._budget.tally import LoopRecord, attempts_used
from .._langgraph.agents import MODEL_NODE
from .._langgraph.task import Task
from .._shared import clock
from .._shared.context import Budgets
from .enforcer import Enforcer, reserved_by_others
from .roles import AGENT_KEY
from .run import Account
from .scope import Meter, enforcers_of, open_meters, running_account
from .state import state_for
from .wiring import bounded_loops, is_in_loop


class _InView(NamedTuple):
    budget: Budget
    account: Account
    rounds: int | None
    """The rounds that were used, or `None` where the budget's `attempts` are not held."""
    enforcer: Enforcer | None = None


def remaining() -> Remaining:
    """Say what is left of the budgets around the caller, for timeouts, `max_tokens` or a cheaper model.

    Those are the budgets of `with_budget`, `BoundedMiddleware`, `@bounded` and `@bounded_command`. Without any, they
    are those of the routers whose loops the node is in, unless their budget is a function.

    Example:
        ```python
        left = remaining()
        model = cheap if left.fraction is not None and left.fraction < 0.2 else strong
        model.invoke(messages, timeout=left.seconds)
        ```
    """
    meters, each = open_meters(), []
    for budget, account, rounds, enforcer in _budgets_in_view(meters):
        with account.run.wide.lock:
            used, reserved = (enforcer or account).used(), reserved_by_others(account.run.wide, enforcers_of(meters))
        each.append(remaining_of(budget, used._replace(tokens=used.tokens + reserved), rounds, clock.now()))
    return least(each)


def _budgets_in_view(meters: list[Meter]) -> list[_InView]:
    """The budgets of the meters and the agent around the running code, and those of the loops that it is in."""
    task, account = running_account()
    found = [_InView(m.budget, m.account, m.rounds_used and m.rounds_used(), m.enforcer) for m in meters if m.budget]
    if task and account and not any(view.account is account and view.rounds is not None for view in found):
        found = [*_of_agent(task, account), *found]
    if not found and account and account.budget:
        found = [_InView(account.budget, account, None)]
    accounts = dict.fromkeys(filter(None, [account, *(meter.account for meter in meters)]))
    loops = [view for each in accounts for view in _of_loops(each)]
    if not found:
        return loops
    # Each sub-agent has attempts of its own, so only the innermost graph's rounds are the caller's.
    innermost = next((view.account.run.wide for view in found if view.rounds is not None), None)
    found = [view if view.account.run.wide is innermost else view._replace(rounds=None) for view in found]
    return found + [view._replace(budget=Budget(attempts=view.budget.attempts)) for view in loops]


def _of_agent(task: Task, account: Account) -> Iterator[_InView]:
    """An agent's budget, for the hooks and wrappers of other middleware, which run outside its meters."""
    source = getattr(task.channels.get(AGENT_KEY), "budget", None)
    if isinstance(source, Budget) or (source and not resolving.get()):
        yield _InView(resolved(source, lambda: state_for(task, None)), account, agent_rounds(account))


def agent_rounds(account: Account) -> int:
    """The model calls that an agent has used of its `attempts`."""
    loop: LoopRecord = account.view().get("loops", {}).get(MODEL_NODE, {})
    return loop.get("count", 0)


def _of_loops(innermost: Account) -> Iterator[_InView]:
    """The fixed budgets of the routers whose loops the task is in, in its own graph and in those around it."""
    for account in innermost.with_callers():
        invocation = account.run.invocation
        for source, routing in bounded_loops(invocation):
            if isinstance(routing.budget, Budget) and is_in_loop(invocation, account.node, source):
                loop = account.run.tally.get("loops", {}).get(source, {})
                yield _InView(routing.budget, account, attempts_used(loop))


Budgets.seconds_left = lambda: remaining().seconds
