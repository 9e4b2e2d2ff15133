"""The arguments of `@idempotent`, checked."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from datetime import timedelta
from types import EllipsisType
from typing import Any

from .._arguments import Scope, check_scope
from ..ledgers import Ledger

Names = str | tuple[str, ...] | list[str]

_CENTURY = 100 * 365 * 86_400


class Options:
    def __init__(
        self,
        name: str,
        ledger: Ledger,
        key: Names | Callable[..., Any],
        scope: Scope,
        compare: Names | EllipsisType,
        single_request: bool,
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
        if inspect.iscoroutinefunction(key):
            raise TypeError("key must be a plain function, not an async one.")
        if not isinstance(single_request, bool):
            raise TypeError(f"single_request must be True or False, not {single_request!r}.")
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
        self.single_request = single_request
        self.ttl = None if ttl is None else _seconds("ttl", ttl)
        self.lease = _seconds("lease", lease)
        self.wait = _seconds("wait", wait, may_be_zero=True)
        self.reconcile = reconcile
        self.retry_unknown = on_unknown == "retry"


def _names(what: str, given: object, alternative: str) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{what} must be a name, a tuple of names, {alternative}, not {given!r}.")
    return tuple(name.strip() for name in names)


def _seconds(what: str, given: object, *, may_be_zero: bool = False) -> float:
    seconds = given.total_seconds() if isinstance(given, timedelta) else given
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{what} must be seconds or a timedelta, not {given!r}.")
    if not (seconds >= 0 if may_be_zero else 0 < seconds < math.inf):
        expected = "0 or more" if may_be_zero else "finite and above 0"
        raise ValueError(f"{what} must be {expected}, not {given!r}.")
    return float(min(seconds, _CENTURY))  # More would overflow a store's timer.
