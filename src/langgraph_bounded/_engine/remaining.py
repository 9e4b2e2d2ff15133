"""`remaining`: finds the budgets around the code that is running."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._budget.budget import Budget, resolving
from .._budget.left import Remaining, least, remaining_of
from .._budget.tally import LoopRecord, attempts_used
from .._langgraph.agents import MODEL_NODE
from .._langgraph.task import Task
from .._shared.context import Budgets
from .enforcer import Enforcer, enforcers_of, reserved_by_others
from .roles import AGENT_KEY
from .run import Account
from .scope import Scope, scopes_around
from .state import budget_for
from .wiring import loops_around


class _InView(NamedTuple):
    budget: Budget
    account: Account
    rounds: int | None
    """The rounds that were used, or `None` where the budget's `attempts` are not held."""
    enforcer: Enforcer | None = None


def remaining() -> Remaining:
    """Say what is left of the budgets around the caller, for timeouts, `max_tokens` or a cheaper model.

    Those are the budgets of `with_budget`, `BoundedMiddleware`, `@bounded` and `@bounded_command`. Without any, they
    are those of the routers whose loops the node is in. A router's budget function counts once it has been asked.

    Example:
        ```python
        left = remaining()
        model = cheap if left.fraction is not None and left.fraction < 0.2 else strong
        model.invoke(messages, timeout=left.seconds)
        ```
    """
    scopes, each = scopes_around(), []
    for budget, account, rounds, enforcer in _budgets_in_view(scopes) if scopes else ():
        with account.run.lock:
            used, reserved = (enforcer or account).used(), reserved_by_others(account.run, enforcers_of(scopes))
        each.append(remaining_of(budget, used._replace(tokens=used.tokens + reserved), rounds))
    for run in {scope.account.run.root for scope in scopes}:
        each += [Remaining(None, left.whole_tokens(), left.usd()) for left in list(run.quotas_left.values())]
    return least(each)


def _budgets_in_view(scopes: list[Scope]) -> list[_InView]:
    """The budgets of the scopes and the agent around the running code, and those of the loops that it is in."""
    task, account = scopes[0].task, scopes[0].account
    found = [
        _InView(each.budget, each.account, each.rounds_used and each.rounds_used(), *enforcers_of([each]))
        for each in scopes
        if each.budget and each.budget.enforce
    ]
    if task and not any(view.account is account and view.rounds is not None for view in found):
        found = [view for view in _of_agent(task, account) if view.budget.enforce] + found
    if not found and account.budget and account.budget.enforce:
        found = [_InView(account.budget, account, None)]
    loops = [view for each in dict.fromkeys(scope.account for scope in scopes) for view in _of_loops(each)]
    if not found:
        return loops
    # Each sub-agent has attempts of its own, so only the innermost graph's rounds are the caller's.
    innermost = next((view.account.run.root for view in found if view.rounds is not None), None)
    found = [view if view.account.run.root is innermost else view._replace(rounds=None) for view in found]
    return found + [view._replace(budget=Budget(attempts=view.budget.attempts)) for view in loops]


def _of_agent(task: Task, account: Account) -> Iterator[_InView]:
    """An agent's budget, for the hooks and wrappers of other middleware, which run outside its scopes."""
    source = getattr(task.channels.get(AGENT_KEY), "budget", None)
    if isinstance(source, Budget) or (source and not resolving.get()):
        yield _InView(budget_for(source, task), account, agent_rounds(account))


def agent_rounds(account: Account) -> int:
    """The model calls that an agent has used of its `attempts`."""
    loop: LoopRecord = account.view().get("loops", {}).get(MODEL_NODE, {})
    return loop.get("count", 0)


def _of_loops(account: Account) -> Iterator[_InView]:
    for source, budget in loops_around(account.run, account.node).items():
        yield _InView(budget, account, attempts_used(account.run.tally.get("loops", {}).get(source, {})))


Budgets.seconds_left = lambda: remaining().seconds
