"""SQLite, Postgres, MySQL, MongoDB and Redis, directly and under SQLAlchemy."""

import atexit
import os
import socket
import sqlite3
import tempfile
from contextlib import ExitStack, closing, contextmanager
from functools import cache, partial

import aiosqlite
import psycopg
import psycopg_pool
import pymongo
import pymysql
import redis
import redis.asyncio
import sqlalchemy
from redis.backoff import NoBackoff
from redis.retry import Retry
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from ...support.servers import PostgresServer, RedisServer, server_or_skip
from ..server import hang_up, never_accepting, refusing, serving
from .case import SYSTEMIC, SYSTEMIC_SAFE, TRANSIENT, TRANSIENT_SAFE, Case

_servers = ExitStack()
atexit.register(_servers.close)


@cache
def _running(kind):
    return _servers.enter_context(server_or_skip(kind))


@contextmanager
def url_of(kind, old="", new=""):
    yield _running(kind).url.replace(old, new, 1)


@contextmanager
def as_scheme(scheme, target):
    with target() as url:
        yield url.replace("http", scheme)


@contextmanager
def sqlite_file(locked=False):
    with tempfile.TemporaryDirectory() as folder, closing(sqlite3.connect(f"{folder}/db")) as holder:
        holder.executescript("CREATE TABLE t (id PRIMARY KEY); INSERT INTO t VALUES (1)")
        if locked:
            holder.execute("BEGIN EXCLUSIVE")
        yield f"{folder}/db"


def with_sqlite(sql, path):
    with closing(sqlite3.connect(path, timeout=0)) as connection:
        connection.execute(sql)


def on_sqlite(action, **options):
    def call(path):
        with closing(sqlite3.connect(path, timeout=0, **options)) as connection:
            action(connection)

    return call


KEEPS_EARLIER_ROWS = "insert or fail into t values (2), (1)"


def insert_and_commit(connection):
    connection.execute("INSERT INTO t VALUES (2)")
    connection.commit()


def insert_and_commit_in_sql(connection):
    connection.execute("INSERT INTO t VALUES (2)")
    connection.execute("COMMIT;")


@contextmanager
def sqlite_file_being_read():
    """Others can write, but not commit."""
    with sqlite_file() as path, closing(sqlite3.connect(path)) as reader:
        reader.executescript("BEGIN; SELECT * FROM t")
        yield path


async def aiosqlite_batch(path):
    async with aiosqlite.connect(path, isolation_level=None) as connection:
        await connection.executemany("INSERT INTO t VALUES (?)", [(2,), (1,)])


class Table(orm.DeclarativeBase): ...


class Order(Table):
    __tablename__ = "t"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)


ONE_CONNECTION = {"pool_size": 1, "max_overflow": 0, "pool_timeout": 0.01}


def with_orm(read, path, order=2):
    """Commits a row. Another caller then takes the pool's only connection."""
    engine = sqlalchemy.create_engine(f"sqlite:///{path}", **ONE_CONNECTION)
    try:
        with orm.Session(engine) as session:
            session.add(row := Order(id=order))
            session.commit()
            with engine.connect():
                return read(session, row)
    finally:
        engine.dispose()


async def with_async_orm(path):
    engine = create_async_engine(f"sqlite+aiosqlite:///{path}", **ONE_CONNECTION)
    try:
        async with AsyncSession(engine) as session:
            session.add(row := Order(id=2))
            await session.commit()
            async with engine.connect():
                await session.refresh(row)
    finally:
        await engine.dispose()


def with_pymysql(url):
    pymysql.connect(host="127.0.0.1", port=int(url.rpartition(":")[2]), user="dummy", read_timeout=0.2)


def with_pymongo(url):
    with pymongo.MongoClient(url.replace("http", "mongodb"), serverSelectionTimeoutMS=50) as client:
        client.shop.orders.insert_one({})


def with_psycopg(sql, url):
    with psycopg.connect(url) as connection:
        connection.execute(sql)


