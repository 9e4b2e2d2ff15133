"""Puts the outcome of an attempt into the ledger, in place of its running record."""

from __future__ import annotations

import logging
import time

from .._errors import LedgerError
from .._shared.log import log_event
from ..ledgers import Ledger, Row
from ..ledgers._leases import Lease

_RETRY_SECONDS = 5


def save_outcome(ledger: Ledger, lease: Lease, outcome: Row | None, ended_at: float) -> bool:
    """Store `outcome`, or with `None` release the record. Return False if a newer record is in the way.

    Args:
        ended_at: When the attempt ended, by `time.monotonic`. Retries count from then, so that saves which queue
            during an outage do not each add their own.

    Raises:
        LedgerError: The store kept failing.
    """
    had_lapsed = lease.has_lapsed()
    try:
        was_ours, saved = _save(ledger, lease, outcome)
    except LedgerError:
        seconds = ended_at + _RETRY_SECONDS - time.monotonic()
        # A lapse says "unknown" just as well, and a cancelled caller should not be kept waiting.
        if ledger._closed or seconds <= 0 or (outcome and not outcome.done):
            raise
        from tenacity import Retrying, stop_after_delay, wait_exponential

        again = Retrying(stop=stop_after_delay(seconds), wait=wait_exponential(0.05, max=0.5), reraise=True)
        was_ours, saved = again(_save, ledger, lease, outcome)
    if had_lapsed or not was_ours:
        message = "A write finished late, after it had lost its lease. Check that it was not repeated"
        log_event(logging.ERROR, "write_late", message, name=lease.name, write=lease.row.id, saved=saved)
    return saved


def _save(ledger: Ledger, lease: Lease, outcome: Row | None) -> tuple[bool, bool]:
    """Whether the record was still this worker's, and whether it now has this outcome."""
    row = lease.row
    if outcome is None:
        # Under a live lease, a record that is gone was deleted by an earlier try whose reply was lost.
        gone = ledger._ask(ledger.delete, row.id, row.token) or not lease.has_lapsed()
        return gone, gone
    if ledger._swap(outcome, row.token):
        return True, True
    # It was released, or the store lost it. If nobody has claimed it since, this still stops a repeat.
    return False, ledger._ask(ledger.insert, outcome).token == outcome.token
