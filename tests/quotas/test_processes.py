"""One quota, shared by real processes on real stores, some of which are killed."""

import json
import multiprocessing
import random
import subprocess
import sys
import time

import pytest

from langgraph_bounded import Budget, open_ledger

from ..support.modes import Mode
from ..writes.worker import processes
from . import worker
from .support import BUSY, COMPLETED, FORMS, Service, answering, daily, ending, spent

SERVICES = [Service(form, Mode(is_async)) for is_async in (True, False) for form in FORMS]


@pytest.fixture(params=["sqlite", "postgres", "redis"])
def url(request, new_url):
    url = new_url(request.param)
    open_ledger(url).close()
    return url


@pytest.mark.parametrize(
    ("url", "limit", "services"),
    [("sqlite", 3050, SERVICES[:4]), ("pgbouncer", 25_000, SERVICES[-4:]), ("redis", 10_000, SERVICES[1:5])],
    indirect=["url"],
)
def test_four_processes_of_fifty_runs_serve_all_that_fits_and_no_more(url, bank, spawn, limit, services):
    barrier = processes.Barrier(4)
    for process in [spawn(worker.serve, bank, url, service, barrier, 50, limit) for service in services]:
        process.join(170)
        assert process.exitcode == 0
    served = len(bank.read("served"))
    assert limit - 100 < served * 100 <= limit
    assert (len(bank.read("endings")), set(bank.read("endings")) - {"None"}) == (200, {"quota"})
    with open_ledger(url) as ledger:
        assert spent(daily(ledger, per=None, calls=1)) == (served * 100, served)


def test_workers_that_are_killed_at_random_lose_only_their_calls_under_way(url, bank, spawn, monkeypatch):
    worker.shorten_leases(monkeypatch.setattr)
    chance, runs, kills = random.Random(0), 5, 3
    started = [spawn(worker.serve_until_killed, bank, url, chance.choice(SERVICES), runs) for _ in range(kills)]
    for process in started:
        while str(process.pid) not in bank.read("served"):
            assert process.is_alive()
            time.sleep(0.01)
        time.sleep(chance.random() / 5)
        process.kill()
        process.join()
    time.sleep(worker.LEASE_SECONDS)
    with open_ledger(url) as ledger:
        tokens, calls = spent(daily(ledger, per=None, calls=1))
        served, finished = len(bank.read("served")), len(bank.read("finished"))
        assert served - kills * runs <= finished <= calls <= served
        assert tokens == calls * 100
        # With room for just one call and no time to wait, any hold that was left would refuse it.
        budget = Budget(quotas=[daily(ledger, per=None, calls=calls + 1)], deadline=30)
        monkeypatch.setattr("langgraph_bounded._engine.quotas.LONGEST_WAIT_SECONDS", 0)
        assert ending(SERVICES[0].ask(SERVICES[0].graph(answering(), budget))) == COMPLETED


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
def test_a_live_call_keeps_its_hold_beyond_the_lease_and_a_dead_one_does_not(url, bank, spawn, monkeypatch):
    worker.shorten_leases(monkeypatch.setattr)
    spawn(worker.hold, bank, url, service := SERVICES[0], short_lease=True)
    bank.wait_for("holding")
    with open_ledger(url) as ledger:
        quota = daily(ledger, per=None, calls=1)
        brief = Budget(quotas=[quota], deadline=worker.LEASE_SECONDS * 2.5)
        assert ending(service.ask(service.graph(answering(), brief))) == BUSY
        bank.add("die")
        assert ending(service.ask(service.graph(answering(), [quota]))) == COMPLETED
        assert spent(quota) == (100, 1)


def test_a_dead_workers_hold_lapses_within_thirty_seconds(new_url, bank, spawn):
    url = new_url("sqlite")
    bank.add("die")
    spawn(worker.hold, bank, url, service := SERVICES[0], short_lease=False).join()
    with open_ledger(url) as ledger:
        # The store's clock cannot be moved, so the hold is made older.
        graph = service.graph(answering(), Budget(quotas=[daily(ledger, per=None, calls=1)], deadline=1))
        assert ending(service.ask(graph)) == BUSY
        spent(daily(ledger, per=None, calls=1))  # The waiter has left the line by the time that this is answered.
        [(id, token)] = ledger._execute("SELECT id, token FROM bounded_writes")
        row = ledger.get(id)
        body = json.loads(row.body)
        for entry in body["entries"].values():
            entry[0] = row.read_at - 30
        assert ledger.replace(row._replace(body=json.dumps(body)), token)
        assert ending(service.ask(graph)) == COMPLETED


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_uses_its_parents_quota(new_url):
    service = Service("middleware", Mode(is_async=False))
    with open_ledger(new_url("sqlite")) as ledger:
        graph = service.graph(answering(), [quota := daily(ledger, per=None, calls=9)])
        service.ask(graph)
        child = multiprocessing.get_context("fork").Process(target=service.ask, args=(graph,), daemon=True)
        child.start()
        child.join(60)
        service.ask(graph)
        assert (child.exitcode, spent(quota)) == (0, (300, 3))


def test_a_program_that_ends_on_a_cancelled_run_still_charges_it(new_url):
    url = new_url("sqlite")
    program = f"""
import asyncio, time
from langgraph_bounded import Budget, Quota, bounded, open_ledger, spend

ledger = open_ledger({url!r})
replace = ledger.replace
ledger.replace = lambda *args: time.sleep(0.5) or replace(*args)

@bounded(Budget(quotas=[Quota("daily", ledger=ledger, scope="global", tokens=9)]))
async def work():
    spend(tokens=7)
    raise asyncio.CancelledError

asyncio.run(work())
"""
    assert "CancelledError" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    with open_ledger(url) as ledger:
        assert spent(daily(ledger, per=None, calls=1)) == (7, 0)