async def with_async_psycopg(sql, url):
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await connection.execute(sql)


def with_sqlalchemy(sql, url):
    url = f"sqlite:///{url}?timeout=0" if "://" not in url else url.replace("://", "+psycopg://")
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).connect() as connection:
        connection.exec_driver_sql(sql)


def lost_a_race(url):
    with psycopg.connect(url, autocommit=True) as winner, psycopg.connect(url) as loser:
        winner.execute("CREATE TABLE IF NOT EXISTS race AS SELECT 0 AS n")
        loser.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT * FROM race")
        winner.execute("UPDATE race SET n = n + 1")
        loser.execute("UPDATE race SET n = n + 1")


def psycopg_pool_is_empty(url):
    with psycopg_pool.ConnectionPool(url, min_size=1, open=True) as pool, pool.connection():
        pool.getconn(timeout=0.01)


def sqlalchemy_pool_is_empty(path):
    engine = sqlalchemy.create_engine(f"sqlite:///{path}", pool_size=1, max_overflow=0, pool_timeout=0.01)
    with engine.connect():
        engine.connect()


def as_role(name, options):
    """Log in as a new role, on a server that asks this role for its password."""

    def call(url):
        rules = _running(PostgresServer).directory / "data" / "pg_hba.conf"
        rules.write_text(f"host all {name} 127.0.0.1/32 password\n{rules.read_text()}")
        _running(PostgresServer).restart()
        with_psycopg(f"CREATE ROLE {name} LOGIN {options}", url)
        psycopg.connect(url, user=name, password="dummy")

    return call


def connection_breaks(url):
    with psycopg.connect(url) as connection, socket.socket(fileno=os.dup(connection.fileno())) as wire:
        wire.shutdown(socket.SHUT_RDWR)
        connection.execute("SELECT 1")


def psycopg_pool_is_closed(url):
    psycopg_pool.ConnectionPool(url, open=False).getconn()


def raising(sqlstate):
    return f"DO $$ BEGIN RAISE EXCEPTION USING ERRCODE = '{sqlstate}'; END $$"


postgres = partial(url_of, PostgresServer)
SQLITE = {
    "locked": (TRANSIENT_SAFE, "INSERT INTO t VALUES (2)", partial(sqlite_file, locked=True)),
    "duplicate key": (SYSTEMIC_SAFE, "INSERT INTO t VALUES (1)", sqlite_file),
    "no such table": (SYSTEMIC_SAFE, 'SELECT * FROM "database is locked"', sqlite_file),
}
POSTGRES = {
    "refused": (TRANSIENT_SAFE, "", partial(as_scheme, "postgresql", refusing)),
    "no such role": (SYSTEMIC_SAFE, "", partial(postgres, "postgres@", "nobody@")),
    "syntax": (SYSTEMIC_SAFE, "SELEC", postgres),
    "duplicate key": (
        SYSTEMIC_SAFE,
        "CREATE TABLE t (n int UNIQUE); INSERT INTO t VALUES (1), (1)",
        postgres,
    ),
    "statement timeout": (TRANSIENT_SAFE, "SET statement_timeout = 5; SELECT pg_sleep(30)", postgres),
    "cancelled": (SYSTEMIC_SAFE, "SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(30)", postgres),
    "terminated": (TRANSIENT, "SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(30)", postgres),
    "no privilege": (SYSTEMIC_SAFE, "SET ROLE pg_monitor; SELECT * FROM pg_authid", postgres),
    "deadlock": (TRANSIENT_SAFE, raising("40P01"), postgres),
    "completion unknown": (TRANSIENT, raising("40003"), postgres),
    "a foreign server is down": (TRANSIENT, raising("08001"), postgres),
    "disk full": (SYSTEMIC, raising("53100"), postgres),
}


def on_redis(action, retries=0, **timeouts):
    def call(url):
        with redis.Redis.from_url(url, retry=Retry(NoBackoff(), retries), **timeouts) as client:
            action(client)

    return call


