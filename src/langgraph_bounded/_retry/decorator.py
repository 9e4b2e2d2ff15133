"""`@retrying`: the retry loop around one function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from .._wraps import looking_like
from .failure import Rule
from .loop import RetryLoop

F = TypeVar("F", bound=Callable[..., Any])


@overload
def retrying(function: F, /) -> F: ...
@overload
def retrying(
    *,
    max_attempts: int = ...,
    rules: Iterable[Rule] = ...,
    initial_interval: float = ...,
    backoff_factor: float = ...,
    max_interval: float = ...,
    jitter: bool = ...,
    max_retry_after: float = ...,
) -> Callable[[F], F]: ...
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
        jitter: Whether to shorten each interval by a random part, up to half. A wait that the
            server asked for is kept as it is.
        max_retry_after: The longest wait, in seconds, that a server may ask for.

    Returns:
        A decorator that keeps the function's signature, name, docstring and hints.
    """
    loop = RetryLoop(
        max_attempts=max_attempts,
        rules=rules,
        initial_interval=initial_interval,
        backoff_factor=backoff_factor,
        max_interval=max_interval,
        jitter=jitter,
        max_retry_after=max_retry_after,
    )
    decorate = functools.partial(_wrap, loop)
    return decorate if function is None else decorate(function)


def _wrap(loop: RetryLoop, function: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, staticmethod):
        raise TypeError(
            f"@retrying wraps a function, not {type(function).__name__}. Put it directly above the `def`, "
            "under @tool or @staticmethod; for a Runnable, wrap its `invoke`. Settings go by keyword."
        )
    name = getattr(function, "__name__", type(function).__name__)
    if _is(inspect.isgeneratorfunction, function) or _is(inspect.isasyncgenfunction, function):
        raise TypeError(
            f"@retrying cannot take back what {name}() has yielded. Put it on the function that consumes the generator."
        )

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await loop.acall(name, lambda: function(*args, **kwargs))

    def sync_wrapper(*args: Any, **kwargs: Any) -> Any:
        result = loop.call(name, lambda: function(*args, **kwargs))
        if not inspect.iscoroutine(result):
            return result
        # An async function under a sync wrapper, as in the OpenAI client: its errors are yet to come.
        started = [result]
        return loop.acall(name, lambda: started.pop() if started else function(*args, **kwargs))

    is_async = _is(inspect.iscoroutinefunction, function)
    wrapper: Callable[..., Any] = looking_like(function, async_wrapper if is_async else sync_wrapper)
    return wrapper


def _is(kind: Callable[[Any], bool], function: Callable[..., Any]) -> bool:
    """Also looks at a callable object's `__call__`."""
    return any(map(kind, (function, type(function).__call__)))
