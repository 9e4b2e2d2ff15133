"""The base of every ledger, and what the stores share."""

from __future__ import annotations

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from .._errors import LedgerError
from .._shared.codec import Stored, Unstorable, encode
from .._shared.context import note_write
from .._shared.log import printable
from ._leases import Renewer
from ._process import PerProcess
from ._record import Record, Row, WriteRecord, done_row
from ._threads import Threads

T = TypeVar("T")


class Ledger(ABC):
    """Where `@idempotent` records its writes. Get one from `open_ledger`.

    A store supplies five operations: `insert`, `replace`, `delete`, `get` and `unfinished`. Each is atomic,
    safe to call from any thread, durable when it returns, and treats an expired row as absent. When the
    store fails they raise its own error. Async callers reach them through the ledger's worker threads.

    Example:
        ```python
        for record in ledger.unknown():
            ledger.resolve(record, "sent") if was_sent(record.key) else ledger.release(record)
        ```
    """

    _closed = False
    # Where the store is, if that is known. Ledgers that were opened at one address share their quotas' counts.
    _address: str | None = None
    # A store that takes more at once, or that can renew many leases in one request, raises these.
    _requests_at_once = 8
    _leases_per_request = 1

    @abstractmethod
    def insert(self, row: Row) -> Row:
        """Store `row` unless its id is taken, and return the row that has the id now."""

    @abstractmethod
    def replace(self, row: Row, token: str, updated_at: float | None = None) -> bool:
        """Overwrite the row with this id, keeping its `created_at`, and return whether that happened.

        It happens only if the stored row has this `token` and, where one is given, this `updated_at`.
        """

    @abstractmethod
    def delete(self, id: str, token: str, updated_at: float | None = None) -> bool:
        """Remove the row, on the same condition as `replace`, and return whether that happened."""

    @abstractmethod
    def get(self, id: str) -> Row | None:
        """Return the row with this id, if there is one."""

    @abstractmethod
    def unfinished(self) -> Iterable[Row]:
        """Return every row that is not done, in any order."""

    def unknown(self) -> list[WriteRecord]:
        """List the writes that may or may not have taken effect, oldest first."""
        rows = self._ask(lambda: sorted(self.unfinished(), key=lambda row: (row.created_at, row.id)))
        return [record.listed() for record in map(Record, rows) if record.state == "unknown"]

    def resolve(self, record: WriteRecord, result: Any) -> None:
        """Settle an unknown write as done. Later calls get `result`.

        Raises:
            LedgerError: The write is done, is running, or was attempted again since it was listed.
            TypeError: `result` cannot be stored.
        """
        try:
            stored = encode(Stored(result))
        except Unstorable as error:
            raise TypeError(f"This result cannot be stored: {error}. Pass plain data.") from error
        while True:
            found = self._still_unknown(record)
            if self._swap(done_row(found.row, stored, found.ttl), found.row.token, found.row.updated_at):
                note_write(record.id, record.name, "settled")
                return

    def release(self, record: WriteRecord) -> None:
        """Settle an unknown write as not having happened. The next call runs it.

        Raises:
            LedgerError: The write is done, is running, or was attempted again since it was listed.
        """
        while True:
            row = self._still_unknown(record).row
            if self._ask(self.delete, row.id, row.token, row.updated_at):
                note_write(record.id, record.name, "settled")
                return

    def close(self) -> None:
        """Stop the ledger's threads and close its connections. A subclass calls this, then closes its own."""
        for finish in self._before_close:
            finish()
        self._threads.get().stop()
        self._renewer.get().stop()
        self._closed = True

    async def aunknown(self) -> list[WriteRecord]:
        """`unknown`, without blocking the event loop."""
        return await self._threads.get().run(self.unknown)

    async def aresolve(self, record: WriteRecord, result: Any) -> None:
        """`resolve`, without blocking the event loop."""
        await self._threads.get().run(self.resolve, record, result)

    async def arelease(self, record: WriteRecord) -> None:
        """`release`, without blocking the event loop."""
        await self._threads.get().run(self.release, record)

    async def aclose(self) -> None:
        """`close`, without blocking the event loop."""
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()

    @cached_property
    def _threads(self) -> PerProcess[Threads]:
        return PerProcess(partial(Threads, self._requests_at_once))

    @cached_property
    def _renewer(self) -> PerProcess[Renewer]:
        return PerProcess(partial(Renewer, partial(self._ask, self._renew_leases), self._leases_per_request))

    def _renew_leases(self, rows: Sequence[Row]) -> set[str]:
        """Move `updated_at` of each row that still has its token, and return those tokens."""
        return {row.token for row in rows if self.replace(row, row.token)}

    @cached_property
    def _before_close(self) -> list[Callable[[], None]]:
        """Work that must end while the store is still open, such as a quota's queued charges."""
        return []

    def _ask(self, operation: Callable[..., T], *args: Any) -> T:
        """Every use of the store goes through here, so that any failure of it is a `LedgerError`."""
        if self._closed:
            raise LedgerError(f"{self!r} is closed. Keep it open for as long as its writes are called.")
        threads, asked_at = self._threads.get(), time.monotonic()
        try:
            answer = operation(*args)
        except LedgerError:
            raise
        except Exception as error:
            threads.note_failure(asked_at)
            # Only the first line is kept, because later lines of a server's message can quote the row.
            cause = printable(str(error).partition("\n")[0])
            raise LedgerError(f"{self!r} failed: {type(error).__name__}: {cause}") from error
        threads.note_answer()
        return answer

    def _swap(self, row: Row, token: str, updated_at: float | None = None) -> bool:
        """`replace`, also true if an earlier try got through and only its reply was lost."""
        if self._ask(self.replace, row, token, updated_at):
            return True
        found = self._ask(self.get, row.id)
        return found is not None and found.token == row.token

    def _still_unknown(self, record: WriteRecord) -> Record:
        if not isinstance(record, WriteRecord):
            raise TypeError(f"Pass one of the records of ledger.unknown(), not a {type(record).__name__}.")
        found = self._lookup(record.id)
        if found.row.token != record._token:
            raise LedgerError(
                f"The write {record.id} was attempted again since it was listed. "
                "Find out what that attempt did, and take the record from ledger.unknown() again."
            )
        return found

    def _lookup(self, id: str) -> Record:
        """The unknown record with this id. For any other, an error that says why it cannot be settled."""
        if (row := self._ask(self.get, id)) is None:
            raise LedgerError(f"There is no write {printable(id)} in {self!r}. It may have been released.")
        if (found := Record(row)).state != "unknown":
            state = "already done" if row.done else "still running"
            raise LedgerError(f"The write {id} is {state}. Only an unknown write can be settled.")
        return found
