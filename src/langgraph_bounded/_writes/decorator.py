"""`@idempotent`: from a function, a method or a tool to its guarded twin."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from types import EllipsisType
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from langchain_core.runnables import Runnable

from .._langgraph.tool_bodies import with_bodies_wrapped
from .._shared import checks
from .._shared.arguments import Scope, check_scope
from .._shared.callables import code_of, is_async, is_generator, looking_like, name_of
from ..ledgers import Ledger
from .attempt import Proof
from .guard import Guard, Options
from .schema import JsonSchema
from .shells import async_shell, sync_shell

if TYPE_CHECKING:
    from langchain_core.tools import BaseTool

Guarded = TypeVar("Guarded", bound="Callable[..., Any] | BaseTool")
Names = str | tuple[str, ...] | list[str]

_CENTURY = 100 * 365 * 86_400.0  # More seconds than this would overflow a store's timer.


def idempotent(
    name: str,
    *,
    ledger: Ledger,
    key: Names | Callable[..., Any],
    scope: Scope,
    compare: Names | EllipsisType = ...,
    single_request: bool = False,
    not_applied: Callable[[Exception], object] | tuple[type[Exception], ...] | None = None,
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

    Example:
        ```python
        @tool
        @idempotent("refund", ledger=ledger, key="order_id", scope="global")
        def refund(order_id: str, amount: float) -> str: ...
        ```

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
        not_applied: Says whether an error proves that nothing was written, for a tool whose code you cannot
            change. The key is then released, and the error goes on as it would unguarded. It is a function of
            the error, or classes, which never accept an error that a timeout or a broken connection caused.
            It is also asked about an `interrupt()`, as a `GraphInterrupt`, and about a returned `ToolMessage`
            with `status="error"`, as a `ToolException`.
        ttl: How long a done record is kept, in seconds. By default for ever. Unknown records never expire.
        lease: The seconds of silence after which a worker counts as dead. It is renewed while the function
            runs. Keep it above the time that a request can take to land.
        wait: How many seconds a repeat waits for a running call, before `WriteInProgress`. It is also how long
            a new write waits, before `LedgerError`, while this process is behind with its leases.
        reconcile: Settles an unknown write. Given the same arguments, it returns the result if the write
            happened, or raises `NotApplied` to let it run. That is believed only a lease after the
            attempt's last sign of life.
        on_unknown: `"retry"` runs an unknown write again. Use it only where the receiver deduplicates on
            `write_key()`.

    Returns:
        The decorator. Given a tool, it returns a guarded copy.
    """
    if not isinstance(name, str):
        raise TypeError('The first argument is the name of the write: @idempotent("refund", ...).')
    if not name.strip():
        raise ValueError('The name of the write is empty. Give it one: @idempotent("refund", ...).')
    if not isinstance(ledger, Ledger):
        raise TypeError(f"ledger must be a Ledger, not a {type(ledger).__name__}. Use open_ledger(url).")
    check_scope(scope)
    if callable(key) and is_async(key):
        raise TypeError("key must be a plain function, not an async one.")
    if not callable(key) and not (key := _names("key", key, "or a function of the arguments")):
        raise ValueError('key is empty. Name what identifies the write, such as key="order_id".')
    if reconcile is not None and not callable(reconcile):
        raise TypeError("reconcile must be a function of the write's arguments.")
    if on_unknown not in ("raise", "retry"):
        raise ValueError(f'on_unknown must be "raise" or "retry", not {on_unknown!r}.')
    compared = None if compare is ... else _names("compare", compare, "or () to compare nothing")
    proof = Proof(single_request, not_applied)
    ttl = None if ttl is None else min(checks.seconds("ttl", ttl, may_be_zero=False), _CENTURY)
    lease = min(checks.seconds("lease", lease, may_be_zero=False), _CENTURY)
    wait = checks.seconds("wait", wait, may_be_infinite=True)
    options = Options(name, ledger, key, scope, compared, proof, ttl, lease, wait, reconcile, on_unknown == "retry")

    def decorate(target: Guarded) -> Guarded:
        guarded = _guarded_tool(options, target) if isinstance(target, Runnable) else _guarded(options, target)
        return cast("Guarded", guarded)

    return decorate


def _names(what: str, given: object, alternative: str) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a name, a tuple of names, {alternative}, not {given!r}.")
    return tuple(name.strip() for name in names)


def _guarded_tool(options: Options, tool: object) -> BaseTool:
    from langchain_core.tools.base import BaseTool, get_all_basemodel_annotations  # These are slow to import.

    if not isinstance(tool, BaseTool):
        raise TypeError(
            f"@idempotent guards a function or a tool, not a {type(tool).__name__}. Guard a function that invokes it."
        )
    if isinstance(tool.args_schema, dict):
        schema = JsonSchema(tool.args_schema)
        return with_bodies_wrapped(
            tool, lambda body: _guarded(options, body, dict.fromkeys(schema.properties, Any), schema)
        )
    hints = get_all_basemodel_annotations(tool.args_schema) if tool.args_schema else {}
    return with_bodies_wrapped(tool, lambda body: _guarded(options, body, hints))


def _guarded(
    options: Options, function: Any, hints: Mapping[str, Any] | None = None, schema: JsonSchema | None = None
) -> Any:
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_guarded(options, function.__func__))
    if not callable(function) or isinstance(function, type):
        raise TypeError(f"@idempotent guards a function, a method or a tool, not {type(function).__name__}.")
    if is_generator(function):
        raise TypeError(
            "@idempotent cannot guard a generator, whose work happens after it has returned. "
            "Do the write in a plain function, and return a list."
        )
    if options.reconcile and is_async(options.reconcile) and not is_async(function):
        raise TypeError("reconcile is async, but the write is not. Make both async, or reconcile sync.")
    guard = Guard(options, function, hints, schema)
    shell = looking_like(
        code := code_of(function), (async_shell if is_async(function) else sync_shell)(guard, function)
    )
    if code is not function:  # A partial or an object has a name and a signature of its own.
        shell.__name__, shell.__wrapped__ = name_of(function), function
    # `functools.wraps` copies this, so a tool's body is known to be guarded also under another decorator.
    shell._bounded_guards = (*getattr(shell, "_bounded_guards", ()), guard)
    return shell
