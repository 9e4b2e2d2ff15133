"""One run of a guarded function: which record it belongs to, and what its errors prove."""

from __future__ import annotations

import inspect
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, cast

from langgraph.errors import GraphBubbleUp, GraphInterrupt

from .._errors import BoundedError, NotApplied, UsageError
from .._retry.classifier import causes_of, classify, lost_its_answer
from .._retry.failure import Failure
from .._shared import checks
from .._shared.callables import is_async, is_generator, name_of, takes_one_argument
from .._shared.context import open_guard
from .._shared.log import log_event

_LEFT_GUARD_AT = "_left_guard_at"


def write_key() -> str:
    """A stable string for the record of the write that is running, to send as an idempotency key.

    It has the form of a UUID, and is the same for one name, scope and key in every attempt and process.
    It also works inside `reconcile`.

    Example:
        ```python
        httpx.post(url, json=order, headers={"Idempotency-Key": write_key()})
        ```

    Raises:
        UsageError: No guarded write is running.
    """
    if (attempt := _innermost()) is None:
        raise UsageError("write_key() works only inside a function guarded by @idempotent, or its reconcile.")
    return attempt.record_id


def is_inside(token: str) -> bool:
    """Whether this code was called by the attempt that holds, or is reconciling, the row with `token`."""
    attempt = _innermost()
    while attempt and not (attempt.is_open and attempt.token == token):
        attempt = attempt.outer
    return attempt is not None


def _innermost() -> Attempt | None:
    return cast("Attempt | None", open_guard.get())


class Attempt:
    """Put around a `reconcile`. A `Write` is the attempt of the guarded function itself.

    Args:
        proof: What shows that an error wrote nothing, besides `NotApplied`. It is `None` for `reconcile`.
    """

    def __init__(self, record_id: str, token: str, proof: Proof | None) -> None:
        self.record_id = record_id
        self.token = token
        self._proof = proof
        self.holds_failed_write = False

    def __enter__(self) -> None:
        self._began_at = time.perf_counter_ns()
        self.is_open = True
        self.outer = _innermost()
        self._handled_before = sys.exception()
        self._entered = open_guard.set(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.is_open = False
        with suppress(ValueError):  # An abandoned coroutine is closed in the garbage collector's context.
            open_guard.reset(self._entered)

    def would_release(self, error: BaseException) -> bool:
        """Whether a retry after `error` is safe. `reconcile` only reads, so there a guard further out decides."""
        if self._proof:
            return self.is_disproved_by(error)
        return self.outer is None or self.outer.would_release(error)

    def is_disproved_by(self, error: BaseException) -> bool:
        """Whether `error`, leaving the function, proves that nothing was written."""
        if isinstance(error, NotApplied):
            return not self._left_nested_guard(error)
        if not (self._proof and self._proof.holds_for(error, self._handled_before)):
            return False
        return not any(map(self._left_nested_guard, causes_of(error)))

    def _left_nested_guard(self, error: BaseException) -> bool:
        """Whether the error came out of another guard, and so says nothing about this write."""
        return bool(vars(error).get(_LEFT_GUARD_AT, 0) >= self._began_at)


def mark_leaving_guard(error: BaseException) -> None:
    """Keep a guard further out from taking `error` as proof about its own write.

    The mark is on the error, since that guard may be in another thread. It is a time, since the same error
    may later be raised again, from anywhere.
    """
    if isinstance(error, Exception):
        vars(error)[_LEFT_GUARD_AT] = time.perf_counter_ns()


class Proof:
    """Which errors the user has vouched for, as proving that nothing was written. `idempotent` has the arguments."""

    def __init__(self, single_request: bool, not_applied: Any) -> None:
        self._single_request = checks.flag("single_request", single_request)
        # An exception class can be called too, and as a predicate it would accept every error.
        classes = not_applied if isinstance(not_applied, tuple) else (not_applied,)
        self._is_by_class = bool(classes) and all(isinstance(c, type) and issubclass(c, Exception) for c in classes)
        if not (not_applied is None or self._is_by_class or _is_predicate(not_applied)):
            raise TypeError(
                "not_applied must be a plain function of the error that says whether nothing was written, "
                f"as in lambda error: isinstance(error, CardDeclined), not {not_applied!r}."
            )
        self.not_applied = not_applied

    def holds_for(self, error: BaseException, handled_before: BaseException | None) -> bool:
        if self._single_request and classify(error).not_applied:
            return True
        # A class cannot tell a refusal from a wrapped timeout.
        return self._is_accepted(error) and not (self._is_by_class and lost_its_answer(error, handled_before))

    def _is_accepted(self, error: BaseException) -> bool:
        # A cancellation, a stop or one of our own errors can come at any point, so none is offered.
        is_offered = isinstance(error, GraphInterrupt) or not isinstance(error, BoundedError | GraphBubbleUp)
        if not (self.not_applied and is_offered and isinstance(error, Exception)):
            return False
        try:
            verdict = isinstance(error, self.not_applied) if self._is_by_class else self.not_applied(error)
            if isinstance(verdict, Failure):  # The predicate is `classify`, or a rule for it.
                return verdict.not_applied
            # These are true whatever the error is, and are what a forgotten call, `await` or `any()` gives.
            if not (inspect.isawaitable(verdict) or isinstance(verdict, Iterator) or callable(verdict)):
                return bool(verdict)
            if inspect.iscoroutine(verdict):
                verdict.close()
            fault = type(verdict).__name__
        except Exception as failure:
            fault = type(failure).__name__
        message = "A not_applied predicate failed, so the write counts as unknown"
        log_event(logging.WARNING, "rule_failed", message, rule=name_of(self.not_applied), fault=fault)
        return False


def _is_predicate(given: object) -> bool:
    if isinstance(given, type) or not callable(given) or is_async(given) or is_generator(given):
        return False
    return takes_one_argument(given, follow_wrapped=True)
