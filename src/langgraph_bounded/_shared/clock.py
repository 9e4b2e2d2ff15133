"""The library's one source of time and waiting, which `testing` can move and skip."""

from __future__ import annotations

import asyncio
import threading
import time

offset = 0.0
skipping_waits = False
skipped: list[float] = []
_lock = threading.Lock()


def monotonic() -> float:
    return time.monotonic() + offset


def now() -> float:
    """Seconds since the epoch."""
    return time.time() + offset


def advance(seconds: float) -> None:
    global offset
    with _lock:
        offset += seconds


def _real_wait(seconds: float) -> float:
    if not skipping_waits:
        return seconds
    skipped.append(seconds)
    advance(seconds)
    return 0


def sleep(seconds: float) -> None:
    time.sleep(_real_wait(seconds))


async def asleep(seconds: float) -> None:
    await asyncio.sleep(_real_wait(seconds))
