"""A count: what one scope has spent of one quota, and what is held. The ledger keeps it as one row."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import tzinfo
from typing import NamedTuple
from uuid import UUID

from .._budget.quota import NOTHING, Limits, Period, Quantity, period_end, total
from .._errors import LedgerError
from .._shared.log import printable
from ..ledgers import Ledger, Row
from ..ledgers._record import new_token

FORMAT = 1

LEASE_SECONDS = 20.0
"""How long a process's holds count after it last wrote them."""

RECEIPT_SECONDS = 300.0
"""How long a count remembers which of a process's charges it has."""
_RECEIPTS = 32
"""For how many processes without a hold it remembers that, so that short jobs do not make the row grow."""
# A process that stopped writing while it had a hold may be cut off from the ledger, with a charge in doubt.
_CUT_OFF_SECONDS = 86_400.0

WAITER_SECONDS = 3.0
"""How long a process's first waiter keeps its place after it was last written."""


class Allowance(NamedTuple):
    """A quota as it applies to one scope: where its count is, and the limits of that scope's plan."""

    ledger: Ledger
    name: str
    per: Period | None
    timezone: tzinfo
    scope: object
    """As the scope function gave it. `None` for a global quota."""
    row_id: str
    limits: Limits
    is_enforced: bool = True

    @property
    def count_key(self) -> tuple[object, str]:
        """It is equal for allowances that share a count."""
        return self.ledger._address or id(self.ledger), self.row_id

    @property
    def logged_scope(self) -> object:
        """The scope value, with control characters escaped as in every field of a log record."""
        parts = self.scope if isinstance(self.scope, tuple) else (self.scope,)
        safe = tuple(printable(part) if type(part) is str else part for part in parts)
        return safe if isinstance(self.scope, tuple) else safe[0]


def distinct(allowances: Iterable[Allowance]) -> list[Allowance]:
    """One allowance for each count, with the tightest limits that any enforced one gives it."""
    by_count: dict[tuple[object, str], Allowance] = {}
    for allowance in sorted(allowances, key=lambda allowance: not allowance.is_enforced):
        first = by_count.setdefault(allowance.count_key, allowance)
        if first.is_enforced == allowance.is_enforced:
            by_count[allowance.count_key] = first._replace(limits=first.limits.tighter(allowance.limits))
    return list(by_count.values())


@functools.lru_cache(maxsize=1024)
def row_id(name: str, per: Period | None, scope: tuple[str, ...]) -> str:
    """A digest, so that no tenant's name reaches SQL or a Redis key. A write's id is never of version 5."""
    digest = hashlib.sha256(json.dumps(["quota", name, per, *scope]).encode()).digest()
    return str(UUID(bytes=digest[:16], version=5))


class Entry(NamedTuple):
    """What one process last wrote to a count. Only that process changes it, so writing it twice does no harm."""

    written_at: float
    last_change: int
    """The number of its latest change that the count has. After a lost reply, this says what got through."""
    held: Quantity
    """The sum of its holds."""


class Waiter(NamedTuple):
    """The first call that waits in one process. Later calls of other processes leave room for it."""

    written_at: float
    since: float
    amount: Quantity


