"""Races, kills and freezes of real processes, counting the payments that were really made."""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from langgraph_bounded import NotApplied, OutcomeUnknown, open_ledger

from ..support.modes import Mode
from .conftest import in_turns, on_each_store
from .support import eventually, guard
from .worker import die, processes, work

SYNC, ASYNC = Mode(is_async=False), Mode(is_async=True)


def finish(*workers):
    for worker in workers:
        worker.join(90)
    return {worker.exitcode for worker in workers}


def race(spawn, bank, url, script, **options):
    """Eight processes, half of them async, that also race to create the ledger."""
    barrier = processes.Barrier(8)
    workers = [spawn(work, bank, url, mode, script, barrier=barrier, **options) for mode in [SYNC, ASYNC] * 4]
    assert finish(*workers) == {0}


def test_eight_processes_cause_one_effect_per_key(spawn, bank, url):
    orders = [f"A{number}" for number in range(10)]
    race(spawn, bank, url, ["pay"], orders=orders)
    results = bank.read("results")
    assert bank.read("paid") == orders
    assert (len(results), len(set(results))) == (80, 10)
    assert all("receipt" in result for result in results)


def test_a_winner_may_run_for_longer_than_its_lease(spawn, bank, new_url):
    race(spawn, bank, new_url("postgres"), ["pay", "outlast"], lease=1.5, on_unknown="retry")
    assert bank.read("paid") == ["A1"]
    assert bank.read("results") == bank.read("results")[:1] * 8
    assert "receipt" in bank.read("results")[0]


@pytest.mark.parametrize(
    ("url", "mode", "script", "paid"),
    [
        ("sqlite", "async", ["pay", "die"], ["A1"]),
        ("postgres", "sync", ["pay", "die"], ["A1"]),
        ("postgres", "async", ["die"], []),
        ("redis", "sync", ["die"], []),
    ],
    indirect=["url", "mode"],
)
def test_a_kill_around_the_effect_leaves_it_unknown(spawn, bank, url, durable_ledger, mode, script, paid):
    assert finish(spawn(work, bank, url, mode, script, lease=0.3)) == {-signal.SIGKILL}
    with pytest.raises(OutcomeUnknown):
        bank.refund(durable_ledger, mode)()
    assert bank.read("paid") == paid
    assert [record.error_type for record in durable_ledger.unknown()] == [None]

    def look_it_up(order_id):
        if order_id not in bank.read("paid"):
            raise NotApplied
        return "receipt on file"

    assert "receipt" in bank.refund(durable_ledger, mode, reconcile=look_it_up)()
    assert bank.read("paid") == ["A1"]


@on_each_store
def test_a_kill_after_the_save_replays(spawn, bank, url, durable_ledger, mode):
    worker = spawn(work, bank, url, mode, ["pay"], then_die=True)
    assert finish(worker) == {-signal.SIGKILL}
    assert bank.refund(durable_ledger, mode)() == f"receipt from {worker.pid}"
    assert bank.read("paid") == ["A1"]


@pytest.fixture
def frozen(spawn, bank, url, durable_ledger, mode):
    """Starts a worker, and freezes it inside its write until its lease has lapsed. Returns how to wake it."""

    def start(script):
        worker = spawn(work, bank, url, mode, script, lease=0.4)
        bank.wait_for("holding")
        # Frozen in the middle of a renewal, it would keep SQLite's one write lock.
        path = url.removeprefix("sqlite:///") if url.startswith("sqlite") else ":memory:"
        with closing(sqlite3.connect(path, timeout=60)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            os.kill(worker.pid, signal.SIGSTOP)
            eventually(durable_ledger.unknown)

        def wake():
            bank.add("go on")
            os.kill(worker.pid, signal.SIGCONT)
            assert finish(worker) == {0}
            assert "ERROR write_late" in bank.read("log")
            return f"receipt from {worker.pid}"

        return wake

    return start


@on_each_store
def test_a_frozen_worker_is_not_repeated_and_its_result_still_counts(frozen, bank, durable_ledger, mode):
    wake = frozen(["hold", "pay"])
    refund = bank.refund(durable_ledger, mode)
    with pytest.raises(OutcomeUnknown):
        refund()
    assert wake() == refund()
    assert bank.read("paid") == ["A1"]


@pytest.mark.parametrize(
    ("url", "mode", "ending"),
    [("sqlite", "async", []), ("postgres", "sync", [NotApplied()]), ("redis", "async", [TimeoutError()])],
    indirect=["url", "mode"],
)
def test_a_woken_worker_cannot_touch_a_newer_record(frozen, bank, durable_ledger, mode, ending):
    wake = frozen(["pay", "hold", *ending])
    durable_ledger.resolve(*durable_ledger.unknown(), "by hand")
    wake()
    assert bank.refund(durable_ledger, mode)() == "by hand"
    assert bank.read("paid") == ["A1"]


@in_turns("url", "redis", "sqlite")
def test_a_woken_worker_records_a_write_that_was_wrongly_released(frozen, bank, durable_ledger, mode):
    wake = frozen(["hold", "pay"])
    durable_ledger.release(*durable_ledger.unknown())
    assert wake() == bank.refund(durable_ledger, mode)()
    assert bank.read("paid") == ["A1"]


def test_one_ledger_serves_many_threads_and_loops(any_ledger, bank):
    refunds = [bank.refund(any_ledger, mode) for mode in (SYNC, ASYNC)]
    orders = [f"A{number // 8}" for number in range(160)]
    with ThreadPoolExecutor(16) as threads:
        list(threads.map(lambda number: refunds[number % 2](orders[number]), range(160)))
    assert sorted(bank.read("paid")) == sorted(set(orders))


def test_waiting_tasks_do_not_starve_the_one_that_runs(any_ledger):
    paid = []

    @guard(any_ledger)
    async def refund(order_id):
        paid.append(order_id)
        await asyncio.sleep(0.05)
        return order_id

    async def crowd():
        return await asyncio.gather(*(refund(number % 3) for number in range(150)))

    assert asyncio.run(crowd()) == [0, 1, 2] * 50
    assert sorted(paid) == [0, 1, 2]


def fork_with_an_open_ledger(bank, url, mode):
    ledger = open_ledger(url)
    refund = bank.refund(ledger, mode)
    refund("before")

    def child():
        refund("before")
        refund("shared")
        bank.add("child ready")
        bank.wait_for("parent closed")
        bank.refund(ledger, mode, ["pay", "hold"], lease=0.2)("child")
        die()

    busy = threading.Thread(target=lambda: [refund(f"busy {number}") for number in range(50)])
    busy.start()
    forked = multiprocessing.get_context("fork").Process(target=child)
    forked.start()
    refund("shared")
    busy.join()
    bank.wait_for("child ready")
    ledger.close()
    bank.add("parent closed")
    assert finish(forked) == {-signal.SIGKILL}


@on_each_store
def test_a_ledger_survives_a_fork(spawn, bank, url, mode):
    parent = spawn(fork_with_an_open_ledger, bank, url, mode)
    bank.wait_for("holding")
    with open_ledger(url) as ledger:
        [row] = ledger.unfinished()
        eventually(lambda: ledger.get(row.id).updated_at > row.updated_at)  # The child renews its lease.
    bank.add("go on")
    assert finish(parent) == {0}
    with open_ledger(url) as ledger:
        for order_id in ("before", "shared", "child"):
            bank.refund(ledger, mode)(order_id)
            assert bank.read("paid").count(order_id) == 1
