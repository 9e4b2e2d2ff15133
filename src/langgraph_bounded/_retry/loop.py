"""`@retrying`: calls a function until it succeeds, or another attempt would be pointless, unsafe or too late."""

from __future__ import annotations

import functools
import inspect
import logging
import math
import random
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypedDict, TypeVar, Unpack, overload

from langgraph.types import RetryPolicy

from .._shared import checks, clock
from .._shared.callables import is_async, is_generator, looking_like, name_of
from .._shared.context import open_guard, seconds_left
from .._shared.log import log_event
from .classifier import classify
from .earlier_requests import mark_earlier_attempt
from .failure import Failure, Rule, checked_rules

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

# The caller's own reason not to make another attempt after an error, as a word for the log, or `None`.
Objection = Callable[[BaseException], str | None]


class _Settings(TypedDict, total=False):
    max_attempts: int
    rules: Iterable[Rule]
    initial_interval: float
    backoff_factor: float
    max_interval: float
    jitter: bool
    max_retry_after: float


@overload
def retrying(function: F, /, **settings: Unpack[_Settings]) -> F: ...
@overload
def retrying(**settings: Unpack[_Settings]) -> Callable[[F], F]: ...
def retrying(
    function: Callable[..., Any] | None = None,
    /,
    *,
    max_attempts: int = 3,
    rules: Iterable[Rule] = (),
    initial_interval: float = 0.5,
    backoff_factor: float = 2.0,
    max_interval: float = 128.0,
    jitter: bool = True,
    max_retry_after: float = 120.0,
) -> Any:
    """Retry a function, sync or async, on transient errors, and wait as long as the server asks.

    It gives up at once when the wait would pass the run's deadline or `max_retry_after`. Inside a
    guarded write it repeats only what would release the record. It re-raises the last error itself.

    Args:
        function: The function, when the decorator is written without parentheses.
        max_attempts: The most calls to make, the first included.
        rules: Your own rules, asked first. See `classify`.
        initial_interval: Seconds before the first retry, when the server names no wait.
        backoff_factor: What that interval is multiplied by after each retry.
        max_interval: The most that the interval grows to.
        jitter: Whether to spread the retries of many callers. Each interval is shortened by up to half, and
            a wait that the server asked for is lengthened by up to a fifth.
        max_retry_after: The longest wait, in seconds, that a server may ask for.

    Returns:
        A decorator that keeps the function's signature, name, docstring and hints.

    Example:
        ```python
        @retrying(max_attempts=5)
        def fetch(state: State):
            return {"page": httpx.get(state["url"]).raise_for_status().text}
        ```
    """
    backoff = RetryPolicy(initial_interval, backoff_factor, max_interval, max_attempts, jitter)
    decorate = functools.partial(_wrap, RetryLoop(backoff, rules, max_retry_after))
    return decorate if function is None else decorate(function)


def _wrap(loop: RetryLoop, function: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, staticmethod):
        raise TypeError(
            f"@retrying wraps a function, not {type(function).__name__}. Put it directly above the `def`, "
            "under @tool or @staticmethod; for a Runnable, wrap its `invoke`. Settings go by keyword."
        )
    name = name_of(function)
    if is_generator(function):
        raise TypeError(
            f"@retrying cannot take back what {name}() has yielded. Put it on the function that consumes the generator."
        )

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await loop.acall(name, lambda: function(*args, **kwargs))

    def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
        result = loop.call(name, lambda: function(*args, **kwargs))
        if not inspect.iscoroutine(result):
            return result
        # This is an async function under a sync wrapper, as in the OpenAI client. It fails only when it is awaited.
        started = [result]
        return loop.acall(name, lambda: started.pop() if started else function(*args, **kwargs))

    wrapper: Callable[..., Any] = looking_like(function, async_wrapper if is_async(function) else sync_wrapper)
    return wrapper


