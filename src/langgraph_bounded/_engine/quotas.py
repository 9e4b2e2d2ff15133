"""Holds model calls to the quotas around them, and charges those quotas once for each call and each `spend`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, cast

from langchain_core.runnables.config import ensure_config

from .._budget import limits
from .._budget.budget import Budget, counted
from .._budget.holds import Claim, Verdict
from .._budget.quota import Limits, Quantity, picodollars
from .._budget.tally import Totals
from .._errors import BoundedError, UncaughtUsageError, UsageError
from .._langgraph.invocation import Invocation
from .._langgraph.task import Task
from .._metering import prices
from .._metering.usage_reader import UsageReader
from .._quotas.clerk import clerk_of
from .._quotas.count import Allowance, distinct
from .._quotas.line import Change, CountLine
from .._quotas.quota import Quota
from .._shared.context import given_config
from .forecasts import Forecast, LastCall
from .roles import roles_of
from .run import Account
from .scope import Scope
from .state import budget_for, runtime_of
from .trial import note_would_stop, warn_of_lack
from .waiting import LONGEST_WAIT_SECONDS, HoldOfWork, Refusal
from .wiring import bounded_loops, is_in_loop


class HeldQuotas(NamedTuple):
    """A budget's quotas, as they apply to one call of a node or tool."""

    budget: Budget
    allowances: list[Allowance]
    refuse: Callable[[str, str], BaseException] | None
    """From a reason and a detail to the error that stops the call. Without it, the quotas are only charged."""

    @property
    def can_refuse(self) -> bool:
        return bool(self.refuse) and self.budget.enforce


def allowances_of(task: Task | None, account: Account, budget: Budget) -> list[Allowance]:
    """Find the scope and the limits of each quota, from the task's config and runtime."""
    if not (quotas := counted(budget).quotas):
        return []
    config = task.config if task else ensure_config(given_config.get())
    allowances = []
    for quota in cast("Sequence[Quota]", quotas):
        try:
            with runtime_of(task):
                allowance = quota._allowance_in(config)
        except UsageError:
            if budget.enforce:
                raise
            warn_of_lack(account.run, "scope", quota.name)
        else:
            allowances.append(allowance if budget.enforce else allowance._replace(is_enforced=False))
            account.run.root.tenants[allowance.name] = allowance.logged_scope
    return allowances


def note_holder(budget: Budget, scopes: Sequence[Scope]) -> None:
    """Record, in each graph around the code, that its node holds these quotas. Routers check that."""
    names = {quota.name for quota in budget.quotas}
    for account in {account for scope in scopes for account in scope.account.with_callers()}:
        if not names <= (noted := quotas_held_by(account, account.node)):
            account.add({"quotas": {account.node: sorted(names | noted)}})


def quotas_held_by(account: Account, node: str) -> set[str]:
    """The names of the quotas that a node has held in this run, as far as the account's task can see."""
    return {name for tally in (account.run.tally, account.entry) for name in tally.get("quotas", {}).get(node, ())}


def _of_routers(task: Task | None, account: Account) -> Iterator[Allowance]:
    """A router's quotas are charged for all that is metered in its loop, as the rest of its budget is."""
    invocation = account.run.invocation
    for source, routing in bounded_loops(invocation) if task else ():
        # A budget function is asked only in a run that is known to have quotas.
        has_quotas = routing.budget.quotas if isinstance(routing.budget, Budget) else "quotas" in account.run.tally
        if has_quotas and (
            invocation.remembered(is_in_loop, account.node, source)
            or roles_of(invocation.node(account.node)).ready_node == "stop_node"
        ):
            yield from allowances_of(task, account, budget_for(routing.budget, task))


def _may_have_quotas(invocation: Invocation) -> bool:
    """Whether one of the graph's routers has quotas, or a budget function."""
    return any(getattr(routing.budget, "quotas", True) for _, routing in bounded_loops(invocation))


def quotas_around(scopes: Sequence[Scope], but_not: Collection[str] = ()) -> Quotas | None:
    """The quotas of these scopes and of the routers around them, if any. Those named in `but_not` are not charged."""
    holders = [(scope, held) for scope in scopes if (held := scope.held_quotas())]
    tasks = {each.account: each.task for each in scopes if each.account.run.invocation.remembered(_may_have_quotas)}
    if not (holders or tasks):
        return None
    of_routers = [allowance for account, task in tasks.items() for allowance in _of_routers(task, account)]
    charged = distinct([allowance for _, held in holders for allowance in held.allowances] + of_routers)
    for allowance in of_routers:
        if allowance.is_enforced:
            _hand_to_holder(allowance, holders)
    return Quotas(scopes, holders, [each for each in charged if each.name not in but_not]) if charged else None


