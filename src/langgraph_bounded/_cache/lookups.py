"""Lets concurrent misses on one key in this process compute once."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar


class _Lookup:
    """The work on one key. Its leader reads the cache and computes a miss, while other callers wait."""

    def __init__(self) -> None:
        self.entry: object = None
        """What was found or stored."""
        self.succeeded: Future[bool] = Future()
        """Set when the leader is done: to `False` if it raised."""
        self.succeeded.set_running_or_notify_cancel()  # So that a cancelled waiter cannot cancel it for all.


_lookups: dict[Hashable, _Lookup] = {}
_led_by_this_caller: ContextVar[tuple[_Lookup, ...]] = ContextVar("bounded_cache_lookups", default=())

if hasattr(os, "register_at_fork"):  # A forked child has none of the threads that it would wait for.
    os.register_at_fork(after_in_child=_lookups.clear)


@contextmanager
def joining(key: Hashable) -> Iterator[tuple[_Lookup, bool]]:
    """Give the lookup of `key` that is under way in this process, or a new one, and whether this caller leads it."""
    new = _Lookup()
    lookup = _lookups.setdefault(key, new)  # This is atomic, for keys of built-in types.
    if lookup is not new:
        # A function that calls itself with the same key must not wait for itself.
        yield (new, True) if lookup in _led_by_this_caller.get() else (lookup, False)
        return
    token = _led_by_this_caller.set((*_led_by_this_caller.get(), new))
    succeeded = False
    try:
        yield new, True
        succeeded = True
    finally:
        _lookups.pop(key, None)
        new.succeeded.set_result(succeeded)
        _led_by_this_caller.reset(token)
