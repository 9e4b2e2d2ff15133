"""What a `@cached` function does on a call, written once as steps for a sync or an async shell to take."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from .. import _clock
from .._arguments import MISSING, Parameters, Scope, scope_of
from .._langgraph import has_resumed_interrupt
from .._log import log_event
from .._run import watching_stops
from . import flights
from .call import Call, Entry, is_failure, key_values
from .shelf import Shelf
from .state import with_own_payloads, without_own_updates


class Step(NamedTuple):
    """Something that takes time, in both forms. The shell sends back its result, or throws in its error."""

    take: Callable[[], Any]
    atake: Callable[[], Awaitable[Any]]


class Memo:
    """One decorated function."""

    def __init__(
        self,
        function: Callable[..., Any],
        fields: tuple[str, ...],
        *,
        shelf: Shelf,
        name: str,
        scope: Scope,
        ttl: float | None,
        is_async: bool,
        is_shared: bool,
    ) -> None:
        self._function = function
        self._parameters = Parameters(function)
        for field in fields:
            self._parameters.check(field, "@cached")
        self._fields = fields
        self._states = self._parameters.injected | {"state"}
        self._shelf = shelf
        self._name = name
        self._scope = scope
        self._ttl = ttl
        self._is_async = is_async
        self._per_instance = self._parameters.receiver is not None and not is_shared

    def steps(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Generator[Step, Any, Any]:
        instance = args[0] if self._per_instance and args else None
        call = self._call(args, kwargs, instance)
        digest = call.key.digest
        while True:
            # Sync callers never wait for a coroutine: they may be running on its event loop.
            with flights.join((self._shelf.identity, digest, self._is_async)) as (flight, leading):
                if leading:
                    with self._tolerating("read"):
                        get, aget = partial(self._shelf.get, digest), partial(self._shelf.aget, digest)
                        flight.entry = yield Step(get, aget)
                else:
                    yield Step(flight.wait, flight.await_end)
                    if not flight.finished:
                        continue  # Its error is its own. One of the waiters goes next.
                if (result := self._hit(call, flight.entry)) is MISSING:
                    result, entry = yield from self._compute(call, args, kwargs, instance)
                    if leading:
                        flight.entry = entry
                flight.finished = True
                return result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], instance: object) -> Call:
        arguments = self._parameters.bind(args, kwargs)
        first = self._parameters.first or ""
        state = None if first in self._fields else arguments.values.get(first)
        context = [scope_of(self._scope, arguments), None if instance is None else id(instance)]
        return Call(arguments, key_values(arguments, self._fields, self._states), state, context)

    def _hit(self, call: Call, entry: Entry | None) -> Any:
        if entry is None:
            return MISSING
        with self._tolerating("read"):
            age = _clock.now() - entry["stored_at"]
            if self._ttl is not None and age >= self._ttl:
                return MISSING
            if (result := call.replay(entry, self._shelf.thaw(entry["result"]))) is not MISSING:
                log_event(logging.INFO, "cache_hit", "Served from the cache", name=self._name, age=round(age, 3))
            return result
        return MISSING

    def _compute(
        self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any], instance: object
    ) -> Generator[Step, Any, tuple[Any, Entry | None]]:
        run = partial(self._function, *args, **kwargs)
        with watching_stops() as stops:
            result = yield Step(run, run)
        entry: Any = None
        # One caller's spent budget, or one person's approval, must not answer for everyone who comes after.
        if stops or has_resumed_interrupt():
            return result, None
        with self._tolerating("store"):
            if not is_failure(result):
                kept = with_own_payloads(without_own_updates(result), None)
                entry = call.entry(kept, self._shelf.freeze(kept))
                if instance is not None:
                    entry["instance"] = lambda: instance  # Its id is in the key, and must not be reused.
                digest = call.key.digest
                yield Step(partial(self._shelf.set, digest, entry), partial(self._shelf.aset, digest, entry))
        return result, entry

    @contextmanager
    def _tolerating(self, action: str) -> Iterator[None]:
        """A cache that is down, or a result that it cannot hold, costs a miss and does not fail the call."""
        try:
            yield
        except Exception as error:
            message = f"Could not {action} a cached result"
            fields = {"name": self._name, "action": action, "error": type(error).__name__}
            log_event(logging.WARNING, "cache_error", message, **fields)
