"""Holds model calls to the quotas around them, and charges those quotas once for each call and each `spend`."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol, cast

from langchain_core.runnables.config import ensure_config

from .._budget import limits
from .._budget.budget import Budget, resolved
from .._budget.quota import NOTHING, Claim, Limits, Quantity, picodollars
from .._budget.tally import LastCall, Totals
from .._errors import BoundedError, LedgerError, UncaughtLedgerError, UncaughtUsageError, UsageError
from .._langgraph.task import Task
from .._metering import prices
from .._metering.usage import Usage
from .._metering.usage_reader import UsageReader
from .._quotas.count import Allowance
from .._quotas.holds import Holds, charge, distinct
from .._quotas.quota import Quota
from .._quotas.requests import Hold
from .._shared import clock
from .._shared.context import given_config, given_runtime
from .._shared.threads import is_on_event_loop
from . import roles
from .run import Account
from .scope import Scope
from .state import state_for
from .wiring import bounded_loops, is_in_loop

# What a run's first call holds beyond its prompt.
_FIRST_REPLY_TOKENS = 4000

# By the name that a model is asked for, the name in its replies, which may be the only one with a price.
_served_as: dict[str, str] = {}
# The names that models are asked for by, whose last reply had no price under any name.
_unpriced: set[str] = set()


class HeldQuotas(NamedTuple):
    """A budget's quotas, as they apply to one call of a node or tool."""

    budget: Budget
    allowances: list[Allowance]
    refuse: Callable[[str, str], BaseException] | None
    """From a reason and a detail to the error that stops the call. Without it, the quotas are only charged."""


class MeteredCall(Protocol):
    """What this file uses of a `ModelCall`."""

    scopes: list[Scope]
    usage_reader: UsageReader
    node_path: str
    quotas: QuotaCall | None
    begun_here: list[Any]
    has_streamed: bool

    @property
    def prompt_tokens(self) -> int: ...
    def as_input(self, tokens: int) -> Totals: ...


def allowances_of(task: Task | None, budget: Budget) -> list[Allowance]:
    """Find the scope and the limits of each quota, from the task's config and runtime."""
    if not budget.quotas:
        return []
    config = task.config if task else ensure_config(given_config.get())
    with runtime_of(task):
        return [cast("Quota", quota)._allowance_in(config) for quota in budget.quotas]


@contextmanager
def runtime_of(task: Task | None) -> Iterator[None]:
    """Give budget and scope functions this task's runtime, even from inside a sub-agent that has another."""
    token = given_runtime.set(task.runtime if task else given_runtime.get())
    try:
        yield
    finally:
        given_runtime.reset(token)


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
            invocation.remembered(is_in_loop, account.node, source) or roles.is_stop_node(invocation.node(account.node))
        ):
            with runtime_of(task):
                budget = resolved(routing.budget, lambda: state_for(task, None))
            yield from allowances_of(task, budget)


def _quotas_around(scopes: Sequence[Scope]) -> tuple[list[tuple[Scope, HeldQuotas]], list[Allowance]]:
    """The scopes that have quotas, innermost first, and each count that is charged for what is spent in them."""
    holders = [(scope, held) for scope in scopes if (held := scope.held_quotas())]
    tasks = {scope.account: scope.task for scope in scopes}
    of_routers = [allowance for account, task in tasks.items() for allowance in _of_routers(task, account)]
    allowances = [allowance for _, held in holders for allowance in held.allowances] + of_routers
    for allowance in of_routers:
        _hand_to_holder(allowance, holders)
    return holders, distinct(allowances)


def _hand_to_holder(of_router: Allowance, holders: list[tuple[Scope, HeldQuotas]]) -> None:
    """The innermost holder of a quota's name holds a router's too, which may have another scope or a tighter limit."""
    for index, (scope, held) in enumerate(holders):
        if held.refuse and any(allowance.name == of_router.name for allowance in held.allowances):
            holders[index] = scope, held._replace(allowances=[*held.allowances, of_router])
            return


def _tenants(allowances: Sequence[Allowance]) -> dict[str, object]:
    return {allowance.name: allowance.logged_scope for allowance in allowances}


def charge_spend_to_quotas(scopes: Sequence[Scope], spent: Totals) -> dict[str, object]:
    """Queue the charges, and return each quota's scope value."""
    _, allowances = _quotas_around(scopes)
    if allowances:
        quantity = Quantity(spent.tokens, picodollars(spent.cost))
        scopes[0].charges_under_way.extend([charge(allowance, quantity) for allowance in allowances])
    return _tenants(allowances)


