"""What the code needs to know of threads: which kind it is on, how to wait on one or for one, and a lock for many."""

from __future__ import annotations

import asyncio
import threading
import time
import weakref
from _thread import RLock
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import Context
from typing import Any

_PAUSE_SECONDS = 0.0005


def is_on_event_loop() -> bool:
    try:
        return asyncio.get_running_loop() is not None
    except RuntimeError:
        return False


async def until_done(future: Future[Any], seconds: float | None = None) -> None:
    """Wait for another thread's future, for at most `seconds`. It never cancels the future, nor raises its error."""
    if future.done():
        return
    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    def wake_from_thread(_: object) -> None:
        with suppress(RuntimeError):  # The loop has been closed, so nobody is waiting.
            loop.call_soon_threadsafe(wake)

    timer = None if seconds is None else loop.call_later(seconds, wake)
    future.add_done_callback(wake_from_thread)
    try:
        await woken
    finally:
        if timer:
            timer.cancel()


class BriefLock(RLock):  # type: ignore[misc]
    """A reentrant lock for brief work. A thread that finds it taken pauses and tries again.

    A thread that queued for a plain lock would be given it while still waiting for the GIL, and so block the one that
    has it. From then on each use of the lock is a switch of threads, which makes a fan-out several times slower.
    """

    def __enter__(self) -> None:  # type: ignore[override]
        # An event loop must not sleep, and one thread in the queue does no harm.
        while not (self.acquire(False) or (is_on_event_loop() and self.acquire())):
            time.sleep(_PAUSE_SECONDS)


def replace_own_thread(loop: Any) -> None:
    """If this thread is one of the loop's default executor, give that another for the work that is queued there."""
    thread: Any = threading.current_thread()
    if hasattr(loop, "_default_executor"):
        pool = loop._default_executor
    else:
        # uvloop hides it. A pool's thread knows its pool, and LangGraph's own pools are of a subclass.
        reference = next(iter(getattr(thread, "_args", ())), None)
        pool = reference() if type(reference) is weakref.ref and type(reference()) is ThreadPoolExecutor else None
    if pool and thread in pool._threads:
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(_add_thread, pool, context=Context())


def _add_thread(pool: Any) -> None:
    """A `ThreadPoolExecutor` has no public way to grow."""
    size, wanted = pool._max_workers, len(pool._threads) + 1
    pool._max_workers = wanted
    while len(pool._threads) < wanted and not (pool._work_queue.empty() or pool._shutdown):
        pool.submit(int)
    pool._max_workers = size
