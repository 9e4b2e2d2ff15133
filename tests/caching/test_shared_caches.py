import asyncio
import json
import os
import sqlite3
import subprocess
import sys
import threading
from collections import Counter, OrderedDict
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import pytest
import redis
import redis.asyncio
from langchain_core.documents import Document
from langchain_core.messages import AIMessage
from langgraph.cache.redis import RedisCache
from langgraph.cache.sqlite import SqliteCache
from langgraph.types import Command, Overwrite, Send
from pydantic import BaseModel
from redis.backoff import NoBackoff
from redis.retry import Retry

from langgraph_bounded import EvictingCache, cached

from ..support.servers import RedisServer, server_or_skip
from .graphs import one_node
from .values import Colour, Pair, Point


def counting(mode, cache, name="count", **options):
    calls = []
    return cached("x", cache=cache, name=name, **options)(mode.node(lambda x: calls.append(x) or len(calls)))


def test_two_processes_share_hits(tmp_path):
    def ask(mode, hash_seed):
        command = [sys.executable, "-m", "tests.caching.worker", mode, tmp_path / "cache.db"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment))

    first, second = ask("sync", "1"), ask("async", "2")
    assert first["computed_by"] == second["computed_by"] == first["pid"] != second["pid"]
    assert first["id"] != second["id"]


def test_the_name_decides_who_shares(mode, cache):
    names = ["a", "a,b", "a:b", "a%2Cb", "*", "'; DROP TABLE cache; --", "\u00e9\n\0\ud800"]
    for name in names:
        mode.call(cached("x", cache=cache, name=name)(mode.node(lambda x: names.index(name))), 1)  # noqa: B023
    assert [mode.call(counting(mode, cache, name), 1) for name in names] == list(range(len(names)))


def test_one_name_can_be_cleared(mode, cache):
    one, other = counting(mode, cache, "one"), counting(mode, cache, "one:more")
    mode.call(one, 1), mode.call(other, 1)
    cache.clear([("langgraph_bounded", "one")])
    assert (mode.call(one, 1), mode.call(other, 1)) == (2, 1)


def test_a_ttl_need_not_be_whole_seconds(mode, cache, advance):
    function, results = counting(mode, cache, ttl=60.5), []
    for seconds in (0, 30, 30.5):
        advance(seconds)
        results.append(mode.call(function, 1))
    assert results == [1, 1, 2]


def test_redis_is_given_the_ttl_and_none_of_the_input(mode, redis_client):
    mode.call(counting(mode, RedisCache(redis_client), ttl=600), "private")
    [key] = redis_client.keys()
    assert 0 < redis_client.ttl(key) <= 600
    assert b"private" not in key + redis_client.get(key)


@pytest.mark.parametrize(
    "result",
    [
        None,
        b"bytes",
        ("content", {"pairs": [(1, (2, 3))], 5: ()}),
        Pair((1,), [2]),
        Counter("abba"),
        {"counts": Counter("abba"), "order": OrderedDict(b=1, a=2)},
        Point(Colour.RED, (Decimal("1.50"), datetime(2026, 1, 1, tzinfo=UTC), {1, 2})),
        [Document("a", metadata={"box": (1, 2)})],
        Command(update={"a": Overwrite([1])}, goto=[Send("work", {"span": (1, 2)})]),
    ],
    ids=lambda result: type(result).__name__,
)
def test_a_hit_has_the_results_types(cache, result):
    cached("x", cache=cache, name="typed")(lambda x: result)(1)
    hit = cached("x", cache=cache, name="typed")(lambda x: "missed")(1)
    assert (hit, type(hit)) == (result, type(result))


@pytest.mark.parametrize("text", ["short", "long" * 1000], ids=len)
def test_the_text_of_a_message_is_stored(cache, text):
    cached("x", cache=cache, name="text")(lambda x: {"answer": AIMessage(text).text})(1)
    assert cached("x", cache=cache, name="text")(lambda x: "missed")(1) == {"answer": text}


class Update(BaseModel):
    question: str | None = None
    answer: str | None = None


def test_a_model_as_update_does_not_write_its_unset_fields(mode, cache, events):
    graph = one_node(cached("question", cache=cache, name="n")(mode.node(lambda s: Update(answer="b"))), Update)
    assert [mode.invoke(graph, {"question": "a"}) for _ in range(2)] == [{"question": "a", "answer": "b"}] * 2
    assert len(events("cache_hit")) == 1


def test_what_would_come_back_altered_is_not_stored(mode, cache, events):
    @dataclass
    class Local:
        x: int

    function = cached("x", cache=cache, name="local")(mode.node(lambda x: Local(x)))
    assert [mode.call(function, 1) for _ in range(2)] == [Local(1)] * 2
    errors = [record.bounded_error for record in events("cache_error")]
    assert errors == ([] if isinstance(cache, EvictingCache) else ["AlteredBySerializer"] * 2)


def test_a_foreign_entry_is_a_miss_and_is_replaced(mode, redis_client):
    function = counting(mode, RedisCache(redis_client))
    mode.call(function, 1)
    redis_client.set(redis_client.keys()[0], b"bytes:not an entry")
    assert [mode.call(function, 1) for _ in range(2)] == [2, 2]


def test_a_broken_sqlite_cache_costs_only_misses(mode, tmp_path, events):
    function = counting(mode, SqliteCache(path=str(tmp_path / "cache.db")))
    with closing(sqlite3.connect(tmp_path / "cache.db")) as connection:
        connection.execute("DROP TABLE cache")
    assert mode.call(function, 1) == 1
    assert [record.bounded_action for record in events("cache_error")] == ["read", "store"]


def test_a_redis_that_went_down_costs_only_misses(mode):
    with server_or_skip(RedisServer) as server:
        function = counting(mode, RedisCache(redis.Redis.from_url(server.url, retry=Retry(NoBackoff(), 0))))
        assert [mode.call(function, 1) for _ in range(2)] == [1, 1]
        server.stop()
        assert mode.call(function, 1) == 2


def test_redis_is_not_called_on_the_event_loop(redis_server, redis_client):
    threads = []

    class Watched(redis.Connection):
        def send_packed_command(self, *args, **kwargs):
            threads.append(threading.current_thread())
            super().send_packed_command(*args, **kwargs)

    client = redis.Redis.from_url(redis_server.url, connection_class=Watched)

    @cached("x", cache=RedisCache(client), name="async")
    async def function(x):
        return x

    asyncio.run(function(1))
    assert len(redis_client.keys()) == 1
    assert threads
    assert threading.current_thread() not in threads


def test_redis_clients_that_could_never_hit_are_refused(redis_server):
    with pytest.raises(TypeError, match=r"redis\.Redis"):
        cached("x", cache=RedisCache(redis.asyncio.Redis.from_url(redis_server.url)), name="a")
    with pytest.raises(ValueError, match="decode_responses"):
        cached("x", cache=RedisCache(redis.Redis.from_url(redis_server.url, decode_responses=True)), name="a")
