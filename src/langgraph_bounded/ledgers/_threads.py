"""A ledger's worker threads, which keep its I/O off event loops, and how long a caller waits for them.

They belong to no event loop, so they outlive `asyncio.run`, and a busy loop cannot hold them up.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from .._errors import LedgerError
from .._shared.threads import until_done

T = TypeVar("T")

# How long a built-in store waits for a connection, and for all of one request.
CONNECT_SECONDS = 5
REQUEST_SECONDS = 10
# This is a little longer than a request may take, because the store's own error says more than ours.
_SILENT_SECONDS = REQUEST_SECONDS + 2
# A request that fails after this long has timed out, as opposed to being refused.
TIMED_OUT_SECONDS = 3
# If no save has ended for this long, those that wait for a turn go ahead without one.
_STALLED_SECONDS = 1


class Threads:
    """Up to `size` threads begin writes, and as many end them, so that a save never queues behind new claims."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._answered_at = 0.0
        self.timeouts = 0
        """How many requests have timed out so far."""
        self._workers = ThreadPoolExecutor(size, thread_name_prefix="bounded-ledger")
        self._savers = ThreadPoolExecutor(size, thread_name_prefix="bounded-saves")
        self._turns = threading.Semaphore(size)
        self._turns_to_save = threading.Semaphore(size)
        self._save_ended_at = 0.0

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        try:
            return self._workers.submit(copy_context().run, function, *args)
        except RuntimeError as error:
            message = "The ledger is closed, or the program is ending. Keep it open while it is in use."
            raise LedgerError(message) from error

    def submit_save(self, save: Callable[[], None]) -> Future[None]:
        """If no thread is left, `save` runs here: the outcome of a write must not be dropped."""
        try:
            return self._savers.submit(copy_context().run, save)
        except RuntimeError:
            save()
            saved: Future[None] = Future()
            saved.set_result(None)
            return saved

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function` in a worker thread. It is finished even if the caller is cancelled."""
        return await self.result_of(self.submit(function, *args))

    async def result_of(self, work: Future[T]) -> T:
        """Wait for `work`. If the store stops answering, raise `LedgerError`, and drop the work unless it has begun."""
        began, timeouts = time.monotonic(), self.timeouts
        while not work.done():
            if (seconds := self._patience_left(began, timeouts)) <= 0:
                work.cancel()
                raise no_answer(began)
            await until_done(work, seconds)
        return work.result()

    def in_turn(self, claim: Callable[[], T]) -> T:
        """Let only `size` claims be under way, so that a crowd of sync callers cannot keep renewals from the store."""
        began, timeouts = time.monotonic(), self.timeouts
        while not self._turns.acquire(timeout=1):
            if self._patience_left(began, timeouts) <= 0:
                raise no_answer(began)
        try:
            # A request ahead of this one has timed out, and this one would only wait as long again.
            if self.timeouts > timeouts and time.monotonic() - began >= TIMED_OUT_SECONDS:
                raise no_answer(began)
            return claim()
        finally:
            self._turns.release()

    def save_in_turn(self, save: Callable[[], None]) -> None:
        """Let only `size` sync saves be under way, so that writes which end together leave room for renewals.

        In an outage each save still runs, and does not wait for those ahead of it to time out.
        """
        while not self._turns_to_save.acquire(timeout=_STALLED_SECONDS):
            if time.monotonic() - self._save_ended_at >= _STALLED_SECONDS:
                save()
                return
        try:
            save()
        finally:
            self._save_ended_at = time.monotonic()
            self._turns_to_save.release()

    def note_answer(self) -> None:
        self._answered_at = time.monotonic()

    def note_failure(self, asked_at: float) -> None:
        self.timeouts += time.monotonic() - asked_at >= TIMED_OUT_SECONDS

    def stop(self) -> None:
        self._workers.shutdown()
        self._savers.shutdown()

    def _patience_left(self, began: float, timeouts_before: int) -> float:
        """The seconds for which a caller goes on waiting. A long queue is no reason to stop, while it moves.

        It stops when the store has been silent. A store may also answer reads and leave changes hanging, so it
        stops as well when as many requests have timed out as there are threads.
        """
        if self.timeouts - timeouts_before >= self._size:
            return 0
        return max(began, self._answered_at) + _SILENT_SECONDS - time.monotonic()


def no_answer(since: float) -> LedgerError:
    return LedgerError(f"The ledger's store has not answered in {time.monotonic() - since:.0f} s. Check that it is up.")
