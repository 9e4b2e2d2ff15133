"""A ledger's threads: workers that keep its I/O off event loops, and one that renews leases.

They belong to no event loop, so they outlive `asyncio.run`, and a busy loop cannot hold them up.
"""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Protocol, TypeVar

from .._errors import LedgerError

T = TypeVar("T")

WORKERS = 8
_IDLE_SECONDS = 600.0


class Renewable(Protocol):
    due: float
    """When to renew, by `time.monotonic`."""

    def renew(self) -> None:
        """Move `due` on. Never raises."""


class Threads:
    def __init__(self) -> None:
        self._workers = ThreadPoolExecutor(WORKERS, thread_name_prefix="bounded-ledger")
        self._leases: set[Renewable] = set()
        self._changed = threading.Condition()
        self._wake_at = math.inf
        self._renewer: threading.Thread | None = None
        self._stopped = False

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        try:
            return self._workers.submit(copy_context().run, function, *args)
        except RuntimeError as error:
            message = "The ledger is closed, or the program is ending. Keep it open while it is in use."
            raise LedgerError(message) from error

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """The work is finished even if the caller is cancelled."""
        return await asyncio.shield(asyncio.wrap_future(self.submit(function, *args)))

    def keep(self, lease: Renewable) -> None:
        with self._changed:
            self._leases.add(lease)
            # Most writes end long before their first renewal, and need not wake the thread.
            if lease.due < self._wake_at:
                self._wake_at = lease.due
                self._changed.notify()
            if self._renewer is None:
                renewer = threading.Thread(target=self._renew, name="bounded-leases", daemon=True)
                renewer.start()
                self._renewer = renewer

    def drop(self, lease: Renewable) -> None:
        # Without the lock, because the garbage collector calls this for an abandoned coroutine.
        self._leases.discard(lease)

    def stop(self) -> None:
        self._workers.shutdown()
        with self._changed:
            self._stopped = True
            self._changed.notify()
            renewer = self._renewer
        if renewer:
            renewer.join()

    def _renew(self) -> None:
        while self._sleep_until_due():
            for lease in sorted(self._leases.copy(), key=lambda lease: lease.due):
                if lease.due <= time.monotonic() and lease in self._leases and not self._stopped:
                    lease.renew()
            with self._changed:
                self._wake_at = min((lease.due for lease in self._leases.copy()), default=math.inf)

    def _sleep_until_due(self) -> bool:
        """False when the thread should end: the ledger is closed, or has been idle for long."""
        with self._changed:
            while not self._stopped:
                if (seconds := self._wake_at - time.monotonic()) <= 0:
                    return True
                if not self._changed.wait(min(seconds, _IDLE_SECONDS)) and self._wake_at == math.inf:
                    break
            self._renewer = None
            return False