@dataclass
class Count:
    """A count as it stands at `now`, by the ledger's clock."""

    allowance: Allowance
    now: float
    spent: Quantity = NOTHING
    smallest_call: Quantity = NOTHING
    ends_at: float | None = None
    """When `spent` is forgotten. Holds outlast that, as their calls will be charged to the next period."""
    entries: dict[str, Entry] = field(default_factory=dict)
    waiters: dict[str, Waiter] = field(default_factory=dict)
    """Version 0.2.0 does not know of them, and drops them when it writes."""
    token: str = ""
    """That of the row which it was read from, or written as."""

    def move_to(self, now: float, process: str) -> None:
        """Forget what has run out by `now`, but never the entry of the process that is reading."""
        self.now = now
        if self.ends_at is not None and now >= self.ends_at:
            self.forgive()
        self.waiters = {name: each for name, each in self.waiters.items() if each.written_at > now - WAITER_SECONDS}
        others = sorted(((entry, name) for name, entry in self.entries.items() if name != process), reverse=True)
        idle = [each for each in others if not any(each[0].held)]
        lapsed = [each for each in others if any(each[0].held) and each[0].written_at <= now - LEASE_SECONDS]
        for entries, seconds in ((idle, RECEIPT_SECONDS), (lapsed, _CUT_OFF_SECONDS)):
            for place, (entry, name) in enumerate(entries):
                if place >= _RECEIPTS or entry.written_at <= now - seconds:
                    del self.entries[name]

    def would_show(self, process: str, sent_at: float) -> bool:
        """Whether the count would still have the receipt, if a write that the process sent then had got through."""
        later = sum(entry.written_at >= sent_at for entry in self.entries.values())
        return process in self.entries or (self.now < sent_at + RECEIPT_SECONDS and later < _RECEIPTS)

    def is_exhausted(self) -> bool:
        return not self.allowance.limits.less(self.spent).allow(self.smallest_call.or_least())

    def charge(self, amount: Quantity) -> None:
        if not any(amount):
            return
        if amount.calls:
            self.smallest_call = Quantity(*map(min, self.smallest_call, amount)) if self.spent.calls else amount
        self.spent = self.spent.plus(amount)
        self.ends_at = self.resets_at()

    def forgive(self) -> None:
        self.spent, self.smallest_call, self.ends_at = NOTHING, NOTHING, None

    def resets_at(self) -> float | None:
        per = self.allowance.per
        return None if per is None else self.ends_at or period_end(per, self.allowance.timezone, self.now)

    def held_by_others(self, process: str) -> Quantity:
        lapsed = self.now - LEASE_SECONDS
        others = (entry for other, entry in self.entries.items() if other != process)
        return total(entry.held for entry in others if entry.written_at > lapsed)

    def row(self) -> Row:
        """The row is marked as done, so that no version of the library takes it for an unknown write."""
        body = {
            "format": FORMAT,
            "quota": self.allowance.name,
            "spent": self.spent,
            "smallest_call": self.smallest_call,
            "ends_at": self.ends_at,
            "entries": self.entries,
            **({"waiters": self.waiters} if self.waiters else {}),
        }
        is_for_ever = any(self.spent) and self.ends_at is None
        receipts = _CUT_OFF_SECONDS if any(any(entry.held) for entry in self.entries.values()) else RECEIPT_SECONDS
        ttl = None if is_for_ever else (self.ends_at or self.now) - self.now + receipts
        return Row(self.allowance.row_id, new_token(), True, json.dumps(body, separators=(",", ":")), ttl=ttl)


def read_count(allowance: Allowance) -> Count:
    """The count, in one round trip.

    It reads by inserting an empty count, because `get` does not tell the ledger's time if there is no row.
    """
    ledger = allowance.ledger
    row = ledger._ask(ledger.insert, Count(allowance, 0).row())
    now = max(row.read_at, row.updated_at)
    try:
        body = json.loads(row.body)
        if body["format"] != FORMAT:
            raise LedgerError(
                f"The count of the quota {allowance.name!r} has format {body['format']!r}, but this version of "
                f"langgraph-bounded reads format {FORMAT}. A newer version wrote it: upgrade langgraph-bounded."
            )
        entries = {
            process: Entry(written_at, last_change, Quantity(*held))
            for process, (written_at, last_change, held) in body["entries"].items()
        }
        waiters = {
            process: Waiter(written_at, since, Quantity(*amount))
            for process, (written_at, since, amount) in body.get("waiters", {}).items()
        }
        spent, smallest_call = Quantity(*body["spent"]), Quantity(*body["smallest_call"])
        return Count(allowance, now, spent, smallest_call, body["ends_at"], entries, waiters, row.token)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise LedgerError(
            f"The count of the quota {allowance.name!r} is damaged. Restore the row {row.id}, or delete it."
        ) from None