async def async_ping(url):
    async with redis.asyncio.Redis.from_url(url) as client:
        await client.ping()


def batch(transaction):
    return on_redis(lambda client: client.pipeline(transaction).set("text", "a").incr("text").execute())


def watched_key_changes(client):
    with client.pipeline() as pipeline:
        pipeline.watch("watched")
        client.incr("watched")
        pipeline.multi()
        pipeline.incr("watched").execute()


def killed_in_a_batch(client):
    kill = ("CLIENT", "KILL", "ID", client.client_id(), "SKIPME", "no")
    client.pipeline(transaction=False).incr("n").execute_command(*kill).incr("n").execute()


def loading_late_in_a_batch(client):
    client.pipeline(transaction=False).incr("n").eval("return {err = 'LOADING data'}", 0).execute()


def pool_is_empty(url):
    pool = redis.ConnectionPool.from_url(url, max_connections=1)
    with closing(pool):
        pool.get_connection()
        pool.get_connection()


def resent_then_rejected(url):
    """The first try is run, but its answer comes too late. The second is rejected."""
    with redis.Redis.from_url(url) as other:
        backoff = NoBackoff()
        backoff.compute = lambda failures: other.set("queue", "no list") and 0
        with redis.Redis.from_url(url, retry=Retry(backoff, 1), socket_timeout=0.3) as client:
            client.execute_command("BLPOP", "queue", 0)


redis_url = partial(url_of, RedisServer)
no_redis = partial(as_scheme, "redis", refusing)
ping = on_redis(redis.Redis.ping)
SCRIPT = "redis.call('set', 'text', 'a'); redis.call('incr', 'text')"
case = partial(Case, "Databases")


def statements(situations, callers):
    return [
        case(f"{client}: {name}", label, partial(call, sql), target)
        for name, (label, sql, target) in situations.items()
        for client, call in callers.items()
    ]