class QuotaCall:
    """One model call under quotas. Call `admit` or `aadmit`, and then `settle`, however the call ends.

    Args:
        holders: The scopes around the call that have quotas.
        allowances: Each count that is charged for the call, whether or not it is held.
    """

    def __init__(
        self,
        call: MeteredCall,
        holders: list[tuple[Scope, HeldQuotas]],
        allowances: list[Allowance],
    ) -> None:
        self._call, self._scopes, self._allowances = call, call.scopes, allowances
        self._holders = [(scope, held) for scope, held in holders if held.refuse]
        self._holds: Holds | None = None
        self.scopes = _tenants(allowances)
        self._cost_quota = next((each.name for each in allowances if each.limits.cost < math.inf), None)
        """The name of a quota that limits cost, and so needs the model's price."""
        if self._cost_quota:
            self._assume_served_name()

    @classmethod
    def around(cls, call: MeteredCall) -> QuotaCall | None:
        """`None` if no quota applies to the call."""
        holders, allowances = _quotas_around(call.scopes)
        return cls(call, holders, allowances) if allowances else None

    def admit(self) -> None:
        """Take the holds, or raise."""
        with self._admitting() as holds:
            holds.take(0 if is_on_event_loop() else self._seconds_left())

    async def aadmit(self) -> None:
        with self._admitting() as holds:
            await holds.atake(self._seconds_left())

    @contextmanager
    def _admitting(self) -> Iterator[Holds]:
        if self._call.usage_reader.models[-1] in _unpriced:
            self._require_price()
        if failure := next(filter(None, (scope.failure for scope in self._scopes)), None):
            raise failure
        # A stream that has begun goes on only when its reader does, which may be the code that makes this call.
        nearby: list[Any] = [other for scope in self._scopes for other in list(scope.calls_under_way)]
        streams = [other for other in nearby if getattr(other, "has_streamed", False)]
        own = {other.quotas._holds for other in (*streams, *self._call.begun_here) if other.quotas} - {None}
        allowances = distinct(allowance for _, held in self._holders for allowance in held.allowances)
        holds = self._holds = Holds(allowances, self._claim(), own)
        try:
            yield holds
        except LedgerError as error:
            raise self._fail(UncaughtLedgerError(*error.args)) from error.__cause__
        except asyncio.CancelledError:
            if holds.obstacle and self._seconds_left() <= 0:
                self._refusal(holds.obstacle)  # The deadline has ended the wait, but the quota is the reason.
            raise
        if holds.obstacle:
            raise self._refusal(holds.obstacle)

    def _refusal(self, obstacle: Hold) -> BaseException:
        """Stop the outermost budget whose own limit has no room. A sub-agent's tighter limit stops only that agent."""
        count, required = obstacle.allowance.count_key, obstacle.required
        named = [
            (held, each) for _, held in reversed(self._holders) for each in held.allowances if each.count_key == count
        ]
        held, allowance = min(named, key=lambda pair: pair[1].limits.allow(required))
        assert held.refuse
        return held.refuse("quota", allowance.name)

    def _fail(self, error: BoundedError) -> BoundedError:
        """Make the scopes raise `error` when they end, even if the code inside them has caught it."""
        for scope in (self._scopes[0], *(scope for scope, _ in self._holders)):
            scope.failure = scope.failure or error
        return error

    def _seconds_left(self) -> float:
        budgets = [(scope.account, scope.budget) for scope in self._scopes if scope.budget]
        budgets += [(scope.account, held.budget) for scope, held in self._holders]
        lefts = (limits.seconds_left(budget, account.used().seconds, clock.now()) for account, budget in budgets)
        return min((left for left in lefts if left is not None), default=math.inf)

    def _claim(self) -> Claim:
        """The run's last call and the prompt's growth, or for a first call its prompt and a long reply."""
        last, prompt = self._last_call_of_run(), self._call.prompt_tokens
        needed = Totals(last.tokens, last.cost) if last else Totals()
        if growth := limits.large_growth(prompt, last or LastCall()):
            needed = needed.plus(self._call.as_input(growth))
        claim = Claim(Quantity(int(needed.tokens), picodollars(needed.cost), 1))
        if last:
            return claim
        price = self._price(Usage(prompt, _FIRST_REPLY_TOKENS))
        wanted = Limits(prompt + _FIRST_REPLY_TOKENS, math.inf if price is None else picodollars(price), 1)
        return claim._replace(wanted=wanted)

    def _last_call_of_run(self) -> LastCall | None:
        """The run's last call under quotas, whichever node made it."""
        accounts = [account for scope, _ in self._holders for account in scope.account.with_callers()]
        for tally in (tally for account in accounts for tally in (account.entry, account.run.tally)):
            if spend := tally.get("last_spend"):
                # Prompts are kept by node, so the spend tells which of them was that call's.
                by_node = [LastCall(*call) for call in tally.get("last_calls", {}).values()]
                prompts = [call.prompt for call in by_node if [call.tokens, call.cost] == list(spend)]
                own = self._scopes[0].account.last_call(self._call.node_path)
                return LastCall(max(prompts, default=own.prompt), int(spend[0]), spend[1])
        return None

    def _price(self, usage: Usage) -> float | None:
        return prices.cost_of(usage, self._call.usage_reader)

    def _assume_served_name(self) -> None:
        """Let earlier replies price a call whose own has not come, or is cut short before it names the model."""
        model = self._call.usage_reader
        if (
            (served := _served_as.get(model.models[-1]))
            and served not in model.models
            and self._price(Usage(1, 1)) is None
        ):
            model.assume_name(served)

    def _learn_price(self) -> None:
        """Remember what a whole reply has shown of its model's name and price."""
        model = self._call.usage_reader
        if model.has_replied:
            _served_as[model.models[-1]] = model.models[0]
            (_unpriced.add if self._price(Usage(1, 1)) is None else _unpriced.discard)(model.models[-1])

    def _require_price(self) -> None:
        """Fail if a quota limits cost and the model has no price."""
        if self._cost_quota and self._price(Usage(1, 1)) is None:
            try:
                prices.require_prices(self._call.usage_reader.models[:1], f"The quota {self._cost_quota!r}")
            except UsageError as error:
                self._fail(UncaughtUsageError(*error.args))

    def settle(self, spent: Totals | None, calls: int = 1) -> None:
        """Give back the holds, and charge what the call spent if it was served. It never waits."""
        quantity = Quantity(max(spent.tokens, 0), picodollars(max(spent.cost, 0)), calls) if spent else NOTHING
        holds, self._holds = self._holds, None
        charges = holds.settle(quantity) if holds else []
        if spent:
            held = {allowance.count_key for allowance in holds.allowances} if holds else set()
            charges += [
                charge(allowance, quantity) for allowance in self._allowances if allowance.count_key not in held
            ]
            if self._cost_quota:
                self._learn_price()
                self._require_price()
        self._scopes[0].charges_under_way.extend(charges)
