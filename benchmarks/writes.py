"""The time that `@idempotent` adds to a write, beside Powertools on Redis and bare commits on SQL stores.

Run `python -m benchmarks.writes`. It starts its own Postgres and Redis on loopback. The contenders take
turns in short batches, and each figure is the median of its batches.
"""

import os
import platform
import sqlite3
import statistics
import tempfile
import time
import warnings
from contextlib import closing
from uuid import uuid4

import psycopg
import redis
from aws_lambda_powertools.utilities.idempotency import IdempotencyConfig, idempotent_function
from aws_lambda_powertools.utilities.idempotency.persistence.cache import CachePersistenceLayer

from langgraph_bounded import idempotent, open_ledger
from tests.support.servers import PostgresServer, RedisServer

BATCH = 10
TTL = 86_400


def pay(order_id, amount):
    return {"order_id": order_id, "amount": amount, "status": "refunded"}


def ours(ledger):
    refund = idempotent("refund", ledger=ledger, key="order_id", scope="global", ttl=TTL)(pay)
    return lambda order_id: refund(order_id, 19.99)


def powertools(client):
    """With the same key and the same comparison, and like ours without a local cache."""
    config = IdempotencyConfig(
        event_key_jmespath="order_id", payload_validation_jmespath="amount", expires_after_seconds=TTL
    )
    store = CachePersistenceLayer(client=client)

    @idempotent_function(data_keyword_argument="order", config=config, persistence_store=store)
    def refund(order):
        return pay(**order)

    return lambda order_id: refund(order={"order_id": order_id, "amount": 19.99})


def two_commits(connection, mark):
    """The least that a claim and a save can be: an insert and an update, each durable."""
    connection.execute("CREATE TABLE bare (id text PRIMARY KEY, result text)")

    def write(order_id):
        connection.execute(f"INSERT INTO bare VALUES ({mark}, '')", (order_id,))
        connection.execute(f"UPDATE bare SET result = {mark} WHERE id = {mark}", ("refunded", order_id))

    return write


def side_by_side(batches, *contenders):
    """For each contender, the microseconds of a first call and of a repeat. `False` skips its repeats."""
    samples = [([], []) for _ in contenders]
    for batch in range(batches + 1):
        turns = list(zip(contenders, samples, strict=True))
        for (write, repeats), times in turns[:: 1 if batch % 2 else -1]:
            orders = [str(uuid4()) for _ in range(BATCH)]
            for phase in times[: 2 if repeats else 1]:
                began = time.perf_counter()
                for order_id in orders:
                    write(order_id)
                phase.append((time.perf_counter() - began) / BATCH * 1e6)
    return [[statistics.median(phase[1:]) for phase in times if phase] for times in samples]


def fill_sql(connection, table, mark, size):
    """With copies of one real row. Written one by one they would take minutes."""
    [(stored,)] = connection.execute(f"SELECT count(*) FROM {table}")
    [sample] = connection.execute(f"SELECT * FROM {table} LIMIT 1")
    rows = [(str(uuid4()), *sample[1:]) for _ in range(size - stored)]
    connection.execute("BEGIN")
    connection.cursor().executemany(f"INSERT INTO {table} VALUES ({', '.join([mark] * len(sample))})", rows)
    connection.execute("COMMIT")


def sql_rows(store, ledger, connections, mark, tidy, sizes, batches):
    write, bare = ours(ledger), two_commits(connections["bare"], mark)
    # Real calls, because a commit is slower until SQLite's log has reached its full size.
    for _ in range(min(sizes)):
        write(str(uuid4()))
        bare(str(uuid4()))
    for size in sizes:
        for table, connection in connections.items():
            fill_sql(connection, table, mark, size)
            connection.execute(tidy)
        (first, replay), (commits,) = side_by_side(batches, (write, True), (bare, False))
        yield f"| {store} | {size:,} | {first:.0f} | {commits:.0f} | {first / commits:.2f} | {replay:.0f} |"


def sqlite_rows(sizes, batches):
    with (
        tempfile.TemporaryDirectory() as directory,
        open_ledger(f"sqlite:///{directory}/writes.db") as ledger,
        closing(sqlite3.connect(f"{directory}/writes.db", isolation_level=None)) as records,
        closing(sqlite3.connect(f"{directory}/bare.db", isolation_level=None)) as bare,
    ):
        bare.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        connections = {"bounded_writes": records, "bare": bare}
        yield from sql_rows("SQLite", ledger, connections, "?", "PRAGMA wal_checkpoint", sizes, batches)


def postgres_rows(sizes, batches):
    with (
        PostgresServer() as server,
        open_ledger(server.url) as ledger,
        psycopg.connect(server.url, autocommit=True) as connection,
    ):
        connections = dict.fromkeys(["bounded_writes", "bare"], connection)
        yield from sql_rows("Postgres", ledger, connections, "%s", "VACUUM ANALYZE", sizes, batches)


def fill_redis(client, size):
    for pattern in ("bounded:write:*", "*#*"):
        keys = list(client.scan_iter(pattern, count=10_000))
        batch = client.pipeline(transaction=False)
        for _ in range(size - len(keys)):
            batch.copy(keys[0], pattern.replace("*", uuid4().hex))
        batch.execute()


def redis_rows(fsync, sizes, batches):
    with (
        RedisServer(appendfsync=fsync, auto_aof_rewrite_percentage=0) as server,
        open_ledger(server.url) as ledger,
        redis.Redis.from_url(server.url) as client,
    ):
        write, peer = ours(ledger), powertools(client)
        write("sample")
        peer("sample")
        for size in sizes:
            fill_redis(client, size)
            mine, theirs = side_by_side(batches, (write, True), (peer, True))
            cells = (f"{a:.0f} | {b:.0f} | {a / b:.2f}" for a, b in zip(mine, theirs, strict=True))
            yield f"| {fsync} | {size:,} | {' | '.join(cells)} |"


def main(sizes=(1_000, 100_000), batches=40):
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores. Microseconds per call.\n")
    print("| Store | Records | First call | Two bare commits | Ratio | Replay |")
    print("|---|--:|--:|--:|--:|--:|")
    print(*sqlite_rows(sizes, batches), *postgres_rows(sizes, batches), sep="\n")
    print("\n| Redis `appendfsync` | Records | First call | Powertools | Ratio | Replay | Powertools | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Couldn't determine the remaining time")  # This is not a Lambda.
        print(*redis_rows("everysec", sizes, batches), *redis_rows("always", sizes, batches), sep="\n")


if __name__ == "__main__":
    main()
