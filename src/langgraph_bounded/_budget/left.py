"""`remaining`: what is left of the budgets around the code that is running."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .. import _clock, _run
from .._langgraph import current_task
from . import limits, marks
from .budget import Budget
from .channel import account_of
from .meter import current_meter, standing
from .run import Account
from .wiring import is_in_loop


class Remaining(NamedTuple):
    """What is left. `None` where there is no limit."""

    seconds: float | None
    """Until the deadline."""
    tokens: int | None
    """Less what other workers have reserved."""


def _budgets_of_loops(account: Account | None) -> Iterator[tuple[Budget, Account]]:
    while account and (invocation := account.run.invocation):
        for source in invocation.node_names:
            for routing in map(marks.routing_of, (invocation.node(source), *invocation.routers(source))):
                if routing and isinstance(routing.budget, Budget) and is_in_loop(invocation, account.node, source):
                    yield routing.budget, account
        account = account.run.parent


def _budgets_in_view() -> list[tuple[Budget, Account]]:
    meter = current_meter.get()
    meters = list(meter.chain()) if meter else []
    if around := [(meter.budget, meter.account) for meter in meters if meter.budget]:
        return around
    task = current_task()
    account = account_of(task) if task else None
    if account and account.budget:
        return [(account.budget, account)]
    accounts = dict.fromkeys([account, *(meter.account for meter in meters)])
    return [found for account in accounts for found in _budgets_of_loops(account)]


def remaining() -> Remaining:
    """The seconds and tokens left, for timeouts and `max_tokens`.

    They are those of the `@bounded`, `@bounded_command` or `BoundedMiddleware` around the caller. Without one,
    they are those of the routers whose loops the node is in, unless their budget is a function.
    """
    meter = current_meter.get()
    seconds, tokens = [], []
    for budget, account in _budgets_in_view():
        used, reserved = standing(account, meter)
        if (left := limits.seconds_left(budget, used.seconds, _clock.now())) is not None:
            seconds.append(max(0.0, left))
        if budget.tokens is not None:
            tokens.append(max(0, budget.tokens - used.tokens - reserved))
    return Remaining(min(seconds, default=None), min(tokens, default=None))


_run.read_deadline_with(lambda: remaining().seconds)
