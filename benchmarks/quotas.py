"""Holds and charges a second on one hot tenant, beside the bare driver's two updates of one row.

Run `python -m benchmarks.quotas`. It starts its own Postgres and Redis on loopback. A call is one hold and the
charge that ends it, each waited for, with no model in between. The contenders take turns in the same
processes, and a figure is the median of its turns. The bare driver has up to 16 connections in each process.
"""

import multiprocessing
import os
import platform
import sqlite3
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial

import psycopg
import redis

from langgraph_bounded import Budget, Quota, open_ledger
from langgraph_bounded._budget.holds import Claim
from langgraph_bounded._budget.quota import Limits, Quantity
from langgraph_bounded._budget.tally import Totals
from langgraph_bounded._engine.channel import current_or_unstored
from langgraph_bounded._engine.enforcer import Enforcer
from langgraph_bounded._engine.quotas import quotas_around
from langgraph_bounded._engine.waiting import Holds
from tests.support.servers import PostgresServer, RedisServer

SHAPES = ((1, 50), (4, 50), (1, 1), (4, 1))
"""Processes, and threads in each."""
CALL = Quantity(tokens=100, cost=10**9, calls=1)


def hot_quota(ledger):
    return Quota("daily", ledger=ledger, scope=lambda config: "acme", per="day", tokens=10**15)


class KnownForecast:
    key = "node|model"

    def last_in(self, run):
        return CALL

    def claim(self, last):
        return Claim(CALL, Limits(*CALL))


def caller(quota):
    """A function that does to the quota what the meter does around a model call."""
    scope = Enforcer(*current_or_unstored("benchmark"), Budget(quotas=[quota]))
    quotas = quotas_around([scope])
    makers = quotas.hold_makers(KnownForecast())

    def call():
        holds = Holds(makers, (), (), (), is_cancelled=bool)
        holds.take()
        quotas.charge(Totals(CALL.tokens, 0.001), 1, holds.granted, None)
        scope.charges_under_way.pop().result()

    return call


@contextmanager
def bare_update(url):
    """One durable update of one row, on a connection of its own."""
    if url.startswith("redis"):
        with redis.Redis.from_url(url, single_connection_client=True) as client:
            yield partial(client.incrby, "bare", 100)
        return
    if url.startswith("sqlite"):
        path = url.removeprefix("sqlite:///") + ".bare"
        connection = sqlite3.connect(path, isolation_level=None, timeout=60, check_same_thread=False)
        connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
    else:
        connection = psycopg.connect(url, autocommit=True)
    with closing(connection):
        connection.execute("CREATE TABLE IF NOT EXISTS bare (id integer PRIMARY KEY, tokens bigint)")
        connection.execute("INSERT INTO bare VALUES (1, 0) ON CONFLICT DO NOTHING")
        yield partial(connection.execute, "UPDATE bare SET tokens = tokens + 100 WHERE id = 1")


def twice(update):
    update()
    update()


def repeat(call, until):
    done = 0
    while time.monotonic() < until or not done:
        call()
        done += 1
    return done


def worker(url, threads, turns, seconds, barrier, results):
    """Put the calls made and the seconds taken, for each turn. The even turns are ours."""
    with open_ledger(url) as ledger, ExitStack() as connections, ThreadPoolExecutor(threads) as pool:
        # More connections would only slow the bare driver down, and SQLite has one writer at a time.
        opened = 1 if url.startswith("sqlite") else min(threads, 16)
        bare = [partial(twice, connections.enter_context(bare_update(url))) for _ in range(opened)]
        ours = [caller(hot_quota(ledger)) for _ in range(threads)]
        for turn, calls in enumerate([ours, bare] * turns):
            barrier.wait(120)
            began = time.monotonic()
            done = sum(pool.map(partial(repeat, until=began + seconds), calls))
            results.put((turn, done, time.monotonic() - began))


def measure(url, processes, threads, turns, seconds):
    """Calls a second, ours and bare. It checks that the quota has every one of ours."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["langgraph_bounded", "psycopg_pool", "redis", "tests.support.servers"])
    barrier, results = context.Barrier(processes), context.Queue()
    with open_ledger(url) as ledger, bare_update(url):
        hot_quota(ledger).reset("acme")
        arguments = (url, threads, turns, seconds, barrier, results)
        workers = [context.Process(target=worker, args=arguments, daemon=True) for _ in range(processes)]
        for process in workers:
            process.start()
        figures = [results.get(timeout=120) for _ in range(processes * turns * 2)]
        for process in workers:
            process.join()
        assert hot_quota(ledger).status("acme").calls == sum(done for turn, done, _ in figures if turn % 2 == 0)
    by_turn = [[figure[1:] for figure in figures if figure[0] == turn] for turn in range(turns * 2)]
    rates = [sum(done for done, _ in turn) / max(took for _, took in turn) for turn in by_turn]
    return statistics.median(rates[::2]), statistics.median(rates[1::2])


def stores():
    with tempfile.TemporaryDirectory() as directory:
        yield "SQLite", f"sqlite:///{directory}/quotas.db"
    with PostgresServer() as server:
        yield "Postgres", server.url
    for fsync in ("always", "everysec"):
        with RedisServer(appendfsync=fsync) as server:
            yield f"Redis, `appendfsync {fsync}`", server.url


def main(shapes=SHAPES, turns=5, seconds=0.3):
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores. Calls a second.\n")
    print("| Store | Processes | Threads in each | Hold and charge | Two bare updates | Ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for store, url in stores():
        for processes, threads in shapes:
            mine, bare = measure(url, processes, threads, turns, seconds)
            print(f"| {store} | {processes} | {threads} | {mine:,.0f} | {bare:,.0f} | {mine / bare:.2f} |", flush=True)


if __name__ == "__main__":
    main()
