"""The record of one write: the row that a store keeps, and what that row means."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from .._errors import LedgerError

FORMAT = 1


class Row(NamedTuple):
    """What a store keeps for one write. The store need not understand `body` or `result`.

    Times are seconds since the epoch by the store's clock. The store sets them, whatever it is given.

    Attributes:
        id: The primary key: 36 ASCII characters.
        token: Names this version of the row, for `replace` and `delete`: 32 ASCII characters.
        done: Whether the write is finished. `unfinished` lists the other rows.
        body: ASCII text of any length.
        result: Any bytes, of any length.
        created_at: When the row was inserted.
        updated_at: When it was last inserted or replaced.
        read_at: When it was read.
        ttl: If set, the row counts as absent this many seconds after it is written. It need not be read back.

    Example:
        ```python
        def get(self, id: str) -> Row | None:
            row = self.rows.get(id)
            return row and row._replace(read_at=time.time())
        ```
    """

    id: str
    token: str
    done: bool
    body: str
    result: bytes = b""
    created_at: float = 0.0
    updated_at: float = 0.0
    read_at: float = 0.0
    ttl: float | None = None


@dataclass(frozen=True)
class WriteRecord:
    """A write whose outcome is unknown, as `Ledger.unknown` lists it.

    Attributes:
        id: What `write_key()` returned inside the write, and what log records call it.
        name: The name given to `@idempotent`.
        scope: `"global"`, `"thread:<id>"` or `"tenant:<id>"`.
        key: The business key as text, or a tuple of texts if it has several parts.
        started_at: When the first attempt began.
        last_seen_at: The latest attempt's last sign of life.
        error_type: The class name of what it raised, or `None` if its worker fell silent.

    Example:
        ```python
        for record in ledger.unknown():
            print(record.name, record.key, record.error_type)
        ```
    """

    id: str
    name: str
    scope: str
    key: str | tuple[str, ...]
    started_at: datetime
    last_seen_at: datetime
    error_type: str | None
    _token: str = field(repr=False)


def new_token() -> str:
    return os.urandom(16).hex()


def check_format(version: object, holder: str) -> None:
    if version != FORMAT:
        raise LedgerError(
            f"{holder} has format {version!r}, but this version of langgraph-bounded reads format {FORMAT}. "
            "A newer version wrote it: upgrade langgraph-bounded. Nothing was changed."
        )


def running_row(
    id: str,
    name: str,
    scope: str,
    key: tuple[str, ...],
    compared: dict[str, str],
    lease: float,
    ttl: float | None,
    with_defaults: dict[str, str] | None = None,
) -> Row:
    """The row of an attempt that is about to begin."""
    body = {
        "format": FORMAT,
        "name": name,
        "scope": scope,
        "key": key,
        "compared": compared,
        "lease": lease,
        "ttl": ttl,
    }
    if with_defaults:
        body["with_defaults"] = with_defaults
    return Row(id, new_token(), False, json.dumps(body))


def done_row(row: Row, result: bytes, ttl: float | None) -> Row:
    return Row(row.id, new_token(), True, row.body, result, ttl=ttl)


def unknown_row(row: Row, error_type: str | None) -> Row:
    return with_body(Row(row.id, new_token(), False, row.body), error=error_type)


def with_body(row: Row, **fields: object) -> Row:
    return row._replace(body=json.dumps(json.loads(row.body) | fields))


class Record:
    """A row as it was read, and its meaning at that moment."""

    def __init__(self, row: Row) -> None:
        self.row = row
        try:
            self._body: dict[str, Any] = json.loads(row.body)
            check_format(self._body["format"], f"The record {row.id}")
            self.compared: dict[str, str] = self._body["compared"]
            self.ttl: float | None = self._body["ttl"]
            self.lease_left: float = row.updated_at + self._body["lease"] - row.read_at
        except (ValueError, KeyError, TypeError):
            raise LedgerError(f"The record {row.id} is damaged. Restore it from a backup.") from None
        self.with_defaults: dict[str, str] = self._body.get("with_defaults", {})
        self.asked: dict[str, int] = self._body.get("asked", {})
        self.error_type: str | None = self._body.get("error")

    @property
    def state(self) -> Literal["done", "running", "unknown"]:
        if self.row.done:
            return "done"
        return "unknown" if "error" in self._body or self.lease_left <= 0 else "running"

    def listed(self) -> WriteRecord:
        key = self._body["key"]
        return WriteRecord(
            self.row.id,
            self._body["name"],
            self._body["scope"],
            key[0] if len(key) == 1 else tuple(key),
            datetime.fromtimestamp(self.row.created_at, UTC),
            datetime.fromtimestamp(self.row.updated_at, UTC),
            self.error_type,
            self.row.token,
        )
