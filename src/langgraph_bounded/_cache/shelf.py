"""Where one `@cached` function keeps its entries: a namespace of any `BaseCache`."""

from __future__ import annotations

import asyncio
import inspect
import math
from copy import deepcopy
from typing import Any
from urllib.parse import quote

from langgraph.cache.base import BaseCache
from langgraph.cache.redis import RedisCache

from . import serialized
from .evicting import EvictingCache

NAMESPACE = "langgraph_bounded"


def check_cache(cache: object) -> None:
    """Refuse what is not a cache, and the Redis clients with which LangGraph's cache silently never hits."""
    if not isinstance(cache, BaseCache):
        raise TypeError(f"cache must be a LangGraph BaseCache, such as EvictingCache(), not {type(cache)}")
    if not _is_stock_redis(cache):
        return
    client = cache.redis  # type: ignore[attr-defined]
    if inspect.iscoroutinefunction(getattr(client, "execute_command", None)):
        raise TypeError("RedisCache never awaits its client. Give it a redis.Redis, also in async code.")
    if hasattr(client, "get_encoder") and client.get_encoder().decode_responses:
        raise ValueError("RedisCache reads bytes. Give it a client without decode_responses=True.")


def _is_stock_redis(cache: BaseCache[Any]) -> bool:
    return type(cache).aget is RedisCache.aget


class Shelf:
    def __init__(self, cache: BaseCache[Any], name: str, ttl: float | None) -> None:
        self._cache = cache
        # SQLite's cache splits a namespace at commas, and Redis's reads it as a pattern.
        self._namespace = (NAMESPACE, quote(name, safe="", errors="surrogatepass"))
        # Redis takes whole seconds. An entry also holds its own time, which is exact.
        self._ttl = None if ttl is None else math.ceil(ttl)
        self._in_memory = isinstance(cache, EvictingCache)
        self._blocks = _is_stock_redis(cache)  # Its async methods call the sync client.
        self.identity = (id(cache), self._namespace)

    def freeze(self, result: object) -> Any:
        """A form of `result` that later changes to it do not reach."""
        if not self._in_memory:
            return serialized.dump(result, self._cache.serde)
        snapshot = deepcopy(result)
        return lambda: deepcopy(snapshot)  # The cache does not copy a function, so a hit copies once.

    def thaw(self, frozen: Any) -> Any:
        """A new copy of the result."""
        return frozen() if self._in_memory else serialized.load(frozen, self._cache.serde)

    def get(self, key: str) -> Any:
        return self._cache.get([(self._namespace, key)]).get((self._namespace, key))

    def set(self, key: str, entry: object) -> None:
        self._cache.set({(self._namespace, key): (entry, self._ttl)})

    async def aget(self, key: str) -> Any:
        if self._blocks:
            return await asyncio.to_thread(self.get, key)
        return (await self._cache.aget([(self._namespace, key)])).get((self._namespace, key))

    async def aset(self, key: str, entry: object) -> None:
        if self._blocks:
            await asyncio.to_thread(self.set, key, entry)
        else:
            await self._cache.aset({(self._namespace, key): (entry, self._ttl)})
