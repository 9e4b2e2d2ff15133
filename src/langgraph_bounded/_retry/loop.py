"""Calls a function until it succeeds or another attempt would be pointless, unsafe or too late."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from .. import _clock
from .._log import log_event
from .._run import open_guard, seconds_left
from .arguments import check_backoff, check_number
from .classifier import classify
from .failure import Failure, Rule, checked_rules

if TYPE_CHECKING:
    from tenacity import RetryCallState

T = TypeVar("T")


class RetryLoop:
    """Checked settings, which any number of calls can share. `retrying` documents them."""

    def __init__(
        self,
        *,
        max_attempts: int = 3,
        rules: Iterable[Rule] = (),
        initial_interval: float = 0.5,
        backoff_factor: float = 2.0,
        max_interval: float = 128.0,
        jitter: bool = True,
        max_retry_after: float = 120.0,
    ) -> None:
        import tenacity

        check_backoff(max_attempts, initial_interval, backoff_factor, max_interval, jitter)
        check_number("max_retry_after", max_retry_after, at_least=0)
        if math.isinf(max_retry_after):
            raise ValueError("max_retry_after must be finite, or one bad header could stall a run for good.")
        self.max_attempts = max_attempts
        self.rules = checked_rules(rules)
        self.backoff = tenacity.wait_exponential(initial_interval, max_interval, backoff_factor)
        self.jitter = jitter
        self.max_retry_after = max_retry_after

    def call(self, name: str, attempt: Callable[[], T]) -> T:
        """Return what `attempt` returns, or raise its last error. `name` is for the log."""
        from tenacity import Retrying

        return Retrying(sleep=_clock.sleep, **_Call(self, name).strategies())(attempt)

    async def acall(self, name: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """As `call`, for a function that returns an awaitable."""
        from tenacity import AsyncRetrying

        async def awaited() -> T:  # tenacity awaits only what is declared `async`.
            return await attempt()

        return await AsyncRetrying(sleep=_clock.asleep, **_Call(self, name).strategies())(awaited)


class _Call:
    """The attempts of one call. After each failure tenacity asks `wait`, and then `__call__` whether to stop.

    Every reason to stop is in that one place, because `tenacity.TryAgain` bypasses a `retry=` predicate.
    """

    def __init__(self, loop: RetryLoop, name: str) -> None:
        self._loop = loop
        self._name = name
        self._failure = Failure(transient=False)
        # The classifier finds this in the traceback: a last refusal does not undo an earlier timeout.
        self.may_have_applied = False

    def strategies(self) -> dict[str, Any]:
        return {"retry": _failed, "wait": self.wait, "stop": self, "retry_error_callback": _raise_last}

    def wait(self, state: RetryCallState) -> float:
        self._failure = classify(_error_of(state), self._loop.rules)
        if self._failure.retry_after is not None:
            return self._failure.retry_after
        return self._loop.backoff(state) * (random.uniform(0.5, 1) if self._loop.jitter else 1)

    def __call__(self, state: RetryCallState) -> bool:
        if not self._failure.transient:
            return True
        obstacle = self._obstacle(state)
        log_failure(self._name, _error_of(state), self._failure, state.attempt_number, obstacle, state.upcoming_sleep)
        if not obstacle and not self._failure.not_applied and open_guard.get() is None:
            self.may_have_applied = True
        return obstacle is not None

    def _obstacle(self, state: RetryCallState) -> str | None:
        if state.attempt_number >= self._loop.max_attempts:
            return "max_attempts"
        if may_repeat_a_write(_error_of(state)):
            return "may_have_applied"
        if (self._failure.retry_after or 0) > self._loop.max_retry_after:
            return "max_retry_after"
        if (left := seconds_left()) is not None and state.upcoming_sleep >= left:
            return "deadline"
        return None


def may_repeat_a_write(error: BaseException) -> bool:
    """Whether another attempt would be inside a guard, after an error that proves nothing."""
    return (guard := open_guard.get()) is not None and not guard.would_release(error)


def log_failure(
    name: str | None,
    error: BaseException,
    failure: Failure,
    attempt: int | None,
    obstacle: str | None,
    wait: float | None = None,
) -> None:
    """Record what follows a transient error: another attempt, or none because of `obstacle`."""
    fields: dict[str, object] = {
        "name": name,
        "attempt": attempt,
        "error": type(error).__name__,
        "reason": failure.reason,
    }
    fields["retry_after"] = failure.retry_after
    if obstacle:
        message = "Gave up on a transient error"
        log_event(logging.WARNING, "retry_gave_up", message, **fields, limit=obstacle)
    else:
        log_event(logging.INFO, "retry", "Retrying after a transient error", **fields, wait=wait)


def _error_of(state: RetryCallState) -> BaseException:
    return cast("BaseException", state.outcome and state.outcome.exception())


def _failed(state: RetryCallState) -> bool:
    return _error_of(state) is not None


def _raise_last(state: RetryCallState) -> NoReturn:
    # tenacity's own `reraise` goes through `Future.result()`, which loses an error that is falsy.
    raise _error_of(state)
