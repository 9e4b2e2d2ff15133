from itertools import cycle

import pytest

from langgraph_bounded import open_ledger
from langgraph_bounded._shared import clock as _clock

from ..support.servers import pgbouncer, postgres_server, redis_server  # noqa: F401
from .support import DURABLE_STORES, Shop
from .worker import Bank, processes


def in_turns(name, *values):
    """Runs a test once for each value of the fixture `name`, sync and async in turns, in place of every pair."""
    return pytest.mark.parametrize((name, "mode"), list(zip(values, cycle(["sync", "async"]))), indirect=[name, "mode"])


on_each_store = in_turns("url", *DURABLE_STORES)


@pytest.fixture
def new_url(request, tmp_path):
    """From a store's name to the URL of an empty one."""

    def make(store):
        if store == "postgres":
            return request.getfixturevalue("postgres_server").emptied_database("direct")
        if store == "pgbouncer":
            pooler = request.getfixturevalue("pgbouncer")
            return pooler.in_front_of(pooler.postgres.emptied_database("pooled"))
        if store == "redis":
            import redis

            url = request.getfixturevalue("redis_server").url
            with redis.Redis.from_url(url) as client:
                client.flushall()
            return url
        return "memory://" if store == "memory" else f"sqlite:///{tmp_path}/writes.db"

    return make


@pytest.fixture(params=DURABLE_STORES)
def url(request, new_url):
    return new_url(request.param)


@pytest.fixture(params=["memory", *DURABLE_STORES])
def any_ledger(request, new_url):
    with open_ledger(new_url(request.param)) as ledger:
        yield ledger


@pytest.fixture
def durable_ledger(url):
    with open_ledger(url) as ledger:
        yield ledger


@pytest.fixture
def ledger():
    """For rules that do not depend on the store."""
    with open_ledger("memory://") as ledger:
        yield ledger


@pytest.fixture
def shop(any_ledger, mode):
    return Shop(any_ledger, mode)


@pytest.fixture
def move_clock(monkeypatch):
    """Moves the memory ledger's clock."""
    monkeypatch.setattr(_clock, "offset", _clock.offset)
    return _clock.advance


@pytest.fixture
def bank(tmp_path):
    return Bank(tmp_path)


@pytest.fixture
def spawn():
    """Runs a function in another process, which does not outlive the test."""
    started = []

    def start(function, *args, **kwargs):
        process = processes.Process(target=function, args=args, kwargs=kwargs)
        process.start()
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.join()
