"""The stretch in which a user's function runs for a record, and what its errors prove."""

from __future__ import annotations

import time
from contextlib import suppress
from contextvars import ContextVar

from .._errors import NotApplied, UsageError
from .._retry.classifier import causes_of, classify
from .._run import open_guard

_innermost: ContextVar[Attempt | None] = ContextVar("bounded_attempt", default=None)


def write_key() -> str:
    """A stable string for the record of the write that is running, to send as an idempotency key.

    It has the form of a UUID, and is the same for one name, scope and key in every attempt and process.
    It also works inside `reconcile`.

    Raises:
        UsageError: No guarded write is running.
    """
    if (attempt := _innermost.get()) is None:
        raise UsageError("write_key() works only inside a function guarded by @idempotent, or its reconcile.")
    return attempt.record_id


def mark_leaving_guard(error: BaseException) -> None:
    """On the error, as a nested guard may be in another thread. A time, as the error may be raised again."""
    if isinstance(error, NotApplied) or classify(error).not_applied:
        vars(error)["_left_guard_at"] = time.perf_counter_ns()


def is_inside(token: str) -> bool:
    """Whether this code was called by the attempt that holds, or is reconciling, the row with `token`."""
    attempt = _innermost.get()
    while attempt and not (attempt.is_open and attempt.token == token):
        attempt = attempt.outer
    return attempt is not None


class Attempt:
    def __init__(self, record_id: str, token: str, *, single_request: bool, writes: bool) -> None:
        self.record_id = record_id
        self.token = token
        self._single_request = single_request
        self._writes = writes

    def __enter__(self) -> None:
        self.is_open = True
        self.outer = _innermost.get()
        self._began_at = time.perf_counter_ns()
        self._entered = _innermost.set(self), open_guard.set(self if self._writes else open_guard.get())

    def __exit__(self, *error: object) -> None:
        self.is_open = False
        with suppress(ValueError):  # An abandoned coroutine is closed in the garbage collector's context.
            _innermost.reset(self._entered[0])
            open_guard.reset(self._entered[1])

    def would_release(self, error: BaseException) -> bool:
        if isinstance(error, NotApplied):
            return not self._left_nested_guard(error)
        if not (self._single_request and classify(error).not_applied):
            return False
        return not any(map(self._left_nested_guard, causes_of(error)))

    def _left_nested_guard(self, error: BaseException) -> bool:
        """Such an error speaks of that guard's write, and proves nothing about this one."""
        return bool(vars(error).get("_left_guard_at", 0) >= self._began_at)
