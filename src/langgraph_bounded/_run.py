"""What the features share about the current run: its deadline, its unknown writes, the open guard."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol


class OpenGuard(Protocol):
    """The guarded write whose function is running."""

    def would_release(self, error: BaseException) -> bool:
        """Whether `error`, leaving the function, would prove that nothing was written."""


open_guard: ContextVar[OpenGuard | None] = ContextVar("bounded_open_guard", default=None)

# Set around a tool call: the name of each write that it left unknown, by the record's identity.
unknown_writes: ContextVar[dict[str, str] | None] = ContextVar("bounded_unknown_writes", default=None)

_read_deadline: Callable[[], float | None] | None = None

_stop_watchers: ContextVar[tuple[list[str], ...]] = ContextVar("bounded_stop_watchers", default=())


@contextmanager
def watching_stops() -> Iterator[list[str]]:
    """The reason of each forced stop or failed loop inside the block, in any graph, for `@cached` to hear of."""
    reasons: list[str] = []
    token = _stop_watchers.set((*_stop_watchers.get(), reasons))
    try:
        yield reasons
    finally:
        _stop_watchers.reset(token)


def note_stop(reason: str) -> None:
    for reasons in _stop_watchers.get():
        reasons.append(reason)


def note_write(identity: str, name: str, *, unknown: bool) -> None:
    """Tell the tool call in progress, if any, how a guarded call left its record."""
    if (writes := unknown_writes.get()) is None:
        return
    if unknown:
        writes[identity] = name
    else:
        writes.pop(identity, None)


def seconds_left() -> float | None:
    """The time until the current run's deadline, or `None` without one."""
    return _read_deadline() if _read_deadline else None


def read_deadline_with(read: Callable[[], float | None]) -> None:
    """Called once by the budgets, which the other features do not import."""
    global _read_deadline
    _read_deadline = read
