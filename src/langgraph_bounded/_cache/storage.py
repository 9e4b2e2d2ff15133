"""Keeps the entries of one `@cached` function in a namespace of any LangGraph cache."""

from __future__ import annotations

import asyncio
import inspect
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any
from urllib.parse import quote

from langgraph.cache.base import BaseCache
from langgraph.cache.redis import RedisCache

from .._shared import codec
from .._shared.log import log_event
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
        self._cache = cache
        self.name = name
        self.ttl = ttl
        # The name is quoted because SQLite's cache splits a namespace at commas, and Redis's reads it as a pattern.
        self._namespace = (_NAMESPACE, quote(name, safe="", errors="surrogatepass"))
        # Redis takes whole seconds. An entry also holds the time at which it was stored, so expiry is still exact.
        self._rounded_ttl = None if ttl is None else math.ceil(ttl)
        self._is_in_memory = isinstance(cache, EvictingCache)
        self._needs_thread = _is_stock_redis(cache)  # Its async methods call the sync client.
        self.identity = (id(cache), self._namespace)

    def freeze(self, result: object) -> Any:
        """A form of `result` that can be stored, and that later changes to `result` do not reach."""
        if not self._is_in_memory:
            return _serialized(result)
        snapshot = deepcopy(result)
        return lambda: deepcopy(snapshot)  # The cache does not copy a function, so a hit makes just one copy.

    def thaw(self, frozen: Any) -> Any:
        """A new copy of the result that was given to `freeze`."""
        return frozen() if self._is_in_memory else codec.decode(frozen).value

    def get(self, key: str) -> Any:
        with logging_errors(self.name, "read"):
            return self._cache.get([(self._namespace, key)]).get((self._namespace, key))
        return None

    def set(self, key: str, entry: object) -> None:
        with logging_errors(self.name, "store"):
            self._cache.set({(self._namespace, key): (entry, self._rounded_ttl)})

    async def aget(self, key: str) -> Any:
        with logging_errors(self.name, "read"):
            if self._needs_thread:
                return await asyncio.to_thread(self.get, key)
            return (await self._cache.aget([(self._namespace, key)])).get((self._namespace, key))
        return None

    async def aset(self, key: str, entry: object) -> None:
        with logging_errors(self.name, "store"):
            if self._needs_thread:
                await asyncio.to_thread(self.set, key, entry)
            else:
                await self._cache.aset({(self._namespace, key): (entry, self._rounded_ttl)})


@contextmanager
def logging_errors(name: str, action: str) -> Iterator[None]:
    """Log an error of the block instead of raising it. A cache's trouble must not fail the call."""
    try:
        yield
    except Exception as error:
        fields = {"name": name, "action": action, "error": type(error).__name__}
        log_event(logging.WARNING, "cache_error", f"Could not {action} a cached result", **fields)


def _serialized(result: object) -> bytes:
    """`result` as bytes, but only if it will come back the same."""
    expected = _digest(result)  # This comes first, because it refuses cycles and deep nesting.
    try:
        data = codec.encode(codec.Stored(result))
    except codec.Unstorable as error:
        raise AlteredBySerializer from error
    if _digest(codec.decode(data).value) != expected:
        raise AlteredBySerializer
    return data


def _digest(result: object) -> str:
    return make_key(None, [("result", result)]).digest