def checked_backoff(given: RetryPolicy) -> RetryPolicy:
    """`given`, with each setting as a plain value. The loop shares these settings with LangGraph's policy."""
    return given._replace(
        max_attempts=checks.whole_number("max_attempts", given.max_attempts, 1),
        initial_interval=checks.seconds("initial_interval", given.initial_interval, may_be_infinite=True),
        backoff_factor=checks.amount("backoff_factor", given.backoff_factor, may_be_infinite=True),
        max_interval=checks.seconds("max_interval", given.max_interval, may_be_infinite=True),
        jitter=checks.flag("jitter", given.jitter),
    )


class RetryLoop:
    """Runs calls with retries. Any number of calls can share one. `retrying` documents the settings."""

    def __init__(self, backoff: RetryPolicy, rules: Iterable[Rule], max_retry_after: float) -> None:
        self._backoff = checked_backoff(backoff)
        self.rules = checked_rules(rules)
        # It must be finite, or one bad header could stall a run for good.
        self._max_retry_after = checks.seconds("max_retry_after", max_retry_after)

    def call(self, name: str, attempt: Callable[[], T], objection: Objection | None = None) -> T:
        """Return what `attempt` returns, or raise its last error. `name` is for the log."""
        earlier: list[Failure] = []
        while True:
            try:
                return attempt()
            except Exception as error:
                if (wait := self._wait_after(error, earlier, name, objection)) is None:
                    raise
            clock.sleep(wait)

    async def acall(self, name: str, attempt: Callable[[], Awaitable[T]], objection: Objection | None = None) -> T:
        """As `call`, for a function that returns an awaitable."""
        earlier: list[Failure] = []
        while True:
            try:
                return await attempt()
            except Exception as error:
                if (wait := self._wait_after(error, earlier, name, objection)) is None:
                    raise
            await clock.asleep(wait)

    def _wait_after(
        self, error: Exception, earlier: list[Failure], name: str, objection: Objection | None
    ) -> float | None:
        """The seconds until the next attempt, or `None` to give up. A failure that is retried joins `earlier`."""
        failure, made = classify(error, self.rules), len(earlier) + 1
        if failure.transient:
            wait = self._interval(made) if failure.retry_after is None else self._spread(failure.retry_after)
            obstacle = (objection and objection(error)) or self._obstacle(error, failure, made, wait)
            log_failure(name, error, failure, made, obstacle, wait)
            if not obstacle:
                earlier.append(failure)
                return wait
        # Inside a guarded write, only what had no effect is retried.
        if open_guard.get() is None and not all(each.not_applied for each in earlier):
            mark_earlier_attempt(error)
        return None

    def _interval(self, made: int) -> float:
        """The backoff after so many attempts."""
        first, interval = self._backoff.initial_interval, self._backoff.max_interval
        with suppress(OverflowError):
            interval = min(interval, first and first * self._backoff.backoff_factor ** (made - 1))
        return interval * random.uniform(0.5, 1) if self._backoff.jitter else interval

    def _spread(self, asked: float) -> float:
        """The wait that the server asked for, with jitter."""
        if not self._backoff.jitter:
            return asked
        # Half of the time between the wait's end and the deadline is kept for the attempt itself.
        before_deadline = math.inf if (left := seconds_left()) is None else (left - asked) / 2
        return asked + random.uniform(0, max(0, min(asked / 5, self._max_retry_after - asked, before_deadline)))

    def _obstacle(self, error: Exception, failure: Failure, made: int, wait: float) -> str | None:
        """Why a transient error is not retried, as a word for the log."""
        if made >= self._backoff.max_attempts:
            return "max_attempts"
        if may_repeat_a_write(error):
            return "may_have_applied"
        if (failure.retry_after or 0) > self._max_retry_after:
            return "max_retry_after"
        if (left := seconds_left()) is not None and wait >= left:
            return "deadline"
        return None


def may_repeat_a_write(error: BaseException) -> bool:
    """Whether this is inside a guarded write, and `error` does not prove that nothing was written."""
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
    fields: dict[str, object] = {"name": name, "attempt": attempt, "error": type(error).__name__}
    fields |= {"reason": failure.reason, "retry_after": failure.retry_after}
    if obstacle:
        message = "Gave up on a transient error"
        log_event(logging.WARNING, "retry_gave_up", message, **fields, limit=obstacle)
    else:
        log_event(logging.INFO, "retry", "Retrying after a transient error", **fields, wait=wait)
