"""A count: what one scope has spent of one quota, and what is held. The ledger keeps it as one row."""

from __future__ import annotations

import functools
import hashlib
import json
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
        }
        is_for_ever = any(self.spent) and self.ends_at is None
        ttl = None if is_for_ever else (self.ends_at or self.now) - self.now + RECEIPT_SECONDS
        return Row(self.allowance.row_id, new_token(), True, json.dumps(body, separators=(",", ":")), ttl=ttl)


def read_count(allowance: Allowance) -> tuple[Count, str]:
    """The count, and the token that a change to it needs. It takes one round trip.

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
            if written_at > now - RECEIPT_SECONDS
        }
        count = Count(
            allowance, now, Quantity(*body["spent"]), Quantity(*body["smallest_call"]), body["ends_at"], entries
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise LedgerError(
            f"The count of the quota {allowance.name!r} is damaged. Restore the row {row.id}, or delete it."
        ) from None
    if count.ends_at is not None and now >= count.ends_at:
        count.forgive()
    return count, row.token
