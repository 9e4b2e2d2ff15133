"""An in-memory cache with a size."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from copy import deepcopy

from langgraph.cache.base import BaseCache, FullKey, Namespace, ValueT

from .._shared import checks, clock


class EvictingCache(BaseCache[ValueT]):
    """A thread-safe, in-memory LangGraph cache that evicts by age and by use.

    Pass it to `compile(cache=...)` or to `@cached`. Values are deep-copied on the way in and on the way
    out, and never serialized, so they keep their types.

    Args:
        maxsize: The most entries to keep, over all namespaces. When it is full, expired entries go first,
            then the least recently used.

    Example:
        ```python
        graph = builder.compile(cache=EvictingCache(maxsize=10_000))
        ```
    """

    def __init__(self, maxsize: int = 1024) -> None:
        from cachetools import TLRUCache

        maxsize = checks.whole_number("maxsize", maxsize, 1)
        super().__init__()
        self._entries: TLRUCache[FullKey, tuple[ValueT, float | None]] = TLRUCache(maxsize, _expiry, clock.monotonic)
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """The number of entries that have not expired."""
        with self._lock:
            return len(self._entries)

    def __bool__(self) -> bool:
        # LangGraph tests a cache for truth, and an empty one is still a cache.
        return True

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        """Return a copy of each value that is present and has not expired."""
        full_keys = [(tuple(namespace), key) for namespace, key in keys]
        with self._lock:
            found = {full_key: self._entries.get(full_key) for full_key in full_keys}
        return {full_key: deepcopy(entry[0]) for full_key, entry in found.items() if entry}

    def set(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        """Store a copy of each value, for its number of seconds or, with `None`, until it is evicted."""
        copies = {full_key: (deepcopy(value), ttl) for full_key, (value, ttl) in pairs.items()}
        with self._lock:
            self._entries.update(copies)

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Drop the entries of these namespaces, or all entries."""
        chosen = None if namespaces is None else {tuple(namespace) for namespace in namespaces}
        with self._lock:
            for full_key in list(self._entries):
                if chosen is None or full_key[0] in chosen:
                    self._entries.pop(full_key, None)  # It may have expired since it was listed.

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, ValueT]:
        """The same as `get`, which does no I/O."""
        return self.get(keys)

    async def aset(self, pairs: Mapping[FullKey, tuple[ValueT, float | None]]) -> None:
        """The same as `set`."""
        self.set(pairs)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """The same as `clear`."""
        self.clear(namespaces)


def _expiry(_key: FullKey, entry: tuple[object, float | None], now: float) -> float:
    ttl = entry[1]
    return math.inf if ttl is None else now + ttl
