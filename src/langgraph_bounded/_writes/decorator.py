"""`@idempotent`: from a function, a method or a tool to its guarded twin."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from datetime import timedelta
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from langchain_core.runnables import Runnable

from .._arguments import Parameters, Scope
from .._wraps import looking_like
from ..ledgers import Ledger
from .call import Guard
from .options import Names, Options
from .shells import async_shell, sync_shell

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

Guarded = TypeVar("Guarded", bound="Callable[..., Any] | BaseTool")


def idempotent(
    name: str,
    *,
    ledger: Ledger,
    key: Names | Callable[..., Any],
    scope: Scope,
    compare: Names | EllipsisType = ...,
    single_request: bool = False,
    ttl: float | timedelta | None = None,
    lease: float | timedelta = 30,
    wait: float | timedelta = 30,
    reconcile: Callable[..., Any] | None = None,
    on_unknown: Literal["raise", "retry"] = "raise",
) -> Callable[[Guarded], Guarded]:
    """Make one side effect happen at most once per business key.

    It guards a function, a method, a node, a tool function or a ready `BaseTool`, sync or async. A repeat
    gets the stored result. If an attempt fails in a way that does not prove that nothing was written, a
    repeat raises `OutcomeUnknown` until the record is settled.

    Args:
        name: Identifies the write in the ledger, so keep it when you rename the function.
        ledger: From `open_ledger`.
        key: A name, a tuple of names, or a function of the same arguments. A name is a parameter, else a
            field of the first argument. Each part is a `str`, `int` or `UUID`, taken as stripped NFC text.
        scope: Whose key it is: `"global"`, `"thread"`, or a function from the config to a tenant.
        compare: The names that must be equal on a repeat, else `KeyConflict`. By default, every parameter
            but `self` and the injected ones. Required if the key comes from the state or a function.
            `()` compares nothing.
        single_request: Your word that the function sends one request, with client retries off. An error
            that proves that this request had no effect then releases the key.
        ttl: How long a done record is kept, in seconds. By default for ever. Unknown records never expire.
        lease: The seconds of silence after which a worker counts as dead. It is renewed while the function
            runs. Keep it above the time that a request can take to land.
        wait: How many seconds a repeat waits for a running call, before `WriteInProgress`.
        reconcile: Settles an unknown write. Given the same arguments, it returns the result if the write
            happened, or raises `NotApplied` to let it run. That is believed only a lease after the
            attempt's last sign of life.
        on_unknown: `"retry"` runs an unknown write again. Use it only where the receiver deduplicates on
            `write_key()`.

    Returns:
        The decorator. Given a tool, it returns a guarded copy.
    """
    options = Options(name, ledger, key, scope, compare, single_request, ttl, lease, wait, reconcile, on_unknown)

    def decorate(target: Guarded) -> Guarded:
        if isinstance(target, Runnable):
            from .tools import guarded_tool

            return cast("Guarded", guarded_tool(target, functools.partial(_guarded, options)))
        return cast("Guarded", _guarded(options, target))

    return decorate


def _guarded(options: Options, function: Any, hints: Mapping[str, Any] | None = None) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_guarded(options, function.__func__))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"@idempotent guards a function, a method or a tool, not {type(function).__name__}.")
    code = _code_of(function)
    if inspect.isgeneratorfunction(code) or inspect.isasyncgenfunction(code):
        raise TypeError(
            "@idempotent cannot guard a generator, whose work happens after it has returned. "
            "Do the write in a plain function, and return a list."
        )
    is_async = inspect.iscoroutinefunction(code)
    if not is_async and options.reconcile and inspect.iscoroutinefunction(_code_of(options.reconcile)):
        raise TypeError("reconcile is async, but the write is not. Make both async, or reconcile sync.")
    guard = Guard(options, Parameters(function, hints))
    shell = looking_like(code, (async_shell if is_async else sync_shell)(guard, function))
    if shell.__name__ == "__call__":
        shell.__name__ = guard.parameters.function_name
    if code is not function:  # A partial's signature lacks the arguments that it has bound.
        shell.__wrapped__ = function
    return shell


def _code_of(function: Any) -> Any:
    """The function behind a partial or a callable object, which has the hints and is or is not async."""
    while isinstance(function, functools.partial):
        function = function.func
    return function if inspect.isroutine(function) or inspect.iscoroutinefunction(function) else function.__call__
