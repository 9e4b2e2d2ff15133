"""Keeps the records of running writes alive, and tells when there are more of them than it can keep.

Times here are `time.monotonic`: a test that moves the library's clock does not move the store's.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Sequence

from .._errors import LedgerError
from .._shared.log import log_event
from ._record import Row

# These are shares of a lease. Once it is due, it is renewed at the next look, with all others that are due by then.
# If that has not succeeded by `_LATE`, no new write starts, which leaves over half of the lease to catch up in.
_DUE = 3 / 16
_BETWEEN_LOOKS = 1 / 16
_LATE = 3 / 8

_MOST_THREADS = 32
_SECONDS_BETWEEN_WARNINGS = 30.0


class Lease:
    """A worker's claim on a running record. It lapses `seconds` after the store last confirmed it."""

    def __init__(self, name: str, row: Row, seconds: float, claimed_at: float) -> None:
        self.name = name
        self.row = row
        self.seconds = seconds
        self.between_looks = min(seconds * _BETWEEN_LOOKS, 1)
        self.is_being_renewed = self._had_lapsed = self._may_have_lapsed = self._is_failing = False
        self._asked_at = self._confirmed_at = claimed_at

    def time_at(self, share: float) -> float:
        """The earliest time at which this share of the lease may have passed. Renewals are planned by it."""
        return self._asked_at + self.seconds * share

    def has_lapsed(self) -> bool:
        """Whether a whole lease has ever passed without a confirmation.

        From one request to the answer to the next, the wait in a busy store's queue would count twice.
        """
        return self._had_lapsed or time.monotonic() > self._confirmed_at + self.seconds

    def may_have_lapsed(self) -> bool:
        """As `has_lapsed`, but on the safe side: the store may have taken each renewal as soon as it was sent."""
        return self._may_have_lapsed or time.monotonic() > self.time_at(1)

    def renewed(self, asked_at: float) -> None:
        self._had_lapsed, self._may_have_lapsed = self.has_lapsed(), self.may_have_lapsed()
        self._asked_at, self._confirmed_at, self._is_failing = asked_at, time.monotonic(), False

    def not_renewed(self, error: LedgerError) -> None:
        if not self._is_failing:
            self.log_failure("lease_not_renewed", "Could not renew a write's lease", error)
        self._is_failing = True

    def log_failure(self, event: str, message: str, error: LedgerError) -> None:
        self.log(logging.WARNING, event, message, error=type(error.__cause__ or error).__name__)

    def log(self, level: int, event: str, message: str, **fields: object) -> None:
        log_event(level, event, message, name=self.name, write=self.row.id, **fields)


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
        self._due: list[Lease] = []  # The most urgent is last.
        self._pause = math.inf  # The seconds between looks. It is infinite while no thread is looking.
        self._none_late_before = math.inf
        self._most_urgent: Lease | None = None
        self._warned_at = -math.inf
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._stopped = False

    def keep(self, lease: Lease) -> None:
        with self._changed:
            if lease.between_looks < self._pause:
                if self._pause == math.inf:
                    self._start(self._watch)
                self._pause = lease.between_looks
                self._changed.notify()
            self._none_late_before = min(self._none_late_before, lease.time_at(_LATE))
            self._leases.add(lease)

    def drop(self, lease: Lease) -> None:
        # This takes no lock, because the garbage collector calls it for an abandoned coroutine.
        self._leases.discard(lease)

    def is_behind(self) -> bool:
        """Whether a renewal is late, so that one more lease might cost a running write its own. That is logged."""
        if (now := time.monotonic()) < self._none_late_before:
            return False
        with self._changed:
            # Thousands of waiting writes ask this, so the leases are searched only if the last answer no longer holds.
            urgent = self._most_urgent
            if not (urgent and urgent in self._leases and urgent.time_at(_LATE) <= now):
                urgent = self._most_urgent = min(self._leases.copy(), key=lambda it: it.time_at(_LATE), default=None)
                self._none_late_before = urgent.time_at(_LATE) if urgent else math.inf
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
            self._changed.notify()
        for thread in self._threads:
            thread.join()

    def _watch(self) -> None:
        """List the leases that are due after each pause, until there are no leases. Other threads ask the store."""
        while True:
            with self._changed:
                self._changed.wait(0 if self._stopped else self._pause)
                leases, now = set() if self._stopped else self._leases.copy(), time.monotonic()
                self._pause = min((lease.between_looks for lease in leases), default=math.inf)
                due = [lease for lease in leases if lease.time_at(_DUE) <= now and not lease.is_being_renewed]
                self._due = sorted(due, key=lambda lease: lease.time_at(1), reverse=True)
            if not leases:
                return
            room = _MOST_THREADS - sum(thread.is_alive() for thread in self._threads)
            for _ in range(min(math.ceil(len(due) / self._batch_size), room)):
                try:
                    self._start(self._renew_what_is_due)
                except RuntimeError:  # No thread can be started.
                    self._renew_what_is_due()

    def _renew_what_is_due(self) -> None:
        while batch := self._take_batch():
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
            finally:
                for lease in batch:
                    lease.is_being_renewed = False

    def _take_batch(self) -> list[Lease]:
        batch: list[Lease] = []
        with self._changed:
            while self._due and len(batch) < self._batch_size:
                if (lease := self._due.pop()) in self._leases:
                    lease.is_being_renewed = True
                    batch.append(lease)
        return batch

    def _start(self, work: Callable[[], None]) -> None:
        # An executor would refuse this work once the main thread has ended, while other threads still write.
        thread = threading.Thread(target=work, name="bounded-leases", daemon=True)
        thread.start()
        with self._changed:
            self._threads = [thread, *filter(threading.Thread.is_alive, self._threads)]
