import logging

import pytest
import redis
from langgraph.cache.memory import InMemoryCache
from langgraph.cache.redis import RedisCache
from langgraph.cache.sqlite import SqliteCache

from langgraph_bounded import EvictingCache
from langgraph_bounded._shared import clock as _clock

from ..support.servers import redis_server  # noqa: F401


@pytest.fixture
def advance(monkeypatch):
    """Moves the library's clock, until the test ends."""
    monkeypatch.setattr(_clock, "offset", _clock.offset)
    return _clock.advance


@pytest.fixture
def redis_client(redis_server):  # noqa: F811
    with redis.Redis.from_url(redis_server.url) as client:
        client.flushdb()
        yield client


@pytest.fixture(params=["evicting", "memory", "sqlite", "redis"])
def cache(request, tmp_path):
    return {
        "evicting": EvictingCache,
        "memory": InMemoryCache,
        "sqlite": lambda: SqliteCache(path=str(tmp_path / "cache.db")),
        "redis": lambda: RedisCache(request.getfixturevalue("redis_client")),
    }[request.param]()


@pytest.fixture
def events(caplog):
    """Gives the library's log records of one event."""
    caplog.set_level(logging.INFO, "langgraph_bounded")
    return lambda event: [r for r in caplog.records if getattr(r, "bounded_event", None) == event]
