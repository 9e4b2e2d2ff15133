"""The arguments of `@idempotent`, checked, and fitted to one function."""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from types import EllipsisType
from typing import Any

from .._langgraph.tool_bodies import bodies_of
from .._shared import checks
from .._shared.arguments import Parameters, Scope, check_scope
from .._shared.callables import is_async, is_generator, takes_one_argument
from ..ledgers import Ledger
from .attempt import Proof
from .compare import Comparer
from .forwarding import Forwarder
from .keys import KeyReader
from .schema import JsonSchema

Names = str | tuple[str, ...] | list[str]

_CENTURY = 100 * 365 * 86_400.0  # More seconds than this would overflow a store's timer.


class Options:
    def __init__(
        self,
        name: str,
        ledger: Ledger,
        key: Names | Callable[..., Any],
        scope: Scope,
        compare: Names | EllipsisType,
        single_request: bool,
        not_applied: Callable[[Exception], object] | None,
        ttl: float | timedelta | None,
        lease: float | timedelta,
        wait: float | timedelta,
        reconcile: Callable[..., Any] | None,
        on_unknown: str,
    ) -> None:
        if not isinstance(name, str):
            raise TypeError('The first argument is the name of the write: @idempotent("refund", ...).')
        if not name.strip():
            raise ValueError('The name of the write is empty. Give it one: @idempotent("refund", ...).')
        if not isinstance(ledger, Ledger):
            raise TypeError(f"ledger must be a Ledger, not a {type(ledger).__name__}. Use open_ledger(url).")
        check_scope(scope)
        if callable(key) and is_async(key):
            raise TypeError("key must be a plain function, not an async one.")
        if reconcile is not None and not callable(reconcile):
            raise TypeError("reconcile must be a function of the write's arguments.")
        if on_unknown not in ("raise", "retry"):
            raise ValueError(f'on_unknown must be "raise" or "retry", not {on_unknown!r}.')
        self.name = name
        self.ledger = ledger
        self.key = key if callable(key) else _names("key", key, "or a function of the arguments")
        if not callable(key) and not self.key:
            raise ValueError('key is empty. Name what identifies the write, such as key="order_id".')
        self.scope = scope
        self.compare = None if compare is ... else _names("compare", compare, "or () to compare nothing")
        self.proof = Proof(checks.flag("single_request", single_request), _predicate(not_applied))
        self.ttl = None if ttl is None else min(checks.seconds("ttl", ttl, may_be_zero=False), _CENTURY)
        self.lease = min(checks.seconds("lease", lease, may_be_zero=False), _CENTURY)
        self.wait = checks.seconds("wait", wait, may_be_infinite=True)
        self.reconcile = reconcile
        self.retry_unknown = on_unknown == "retry"


class Guard:
    """The options, applied to one function."""

    def __init__(
        self, options: Options, parameters: Parameters, schema: JsonSchema | None, *, has_interceptors: bool
    ) -> None:
        self.options = options
        self.has_interceptors = has_interceptors
        self.schema = schema
        self.parameters = parameters
        self.key = KeyReader(options.key, parameters)
        self.comparer = Comparer(options.compare, self.key, parameters)
        self.reconcile = Forwarder("reconcile", options.reconcile, parameters) if options.reconcile else None

    def mark(self, shell: Any) -> None:
        """Let `is_body_of` know `shell`, and any decorator around it that uses `functools.wraps`."""
        shell._bounded_guards = (*getattr(shell, "_bounded_guards", ()), self)

    def is_body_of(self, tool: Any) -> bool:
        """Whether `tool` hands its arguments straight to the guarded function."""
        return tool is not None and any(
            self in getattr(body, "_bounded_guards", ()) for body in bodies_of(tool).values()
        )

    def schema_in(self, tool: Any) -> JsonSchema | None:
        """The schema that applies as the body of `tool`, which may have been built around the guarded function."""
        return self.schema or (JsonSchema(tool.args_schema) if isinstance(tool.args_schema, dict) else None)


def _names(what: str, given: object, alternative: str) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a name, a tuple of names, {alternative}, not {given!r}.")
    return tuple(name.strip() for name in names)


def _predicate(given: Any) -> Callable[[Exception], object] | None:
    if given is None:
        return None
    # An exception class can be called too, and as a predicate it would accept every error.
    kinds = given if isinstance(given, tuple) else (given,)
    if kinds and all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        return lambda error: isinstance(error, kinds)
    if (
        isinstance(given, type)
        or not callable(given)
        or is_async(given)
        or is_generator(given)
        or not takes_one_argument(given, follow_wrapped=True)
    ):
        raise TypeError(
            "not_applied must be a plain function of the error that says whether nothing was written, "
            f"as in lambda error: isinstance(error, CardDeclined), not {given!r}."
        )
    predicate: Callable[[Exception], object] = given
    return predicate
