"""`Quota`: a limit over many runs and workers."""

from __future__ import annotations

from concurrent.futures import Future
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from typing import Any

from langchain_core.runnables import RunnableConfig

from .._budget.quota import BaseQuota, Limit, Limits, Period, dollars
from .._errors import UsageError
from .._shared.arguments import Scope, check_scope, scope_parts, scope_value
from .._shared.threads import until_done
from ..ledgers import Ledger
from .clerk import clerk_of
from .count import Allowance, Count, row_id
from .line import Change, Reading, Request


@dataclass(frozen=True)
class QuotaStatus:
    """What one scope has spent of a quota in the current period, and what is left.

    What is left ignores the holds of calls under way, stops at 0, and is `None` without that limit.

    Example:
        ```python
        status = daily.status("acme")
        print(f"{status.tokens_left} tokens left until {status.resets_at}")
        ```
    """

    tokens: int
    """The tokens that were spent."""
    cost: float
    """What was spent, in USD."""
    calls: int
    """Model calls that were served."""
    tokens_left: int | None
    """What is left of `tokens`."""
    cost_left: float | None
    """What is left of `cost`."""
    calls_left: int | None
    """What is left of `calls`."""
    resets_at: datetime | None
    """When the period ends, in the quota's `timezone`. `None` if the quota never resets."""
    exhausted: bool = False
    """Whether a new run's first short call would be refused, so that a service can turn the request away."""


class Quota(BaseQuota):
    """A limit on what a conversation, a user or a tenant may spend, over all runs and workers.

    The count is kept in the ledger under the quota's name, `per` and scope value, so any number of `Quota`
    objects and processes can share it. Limits are not stored, and a changed one counts at once.

    Args:
        name: Names the count, and is the `detail` of a run that the quota stops.
        ledger: Where the count is kept.
        scope: `"global"`, `"thread"`, or a function from the config to a tenant. If it has a second parameter
            named `runtime`, it is given LangGraph's.
        per: `"hour"`, `"day"` or `"month"`, as calendar periods by the ledger's clock. `None` never resets.
        tokens: The most input and output tokens. Each limit is a number, or a function from the scope's value
            to a number or `None`.
        cost: The most USD.
        calls: The most model calls.
        timezone: Where the periods begin and end.

    Example:
        ```python
        daily = Quota("daily", ledger=ledger, scope=lambda config: config["configurable"]["tenant"], per="day", cost=5)
        agent = create_agent(model, tools, middleware=[BoundedMiddleware(Budget(quotas=[daily]))])
        daily.status("acme").cost_left
        ```
    """

    def __init__(
        self,
        name: str,
        *,
        ledger: Ledger,
        scope: Scope,
        per: Period | None = None,
        tokens: Limit = None,
        cost: Limit = None,
        calls: Limit = None,
        timezone: tzinfo = UTC,
    ) -> None:
        super().__init__(name, per, timezone, tokens=tokens, cost=cost, calls=calls)
        if not isinstance(ledger, Ledger):
            raise TypeError(f"ledger must be what open_ledger(url) returns, not a {type(ledger).__name__}")
        check_scope(scope)
        self._ledger, self._scope = ledger, scope

    def status(self, scope: object = None) -> QuotaStatus:
        """Say what a scope has spent in the current period, as in `daily.status("acme").tokens_left`.

        Args:
            scope: The thread's id, or what the scope function returns. A global quota takes none.

        Raises:
            LedgerError: The ledger failed.
        """
        reading = Reading(self._allowance(self._named(scope)))
        return _status(self._submit(reading).result())

    def reset(self, scope: object = None) -> None:
        """Forgive what a scope has spent in the current period, as in `daily.reset("acme")`.

        Calls that are under way keep their holds, and are charged when they end.

        Args:
            scope: As for `status`.

        Raises:
            LedgerError: The ledger failed.
        """
        self._forgive(scope).result()

    async def astatus(self, scope: object = None) -> QuotaStatus:
        """`status`, without blocking the event loop."""
        reading = Reading(self._allowance(self._named(scope)))
        await until_done(self._submit(reading))
        return _status(reading.answer.result())

    async def areset(self, scope: object = None) -> None:
        """`reset`, without blocking the event loop."""
        await until_done(forgiven := self._forgive(scope))
        forgiven.result()

    def _allowance_in(self, config: RunnableConfig) -> Allowance:
        """The quota as it applies to the run that has this config."""
        try:
            return self._allowance(scope_value(self._scope, config))
        except UsageError as error:
            raise UsageError(f"The quota {self.name!r} cannot be held. {error}") from error

    def _allowance(self, scope: object, limits: Limits | None = None) -> Allowance:
        id = row_id(self.name, self.per, scope_parts(scope))
        return Allowance(self._ledger, self.name, self.per, self.timezone, scope, id, limits or self._limits_for(scope))

    def _named(self, scope: object) -> object:
        """Check the scope that `status` or `reset` was given."""
        if self._scope == "global":
            if scope is not None:
                raise TypeError(f"The quota {self.name!r} is global, so status() and reset() take no argument.")
        elif not scope_parts(scope):
            whose = "the thread's id" if self._scope == "thread" else "the tenant, as the scope function returns it"
            raise (ValueError if isinstance(scope, str) else TypeError)(
                f"The quota {self.name!r} has a count for each scope. Pass {whose}: a str, int or UUID that is "
                "not empty, or a tuple of them."
            )
        return scope

    def _forgive(self, scope: object) -> Future[Any]:
        # A tenant that has no plan any more can still be reset.
        return self._submit(Change(self._allowance(self._named(scope), Limits()), forgives=True))

    def _submit(self, request: Request) -> Future[Any]:
        clerk_of(self._ledger).submit(request)
        return request.answer


def _status(count: Count) -> QuotaStatus:
    spent, resets_at, left = count.spent, count.resets_at(), count.allowance.limits.less(count.spent)
    return QuotaStatus(
        tokens=spent.tokens,
        cost=dollars(spent.cost),
        calls=spent.calls,
        tokens_left=left.whole_tokens(),
        cost_left=left.usd(),
        calls_left=left.whole_calls(),
        resets_at=None if resets_at is None else datetime.fromtimestamp(resets_at, count.allowance.timezone),
        exhausted=count.is_exhausted(),
    )
