"""Keeps the records of running writes alive, and tells when there are more of them than it can keep.

Times here are `time.monotonic`: a test that moves the library's clock does not move the store's.
"""

from __future__ import annotations

import heapq
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from .._errors import LedgerError
from .._shared.log import log_event
from ._record import Row

# These are shares of a lease. It is renewed after a quarter, or a little earlier to join a batch. If that has not
# succeeded by `_LATE`, no new write starts, which leaves over half of the lease to catch up in.
_DUE = 1 / 4
_EARLY = 1 / 16
_LATE = 3 / 8
_RETRY = 1 / 16

_MOST_THREADS = 32
_IDLE_SECONDS = 30.0
_SECONDS_BETWEEN_WARNINGS = 30.0


class Lease:
    """A worker's claim on a running record. It lapses `seconds` after the store last confirmed it."""

    def __init__(self, name: str, row: Row, seconds: float, confirmed_at: float) -> None:
        self.name = name
        self.row = row
        self.seconds = seconds
        self._had_lapsed = False
        self._is_failing = False
        self._confirm(confirmed_at)

    def has_lapsed(self) -> bool:
        """Whether other workers could, at any time so far, have taken this one for dead."""
        return self._had_lapsed or time.monotonic() > self.lapses_at

    def renewed(self, asked_at: float) -> None:
        self._had_lapsed = self.has_lapsed()
        self._confirm(asked_at)

    def not_renewed(self, error: LedgerError) -> None:
        if not self._is_failing:
            self.log_failure("lease_not_renewed", "Could not renew a write's lease", error)
        self._is_failing = True
        self.due_at = time.monotonic() + self.seconds * _RETRY

    def log_failure(self, event: str, message: str, error: LedgerError) -> None:
        cause = type(error.__cause__ or error).__name__
        log_event(logging.WARNING, event, message, name=self.name, write=self.row.id, error=cause)

    def _confirm(self, asked_at: float) -> None:
        self._is_failing = False
        self.due_at = asked_at + self.seconds * _DUE
        self.late_at = asked_at + self.seconds * _LATE
        self.lapses_at = asked_at + self.seconds


class Renewer:
    """Renews one process's leases on threads of its own, those that are nearest to lapsing first.

    Args:
        renew: Renews the rows in one request, and returns the tokens of those that were still there.
        batch_size: The most rows that `renew` takes.
    """

    def __init__(self, renew: Callable[[Sequence[Row]], set[str]], batch_size: int) -> None:
        self._renew = renew
        self._batch_size = batch_size
        self._leases: set[Lease] = set()
        self._due: list[tuple[float, int, Lease]] = []  # A heap.
        self._tie_breaks = itertools.count()
        self._next_due_at = math.inf
        self._none_late_before = math.inf
        self._most_urgent: Lease | None = None
        self._warned_at = -math.inf
        self._changed = threading.Condition()
        self._threads: set[threading.Thread] = set()
        self._idle_threads = 0
        self._stopped = False

    def keep(self, lease: Lease) -> None:
        with self._changed:
            # Most writes end long before their first renewal, and need not wake a thread.
            if lease.due_at < self._next_due_at:
                self._wake_a_thread()
                self._next_due_at = lease.due_at
            self._none_late_before = min(self._none_late_before, lease.late_at)
            self._leases.add(lease)

    def drop(self, lease: Lease) -> None:
        # This takes no lock, because the garbage collector calls it for an abandoned coroutine.
        self._leases.discard(lease)

    def is_behind(self) -> bool:
        """Whether a renewal is late, so that one more lease might cost a running write its own. That is logged."""
        if (now := time.monotonic()) < self._none_late_before:
            return False
        with self._changed:
            urgent = self._most_urgent
            if not (urgent and urgent in self._leases and urgent.late_at <= now):
                urgent = self._most_urgent = min(self._leases.copy(), key=lambda lease: lease.late_at, default=None)
                self._none_late_before = urgent.late_at if urgent else math.inf
            if urgent is None or now < self._none_late_before:
                return False
            if should_warn := now >= self._warned_at + _SECONDS_BETWEEN_WARNINGS:
                self._warned_at = now
        if should_warn:
            message = "Leases are not renewed in time, so new writes wait. Raise lease=, or run fewer writes at once"
            log_event(logging.WARNING, "leases_behind", message, name=urgent.name, running=len(self._leases))
        return True

    def stop(self) -> None:
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
            threads = list(self._threads)
        for thread in threads:
            thread.join()

    def _work(self) -> None:
        while batch := self._next_batch():
            asked_at = time.monotonic()
            try:
                still_there = self._renew([lease.row for lease in batch])
            except LedgerError as error:
                for lease in batch:
                    lease.not_renewed(error)
            else:
                self.is_behind()  # This logs a late renewal even if no new write is waiting.
                for lease in batch:
                    if lease.row.token in still_there:
                        lease.renewed(asked_at)
                    else:
                        self.drop(lease)
            with self._changed:
                self._next_due_at = min(self._next_due_at, *(lease.due_at for lease in batch))

    def _next_batch(self) -> list[Lease]:
        """Wait until leases are due. There are none if the ledger is closed or has long been idle."""
        with self._changed:
            while not self._stopped:
                if batch := self._take_due():
                    # While this thread waits for the store, another takes the rest or watches the time.
                    with suppress(RuntimeError):  # If no thread can be started, this one will do it afterwards.
                        self._wake_a_thread()
                    return batch
                self._idle_threads += 1
                was_woken = self._changed.wait(min(self._next_due_at - time.monotonic(), _IDLE_SECONDS))
                self._idle_threads -= 1
                if not was_woken and not self._leases and self._next_due_at > time.monotonic():
                    self._next_due_at = math.inf
                    break
            self._threads.discard(threading.current_thread())
            return []

    def _take_due(self) -> list[Lease]:
        if (now := time.monotonic()) >= self._next_due_at:
            leases = self._leases.copy()
            for lease in leases:
                if lease.due_at - lease.seconds * _EARLY <= now:
                    lease.due_at = math.inf
                    heapq.heappush(self._due, (lease.lapses_at, next(self._tie_breaks), lease))
            self._next_due_at = min((lease.due_at for lease in leases), default=math.inf)
        batch: list[Lease] = []
        while self._due and len(batch) < self._batch_size:
            if (lease := heapq.heappop(self._due)[-1]) in self._leases:
                batch.append(lease)
        return batch

    def _wake_a_thread(self) -> None:
        if self._idle_threads:
            self._changed.notify()
        elif len(self._threads) < _MOST_THREADS:
            # An executor would refuse this work once the main thread has ended, while other threads still write.
            thread = threading.Thread(target=self._work, name="bounded-leases", daemon=True)
            thread.start()
            self._threads.add(thread)
