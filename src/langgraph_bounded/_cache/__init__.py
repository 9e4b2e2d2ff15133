"""Caching: `@cached`, keys for LangGraph's own cache, and a cache with a size."""

from .decorator import cached
from .evicting import EvictingCache
from .policy import cache_key, cache_policy

__all__ = ["EvictingCache", "cache_key", "cache_policy", "cached"]
