"""A worker's hold on a running record."""

from __future__ import annotations

import logging
import math
import time

from .._errors import LedgerError
from .._log import log_event
from ..ledgers import Ledger, Row

_RENEWALS_PER_LEASE = 4
_RETRY_SECONDS = 5


class Lease:
    """Its times are real ones: a test that moves the library's clock does not move the store's."""

    def __init__(self, ledger: Ledger, name: str, row: Row, seconds: float, claimed_at: float) -> None:
        self.row = row
        self._ledger = ledger
        self._name = name
        self._seconds = seconds
        self._confirmed_at = claimed_at
        self._lapsed = False
        self._threads = ledger._threads.get()
        self.due = claimed_at + seconds / _RENEWALS_PER_LEASE

    def begin(self) -> bool:
        """Start renewing. False if the claim took so long that the record is no longer this worker's."""
        if (now := time.monotonic()) > self._confirmed_at + self._seconds / 2:
            if not self._ledger._ask(self._ledger.replace, self.row, self.row.token):
                return False
            self._confirmed_at = now
        self._threads.keep(self)
        return True

    def renew(self) -> None:
        started = time.monotonic()
        try:
            held = self._ledger._ask(self._ledger.replace, self.row, self.row.token)
        except LedgerError as error:
            self._log(logging.WARNING, "lease_not_renewed", "Could not renew a write's lease", error)
        else:
            if not held:
                self.due = math.inf
                return
            self._lapsed = self._has_lapsed()
            self._confirmed_at = started
        self.due = started + self._seconds / _RENEWALS_PER_LEASE

    def abandon(self) -> None:
        """Stop renewing. Unless it was ended, the record lapses."""
        self._threads.drop(self)

    def end(self, outcome: Row | None) -> bool:
        """Record the outcome, or with `None` release the record. False if that was not possible."""
        try:
            return self._end(outcome)
        except LedgerError as error:
            message = "Could not save a write's outcome, so the ledger will list it as unknown"
            self._log(logging.WARNING, "write_not_saved", message, error)
            return False
        finally:
            self.abandon()

    def _end(self, outcome: Row | None) -> bool:
        lapsed = self._has_lapsed()
        try:
            held, saved = self._save(outcome)
        except LedgerError:
            # A lapse says "unknown" just as well, and a cancelled caller should not be kept waiting.
            if self._ledger._closed or (outcome and not outcome.done):
                raise
            from tenacity import Retrying, stop_after_delay, wait_exponential

            again = Retrying(stop=stop_after_delay(_RETRY_SECONDS), wait=wait_exponential(0.05, max=0.5), reraise=True)
            held, saved = again(self._save, outcome)
        if lapsed or not held:
            message = "A write finished late, after it had lost its lease. Check that it was not repeated"
            log_event(logging.ERROR, "write_late", message, name=self._name, write=self.row.id, saved=saved)
        return saved

    def _save(self, outcome: Row | None) -> tuple[bool, bool]:
        """Whether the record was still this worker's, and whether it now has this outcome."""
        ledger, row = self._ledger, self.row
        if outcome is None:
            gone = ledger._ask(ledger.delete, row.id, row.token) or not self._has_lapsed()
            return gone, gone
        if ledger._swap(outcome, row.token):
            return True, True
        # It was released, or the store lost it. If nobody has claimed it since, this still stops a repeat.
        return False, ledger._ask(ledger.insert, outcome).token == outcome.token

    def _has_lapsed(self) -> bool:
        return self._lapsed or time.monotonic() > self._confirmed_at + self._seconds

    def _log(self, level: int, event: str, message: str, error: LedgerError) -> None:
        cause = type(error.__cause__ or error).__name__
        log_event(level, event, message, name=self._name, write=self.row.id, error=cause)