def _hand_to_holder(of_router: Allowance, holders: list[tuple[Scope, HeldQuotas]]) -> None:
    """The innermost holder of a quota's name holds a router's too, which may have another scope or a tighter limit."""
    for index, (scope, held) in enumerate(holders):
        if held.can_refuse and any(allowance.name == of_router.name for allowance in held.allowances):
            holders[index] = scope, held._replace(allowances=[*held.allowances, of_router])
            return


class QuotaHold(HoldOfWork):
    """The hold of a model call on one count.

    Args:
        allowance: With the tightest limits that any of the `holders` gives that count.
    """

    line: CountLine

    def __init__(self, allowance: Allowance, holders: list[tuple[Scope, HeldQuotas]], forecast: Forecast) -> None:
        super().__init__()
        self.allowance, self._holders, self._forecast = allowance, holders, forecast
        self._clerk = clerk_of(allowance.ledger)
        self.line = self._clerk.line_of(allowance)
        # The outermost run has seen the most calls. Its forecasts are read on the clerk's threads, without its lock.
        self._run = holders[-1][0].account.run

    def left(self) -> Limits:
        return self.allowance.limits.less(self.line.spent)

    def claim(self) -> Claim:
        forecast, line = self._forecast, self.line
        last = forecast.last_in(self._run)
        return forecast.claim(last) if last else forecast.first_claim(line.rooms.get(forecast.key), line.smallest_call)

    def ask(self) -> None:
        self.goes_first, self.may_wait = not all(own.is_reservation for own in self.own), True
        with self._clerk.lock:
            self.line = self._clerk.queue(self, self.allowance)

    def tell(self, verdict: Verdict) -> None:
        self.note_what_is_left()
        super().tell(verdict)

    def release(self) -> None:
        if self.verdict != "refused":
            self._clerk.submit(Change(self.allowance), ending=self)

    def serve_line(self) -> None:
        self._clerk.deliver_soon(self.line)

    def streamed(self, served: Quantity) -> Verdict:
        with self._clerk.lock:
            before, verdict = self.amount, self.line.judge_stream(self, served)
            if self.amount != before:
                self.serve_line()
        return verdict

    def refusal(self) -> Refusal:
        """Stop the outermost budget whose own limit has no room. A sub-agent's tighter limit stops only that agent."""
        required = self.line.spent.plus(self.required)
        _, held, allowance = min(self._named(), key=lambda each: each[2].limits.allow(required))
        assert held.refuse
        return Refusal(held.refuse, "quota_busy" if self.verdict == "blocked" else "quota", allowance.name)

    def patience(self) -> float:
        """A wrap-up and other middleware are not held to the deadline, but they do not wait beyond it."""
        lefts = [limits.seconds_left(held.budget, scope.account.worked()) for scope, held in self._holders]
        return min([LONGEST_WAIT_SECONDS, *(left for left in lefts if left is not None)])

    def note_what_is_left(self) -> None:
        """For `remaining()`."""
        tightest = Limits()
        for scope, _, allowance in self._named():
            tightest = tightest.tighter(allowance.limits)
            scope.account.run.root.quotas_left[allowance.count_key] = tightest.less(self.line.spent)

    def _named(self) -> list[tuple[Scope, HeldQuotas, Allowance]]:
        """The holders of this count, outermost first."""
        every = [(scope, held, each) for scope, held in reversed(self._holders) for each in held.allowances]
        return [named for named in every if named[2].count_key == self.allowance.count_key]


