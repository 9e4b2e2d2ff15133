"""Hundreds and thousands of async guarded writes at once, beside the bare driver's two commits for each.

Run `python -m benchmarks.many_writers`. It starts its own Postgres and Redis on loopback, and reaches them directly
and through a relay, in another process, that adds 10 ms to each round trip. The bare driver is the async one, with as
many connections as the ledger may open.

Rates and the slowest call are for writes that take no time. Lapsed leases are counted in a second run, in which each
write takes longer than its lease.
"""

import asyncio
import logging
import multiprocessing
import os
import platform
import time
from contextlib import asynccontextmanager, contextmanager
from uuid import uuid4

import redis.asyncio
from psycopg_pool import AsyncConnectionPool

from langgraph_bounded import LedgerError, idempotent, open_ledger
from tests.support.servers import PostgresServer, RedisServer
from tests.writes.relay import relay_until_told


@asynccontextmanager
async def bare_postgres(url):
    async with AsyncConnectionPool(url, min_size=10, timeout=600, kwargs={"autocommit": True}, open=False) as pool:

        async def execute(statement, *values):
            async with pool.connection() as connection:
                await connection.execute(statement, values)

        async def write(order_id):
            await execute("INSERT INTO bare VALUES (%s, '')", order_id)
            await execute("UPDATE bare SET result = %s WHERE id = %s", "refunded", order_id)

        await execute("CREATE TABLE IF NOT EXISTS bare (id text PRIMARY KEY, result text)")
        yield write


@asynccontextmanager
async def bare_redis(url):
    pool = redis.asyncio.BlockingConnectionPool.from_url(url, max_connections=50, timeout=600)
    async with redis.asyncio.Redis.from_pool(pool) as client:

        async def write(order_id):
            await client.set(order_id, "", nx=True)
            await client.set(order_id, "refunded")

        yield write


def guarded(ledger, lease, seconds=0):
    @idempotent("refund", ledger=ledger, key="order_id", scope="global", lease=lease)
    async def refund(order_id):
        if seconds:
            await asyncio.sleep(seconds)
        return "refunded"

    return refund


async def crowd(write, writers):
    """Writes a second, the seconds that the slowest took, and how many were refused. All begin at once."""
    began = time.perf_counter()
    results = await asyncio.gather(*(write(str(uuid4())) for _ in range(writers)), return_exceptions=True)
    seconds = time.perf_counter() - began
    errors = [result for result in results if isinstance(result, BaseException)]
    for error in errors:
        if not isinstance(error, LedgerError):
            raise error
    return (writers - len(errors)) / seconds, seconds, len(errors)


class Lapses(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += record.bounded_event == "write_late"


@contextmanager
def at_a_distance(url, latency):
    if not latency:
        yield url
        return
    here, there = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=relay_until_told, args=(url, latency, there))
    process.start()
    try:
        yield here.recv()
    finally:
        here.send("stop")
        process.join()


async def measure(ledger, bare, writers, lease):
    async with bare as two_commits:
        instant = guarded(ledger, lease)
        for write in (two_commits, instant):  # This opens the connections.
            await crowd(write, min(writers, 200))
        bare_rate, _, _ = await crowd(two_commits, writers)
        logger, lapses = logging.getLogger("langgraph_bounded"), Lapses()
        logger.addHandler(lapses)
        try:
            rate, slowest, refused = await crowd(instant, writers)
            refused += (await crowd(guarded(ledger, lease, seconds=lease * 4 / 3), writers))[2]
        finally:
            logger.removeHandler(lapses)
    return f"{rate:,.0f} | {bare_rate:,.0f} | {rate / bare_rate:.2f} | {slowest:.1f} | {lapses.count} | {refused}"


def main(crowds=(500, 5_000), lease=3):
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores. Leases of {lease} s.\n")
    print("| Store | Distance | Writers | Writes a second | Bare | Ratio | Slowest call (s) | Lapsed | Refused |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for store, kind, bare in (("Postgres", PostgresServer, bare_postgres), ("Redis", RedisServer, bare_redis)):
        with kind() as server:
            for latency in (0, 0.01):
                with at_a_distance(server.url, latency) as url, open_ledger(url) as ledger:
                    for writers in crowds:
                        figures = asyncio.run(measure(ledger, bare(url), writers, lease))
                        print(f"| {store} | {latency * 1000:.0f} ms | {writers:,} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
