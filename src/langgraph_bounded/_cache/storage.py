"""Keeps the entries of one `@cached` function in a namespace of any LangGraph cache."""

from __future__ import annotations

import asyncio
import inspect
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from typing import Any
from urllib.parse import quote

from langchain_core.runnables.config import var_child_runnable_config
from langgraph.cache.base import BaseCache
from langgraph.cache.redis import RedisCache

from .._shared import clock, codec
from .._shared.arguments import MISSING
from .._shared.log import log_event
from .call import CachedCall, logging_errors
from .evicting import EvictingCache
from .keys import make_key

_NAMESPACE = "langgraph_bounded"


class AlteredBySerializer(Exception):
    """The result would come back as something else, such as a dict in place of a local class."""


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


class Storage:
    """Reads and writes one function's entries. If the cache fails, a read is a miss and a write is skipped."""

    def __init__(self, cache: BaseCache[Any], name: str, ttl: float | None) -> None:
        self._cache, self._name, self._ttl = cache, name, ttl
        # The name is quoted because SQLite's cache splits a namespace at commas, and Redis's reads it as a pattern.
        self._namespace = (_NAMESPACE, quote(name, safe="", errors="surrogatepass"))
        # Redis takes whole seconds. An entry also holds the time at which it was stored, so expiry is still exact.
        self._rounded_ttl = None if ttl is None else math.ceil(ttl)
        self._is_in_memory = isinstance(cache, EvictingCache)
        self._needs_thread = _is_stock_redis(cache)  # Its async methods call the sync client.
        self.identity = (id(cache), self._namespace)

    def entry_for(self, call: CachedCall, result: object) -> dict[str, Any] | None:
        """What to store, in a form that later changes to `result` do not reach. `None` to store nothing."""
        with logging_errors(self._name, "store"):
            if entry := call.entry(result, var_child_runnable_config.get() or {}):
                freeze = _snapshot if self._is_in_memory else _serialized
                return {**entry, "result": freeze(entry["result"]), "stored_at": clock.now()}
        return None

    def hit(self, call: CachedCall, entry: Any) -> Any:
        """A new copy of the result that `entry` holds for `call`, or `MISSING`."""
        with logging_errors(self._name, "read"):
            if entry is None or (age := clock.now() - entry["stored_at"]) >= (self._ttl or math.inf):
                return MISSING
            copy = entry["result"]() if self._is_in_memory else codec.decode(entry["result"]).value
            if (result := call.replay(entry, copy)) is not MISSING:
                log_event(logging.INFO, "cache_hit", "Served from the cache", name=self._name, age=round(age, 3))
            return result
        return MISSING

    def get(self, key: str) -> Any:
        with logging_errors(self._name, "read"):
            return self._cache.get([(self._namespace, key)]).get((self._namespace, key))
        return None

    def set(self, key: str, entry: object) -> None:
        with logging_errors(self._name, "store"):
            self._cache.set({(self._namespace, key): (entry, self._rounded_ttl)})

    async def aget(self, key: str) -> Any:
        with logging_errors(self._name, "read"):
            if self._needs_thread:
                return await asyncio.to_thread(self.get, key)
            return (await self._cache.aget([(self._namespace, key)])).get((self._namespace, key))
        return None

    async def aset(self, key: str, entry: object) -> None:
        with logging_errors(self._name, "store"):
            if self._needs_thread:
                await asyncio.to_thread(self.set, key, entry)
            else:
                await self._cache.aset({(self._namespace, key): (entry, self._rounded_ttl)})


def _snapshot(result: object) -> Callable[[], object]:
    """A function that gives copies of `result` as it is now. The cache does not copy it, so a hit makes one copy."""
    snapshot = deepcopy(result)
    return lambda: deepcopy(snapshot)


def _serialized(result: object) -> bytes:
    """`result` as bytes, but only if it will come back the same."""
    expected = make_key(None, [("result", result)]).digest  # First, because it refuses cycles and deep nesting.
    with suppress(codec.Unstorable):
        data = codec.encode(codec.Stored(result))
        if make_key(None, [("result", codec.decode(data).value)]).digest == expected:
            return data
    raise AlteredBySerializer
