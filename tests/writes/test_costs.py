"""Round trips, threads, connections and rows, counted."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing

import psycopg
import pytest
import redis
from blockbuster import BlockingError, blockbuster_ctx

from langgraph_bounded import NotApplied, OutcomeUnknown, open_ledger

from .conftest import on_each_store
from .relay import Relay
from .support import DURABLE_STORES, Shop, eventually, guard


@pytest.mark.parametrize("store", ["postgres", "pgbouncer", "redis"])
def test_a_first_call_takes_two_round_trips_and_a_replay_one(new_url, store, mode):
    with Relay(new_url(store)) as relay, open_ledger(relay.url) as ledger:
        refunds = [Shop(ledger, mode).refund(lease=3600, ttl=ttl) for ttl in (None, 600)]
        for expected in (2, 1):
            relay.round_trips = relay.connections = 0
            for number in range(20):
                refunds[number % 2](number)
            assert relay.round_trips == 20 * expected
            assert relay.connections == 0


def test_sqlite_commits_twice_on_one_connection_and_replays_with_one_read(new_url, mode):
    with open_ledger(new_url("sqlite")) as ledger:
        refund, statements = Shop(ledger, mode).refund(lease=3600), []
        refund("warm")
        assert ledger._connection.execute("PRAGMA synchronous").fetchone() == (2,)
        ledger._connection.set_trace_callback(lambda text: statements.append(text.split()[0]))
        refund("A1")
        assert list(dict.fromkeys(statements)) == ["SELECT", "INSERT", "UPDATE"]
        statements.clear()
        refund("A1")
        assert statements == ["SELECT"]


def test_sqlite_lists_unknown_writes_without_reading_the_others(new_url):
    with open_ledger(new_url("sqlite")) as ledger:
        ledger.unknown()
        ledger._connection.set_trace_callback((statements := []).append)
        ledger.unknown()
        [(*_, plan)] = ledger._connection.execute(f"EXPLAIN QUERY PLAN {statements[0]}")
    assert "bounded_writes_unfinished" in plan


@on_each_store
def test_no_thread_is_started_per_call_or_left_after_close(url, mode, monkeypatch):
    started, start = [], threading.Thread.start
    with open_ledger(url) as ledger:
        monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread), start(thread)))
        refund = Shop(ledger, mode).refund()
        for number in range(100):
            refund(number)
    assert 1 <= len(started) <= 11
    eventually(lambda: not any(thread.is_alive() for thread in started))


def stored_rows(url):
    if url.startswith("redis"):
        with redis.Redis.from_url(url) as client:
            return client.dbsize() - 1 + client.scard("bounded:unfinished")
    connection = sqlite3.connect(url[10:]) if url.startswith("sqlite") else psycopg.connect(url)
    with closing(connection):
        return connection.execute("SELECT count(*) FROM bounded_writes").fetchone()[0]


@on_each_store
def test_expired_records_do_not_pile_up(url, durable_ledger, mode):
    shop = Shop(durable_ledger, mode)
    brief = shop.refund(ttl=0.1)
    for number in range(50):
        brief(number)
    time.sleep(0.15)
    for order_id in ("kept", "kept too"):
        shop.refund()(order_id)
    eventually(lambda: stored_rows(url) == 2)


def test_the_async_path_never_blocks_the_loop(any_ledger):
    """With the detector that `langgraph dev` uses."""
    errors = [NotApplied(), TimeoutError()]

    async def pay(order_id):
        await asyncio.sleep(0.05)
        if errors:
            raise errors.pop(0)
        return "receipt"

    refund = guard(any_ledger)(pay)
    reconciled = guard(any_ledger, reconcile=lambda order_id: time.sleep(0.01) or "found")(pay)

    async def walk():
        with pytest.raises(BlockingError):
            time.sleep(0.001)  # noqa: ASYNC251
        for expected in (NotApplied, TimeoutError, OutcomeUnknown):
            with pytest.raises(expected):
                await refund("A1")
        assert len(await any_ledger.aunknown()) == 1
        assert await reconciled("A1") == "found"
        assert await asyncio.gather(refund("B2"), refund("B2")) == ["receipt"] * 2
        await any_ledger.aclose()

    with blockbuster_ctx() as detector:
        # This one fires at random, whenever two threads happen to want the same lock.
        detector.functions["threading.Lock.acquire"].deactivate()
        asyncio.run(walk())


def test_imports_are_lazy_and_an_unclosed_ledger_exits_quietly(new_url):
    script = """
import sys, langgraph.graph
before = set(sys.modules)
from langgraph_bounded import idempotent, open_ledger
import langgraph_bounded.testing
print(sorted({"sqlite3", "psycopg", "redis", "pytest"} & (set(sys.modules) - before)))
for ledger in (ledgers := [open_ledger(url) for url in sys.argv[1:]]):
    print(idempotent("echo", ledger=ledger, key="text", scope="global")(lambda text: text)("done"))
"""
    urls = map(new_url, DURABLE_STORES)
    ran = subprocess.run([sys.executable, "-c", script, *urls], capture_output=True, text=True, check=False)
    assert (ran.stdout, ran.stderr) == ("[]\n" + "done\n" * 3, "")