CASES = [
    *statements(SQLITE, {"sqlite3": with_sqlite, "SQLAlchemy on SQLite": with_sqlalchemy}),
    *statements(
        POSTGRES,
        {
            "psycopg": with_psycopg,
            "psycopg async": with_async_psycopg,
            "SQLAlchemy on Postgres": with_sqlalchemy,
        },
    ),
    case(
        "sqlite3: late in a batch",
        SYSTEMIC,
        on_sqlite(lambda c: c.executemany("INSERT INTO t VALUES (?)", [(2,), (1,)]), isolation_level=None),
        sqlite_file,
    ),
    case(
        "sqlite3: late in a script",
        SYSTEMIC,
        on_sqlite(lambda c: c.executescript("INSERT INTO t VALUES (2); INSERT INTO t VALUES (1)")),
        sqlite_file,
    ),
    case("sqlite3: OR FAIL", SYSTEMIC, on_sqlite(lambda c: c.execute(KEEPS_EARLIER_ROWS)), sqlite_file),
    case("SQLAlchemy on SQLite: OR FAIL", SYSTEMIC, partial(with_sqlalchemy, KEEPS_EARLIER_ROWS), sqlite_file),
    case("sqlite3: locked at the commit", TRANSIENT, on_sqlite(insert_and_commit), sqlite_file_being_read),
    case("sqlite3: locked at COMMIT", TRANSIENT, on_sqlite(insert_and_commit_in_sql), sqlite_file_being_read),
    case(
        "sqlite3: locked before the commit",
        TRANSIENT_SAFE,
        on_sqlite(insert_and_commit),
        partial(sqlite_file, locked=True),
    ),
    case("aiosqlite: late in a batch", SYSTEMIC, aiosqlite_batch, sqlite_file),
    case("ORM: duplicate key", SYSTEMIC_SAFE, partial(with_orm, None, order=1), sqlite_file),
    case("ORM: attribute after the commit", TRANSIENT, partial(with_orm, lambda session, row: row.id), sqlite_file),
    case("ORM: refresh after the commit", TRANSIENT, partial(with_orm, orm.Session.refresh), sqlite_file),
    case(
        "ORM: get after the commit",
        TRANSIENT,
        partial(with_orm, lambda session, row: session.get(Order, 1)),
        sqlite_file,
    ),
    case("ORM async: refresh after the commit", TRANSIENT, with_async_orm, sqlite_file),
    case("PyMySQL: refused", TRANSIENT_SAFE, with_pymysql, refusing),
    case("PyMySQL: no greeting", TRANSIENT, with_pymysql, partial(serving, hang_up)),
    case("pymongo: refused", TRANSIENT_SAFE, with_pymongo, refusing),
    case("psycopg: serialization failure", TRANSIENT_SAFE, lost_a_race, postgres),
    case("psycopg: no TLS", SYSTEMIC_SAFE, partial(psycopg.connect, sslmode="require"), postgres),
    case("psycopg: wrong password", SYSTEMIC_SAFE, as_role("forgetful", "PASSWORD 'other'"), postgres),
    case(
        "psycopg: too many connections",
        TRANSIENT_SAFE,
        as_role("late", "PASSWORD 'dummy' CONNECTION LIMIT 0"),
        postgres,
    ),
    case("psycopg: connection breaks", TRANSIENT, connection_breaks, postgres),
    case(
        "psycopg: connect timeout",
        TRANSIENT_SAFE,
        partial(psycopg.connect, connect_timeout=2),
        partial(as_scheme, "postgresql", never_accepting),
    ),
    case("psycopg: pool closed", SYSTEMIC_SAFE, psycopg_pool_is_closed, postgres),
    case("psycopg: pool timeout", TRANSIENT_SAFE, psycopg_pool_is_empty, postgres),
    case("SQLAlchemy: pool timeout", TRANSIENT_SAFE, sqlalchemy_pool_is_empty, sqlite_file),
    case("redis: refused", TRANSIENT_SAFE, ping, no_redis),
    case("redis: refused at each of its retries", TRANSIENT_SAFE, on_redis(redis.Redis.ping, 2), no_redis),
    case("redis async: refused", TRANSIENT_SAFE, async_ping, no_redis),
    case(
        "redis: connect timeout",
        TRANSIENT_SAFE,
        on_redis(redis.Redis.ping, socket_connect_timeout=0.05),
        partial(as_scheme, "redis", never_accepting),
    ),
    case("redis: wrong password", SYSTEMIC_SAFE, ping, partial(redis_url, "//", "//nobody:wrong@")),
    case("redis async: wrong password", SYSTEMIC_SAFE, async_ping, partial(redis_url, "//", "//nobody:no@")),
    case(
        "redis: read timeout",
        TRANSIENT,
        on_redis(lambda client: client.execute_command("WAIT", 1, 0), socket_timeout=0.3),
        redis_url,
    ),
    case("redis: bad command", SYSTEMIC_SAFE, on_redis(lambda client: client.incrby("n", "x")), redis_url),
    case("redis: error late in a batch", SYSTEMIC, batch(transaction=False), redis_url),
    case("redis: error late in a transaction", SYSTEMIC, batch(transaction=True), redis_url),
    case("redis: error late in a script", SYSTEMIC, on_redis(lambda client: client.eval(SCRIPT, 0)), redis_url),
    case("redis: pool exhausted", TRANSIENT_SAFE, pool_is_empty, redis_url),
    case("redis: timeout, resent, rejected", SYSTEMIC, resent_then_rejected, redis_url),
    case("redis: loading, late in a batch", TRANSIENT, on_redis(loading_late_in_a_batch), redis_url),
    case("redis: watched key changed", TRANSIENT_SAFE, on_redis(watched_key_changes), redis_url),
    case("redis: connection lost in a batch", TRANSIENT, on_redis(killed_in_a_batch), redis_url),
]