class Quotas:
    """The quotas around one model call or `spend`."""

    _tried_call: tuple[Forecast, LastCall | None, list[float]] | None = None
    """What was known when the call began, and the seconds of each run that tries a quota."""

    def __init__(self, scopes: Sequence[Scope], holders: list[tuple[Scope, HeldQuotas]], charged: list[Allowance]):
        self._scopes, self._charged = scopes, charged
        self._holders = [(scope, held) for scope, held in holders if held.can_refuse]
        self._tried = [(scope, each) for scope, held in holders for each in held.allowances if not each.is_enforced]
        self.tenants = {allowance.name: allowance.logged_scope for allowance in charged}
        self.on_cost = [each for each in (*charged, *(each for _, each in self._tried)) if each.limits.cost < math.inf]
        """Those that need the model's price."""

    def holders(self) -> list[Scope]:
        return [scope for scope, _ in self._holders]

    def begin_call(self, forecast: Forecast) -> None:
        if self._tried:
            runs = [scope.account.run for scope, _ in self._tried]
            self._tried_call = forecast, forecast.last_in(runs[-1]), [run.seconds() for run in runs]

    def _judge_tried(self, change: Change) -> Future[None]:
        """A quota that is tried is not asked before a call. The charge finds out whether there had been room."""
        judged = Future[None]()

        def judge(answer: Future[Any]) -> None:
            try:
                for number, (scope, tried) in enumerate(self._tried):
                    if tried.count_key == change.allowance.count_key:
                        self._note_verdict(scope.account, tried, number, change)
            finally:
                judged.set_result(None)

        judged.set_running_or_notify_cancel()
        change.answer.add_done_callback(judge)
        return judged

    def _note_verdict(self, account: Account, tried: Allowance, number: int, change: Change) -> None:
        if not (found := change.answer.result() and change.found):
            warn_of_lack(account.run, "ledger", tried.name)
        elif self._tried_call:
            (forecast, last, seconds), (spent, smallest_call) = self._tried_call, found
            claim = forecast.claim(last) if last else forecast.first_claim(least=smallest_call)
            # A stream would have been cut where it passed the limit.
            needed = claim.needed.at_least(change.amount) if forecast.is_streamed else claim.needed
            if not tried.limits.less(spent).allow(needed.or_least()):
                note_would_stop(account, "quota", seconds[number])

    def hold_makers(self, forecast: Forecast) -> list[Callable[[], HoldOfWork]]:
        """One for each count. A global one comes last, so that it is not held while a tenant's is waited for."""
        allowances = distinct(allowance for _, held in self._holders for allowance in held.allowances)
        allowances.sort(key=lambda allowance: (allowance.scope is None, allowance.row_id))
        return [partial(QuotaHold, allowance, self._holders, forecast) for allowance in allowances]

    def charge(self, spent: Totals, calls: int, holds: Sequence[HoldOfWork], room: tuple[str, int] | None) -> None:
        """Queue a charge to each count, which takes the place of the hold there. It never waits."""
        amount = Quantity(max(spent.tokens, 0), picodollars(max(spent.cost, 0)), calls)
        by_count = {hold.allowance.count_key: hold for hold in holds if isinstance(hold, QuotaHold)}
        for allowance in self._charged:
            if (hold := by_count.get(allowance.count_key)) or any(amount):
                change = Change(hold.allowance if hold else allowance, amount, room=room)
                clerk_of(change.allowance.ledger).submit(change, ending=hold)
                self._scopes[0].charges_under_way.append(self._judge_tried(change) if self._tried else change.answer)
            if hold:
                hold.note_what_is_left()

    def note_price(self, reader: UsageReader, *, is_priced: bool) -> None:
        """After a reply without a price, fail, and refuse that model's next calls under the same counts."""
        for allowance in self.on_cost:
            unpriced = clerk_of(allowance.ledger).line_of(allowance).unpriced
            if reader.has_replied:  # A stream that broke off may only have lacked the model's full name.
                unpriced[reader.models[-1]] = None if is_priced else reader.models[0]
            if not is_priced:
                self._require_price(allowance, reader.models[0])

    def require_price(self, requested: str, forecast: Forecast) -> None:
        for allowance in self.on_cost:
            served = clerk_of(allowance.ledger).line_of(allowance).unpriced.get(requested)
            if served and not forecast.is_priced():
                self._require_price(allowance, served)
        if failure := next(filter(None, (scope.failure for scope in self._scopes)), None):
            raise failure

    def _require_price(self, allowance: Allowance, model: str) -> None:
        if not allowance.is_enforced:
            warn_of_lack(self._scopes[-1].account.run, "price", model)
            return
        try:
            prices.require_prices([model], f"The quota {allowance.name!r}")
        except UsageError as error:
            self.fail(UncaughtUsageError(*error.args))

    def fail(self, error: BoundedError) -> BoundedError:
        """Make the scopes raise `error` when they end, even if the code inside them has caught it."""
        for scope in (self._scopes[0], *self.holders()):
            scope.failure = scope.failure or error
        return error
