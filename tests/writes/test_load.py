"""Hundreds of writes at once, on a store that is far away, slow, down or silent."""

import asyncio
import sqlite3
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from langgraph_bounded import LedgerError, NotApplied, open_ledger
from langgraph_bounded.ledgers._memory import MemoryLedger

from ..support.modes import Mode
from ..support.servers import PostgresServer, RedisServer, server_or_skip
from .relay import Relay
from .support import DURABLE_STORES, Shop, events, eventually, guard

STATED_SECONDS = 20  # docs/ledgers.md gives this as the longest that a caller waits for a store that has gone.
MODES = Mode(is_async=False), Mode(is_async=True)


class OwnLedger(MemoryLedger):
    """It has only the five operations, and each change takes `latency`. `connections` of them run at once."""

    def __init__(self, latency=0.01, connections=1000):
        super().__init__()
        self.latency, self.connections = latency, ThreadPoolExecutor(connections)
        self.answering, self.renewing = threading.Event(), threading.Event()
        self.answering.set()
        self.renewing.set()
        self.longest_silence = 0.0

    def travel(self):
        self.answering.wait()
        self.connections.submit(time.sleep, self.latency).result()

    def insert(self, row):
        self.travel()
        return super().insert(row)

    def get(self, id):
        self.travel()
        return super().get(id)

    def replace(self, row, token, updated_at=None):
        if row.token == token:
            self.renewing.wait()
        self.travel()
        if old := super().get(row.id):
            self.longest_silence = max(self.longest_silence, old.read_at - old.updated_at)
        return super().replace(row, token, updated_at)

    def close(self):
        self.answering.set()
        self.renewing.set()
        super().close()
        self.connections.shutdown()


def outcomes(mode, write, count):
    """What each of `count` callers at once returned or raised."""

    async def crowd():
        return await asyncio.gather(*map(write, range(count)), return_exceptions=True)

    if mode.is_async:
        return asyncio.run(crowd())
    with ThreadPoolExecutor(count) as threads:
        calls = [threads.submit(write, number) for number in range(count)]
        return [call.exception() or call.result() for call in calls]


def slow_write(mode, paid, seconds):
    def pay(order_id):
        paid.append(order_id)
        time.sleep(seconds)
        return order_id

    async def apay(order_id):
        paid.append(order_id)
        await asyncio.sleep(seconds)
        return order_id

    return apay if mode.is_async else pay


def nothing_found():
    raise NotApplied


def side_by_side(function, cases):
    """Its result for each case. They run at once, since each mostly waits."""
    with ThreadPoolExecutor(len(cases)) as threads:
        return list(threads.map(function, cases))


async def outlast_the_lease(count, ledger, rival):
    paid, may_end = [], asyncio.Event()

    @guard(ledger, type(ledger).__name__, lease=3)
    async def refund(order_id):
        paid.append(order_id)
        await may_end.wait()
        return order_id

    @guard(rival, type(ledger).__name__, lease=3, reconcile=nothing_found)
    async def repeat(order_id):
        paid.append(order_id)

    first = asyncio.gather(*map(refund, range(count)))
    await asyncio.to_thread(eventually, lambda: len(paid) == count)
    await asyncio.sleep(3.1)
    lapsed = await rival.aunknown()
    repeats = asyncio.gather(*map(repeat, range(0, count, 10)))
    await asyncio.sleep(0.3)
    may_end.set()
    assert (lapsed, await first, await repeats) == ([], [*range(count)], [*range(0, count, 10)]), ledger
    assert sorted(paid) == [*range(count)], ledger


def test_hundreds_of_writes_that_outlast_their_lease_are_not_repeated(new_url, caplog):
    with ExitStack() as stack:
        own = stack.enter_context(OwnLedger())
        cases = [(100, own, own)]  # It takes a request for each lease, and shares the CPU with the other cases.
        for url in map(new_url, DURABLE_STORES):
            far = url if url.startswith("sqlite") else stack.enter_context(Relay(url, latency=0.01)).url
            cases.append((450, *(stack.enter_context(open_ledger(each)) for each in (far, url))))
        side_by_side(lambda case: asyncio.run(outlast_the_lease(*case)), cases)
    assert Counter(record.bounded_name for record in events(caplog, "write_late")) == {}


def test_a_store_that_cannot_keep_up_gets_fewer_writes_and_none_lapses(caplog):
    """One connection renews at most 100 leases in a lease, and 140 are asked for."""

    def overload(mode):
        paid = []
        with OwnLedger(latency=0.04, connections=1) as ledger:
            results = outcomes(mode, guard(ledger, lease=4, wait=3)(slow_write(mode, paid, 5)), 140)
            assert ledger.unfinished() == []
            assert ledger.longest_silence < 4
        refused = [result for result in results if isinstance(result, LedgerError)]
        assert sorted(paid) == [result for result in results if isinstance(result, int)]
        assert len(paid) + len(refused) == 140
        assert paid and refused and all("could not renew" in str(error) for error in refused)

    side_by_side(overload, MODES)
    assert (len(events(caplog, "leases_behind")), events(caplog, "write_late")) == (2, [])


def test_a_write_whose_renewals_are_slow_but_in_time_is_not_called_late(caplog):
    """A renewal takes over half of the lease, so two in a row take longer than all of it."""

    class SlowRenewals(OwnLedger):
        def replace(self, row, token, updated_at=None):
            time.sleep(2.1 if row.token == token else 0)
            return super().replace(row, token, updated_at)

    def pay(mode):
        with SlowRenewals(latency=0) as ledger:
            assert outcomes(mode, guard(ledger, lease=4)(slow_write(mode, [], 5.8)), 1) == [0]
        assert ledger.longest_silence < 4

    side_by_side(pay, MODES)
    assert events(caplog, "write_late") == []


def test_writes_that_end_together_are_saved_a_few_at_a_time(mode):
    """A renewal would otherwise queue at the store behind every one of them."""
    paid, saving, crowds, may_end = [], set(), [], threading.Event()

    class CountsSaves(OwnLedger):
        def replace(self, row, token, updated_at=None):
            saving.add(row.id)
            crowds.append(len(saving))
            replaced = super().replace(row, token, updated_at)
            saving.remove(row.id)
            return replaced

    def pay(order_id):
        paid.append(order_id)
        if len(paid) == 30:
            may_end.set()
        may_end.wait(60)
        return order_id

    async def apay(order_id):
        return await asyncio.wrap_future(threads.submit(pay, order_id))

    with CountsSaves(connections=1) as ledger, ThreadPoolExecutor(30) as threads:
        assert outcomes(mode, guard(ledger, lease=600)(apay if mode.is_async else pay), 30) == [*range(30)]
        assert ledger.unfinished() == []
    assert len(crowds) == 30
    assert max(crowds) <= 8


def test_while_renewals_are_late_repeats_are_answered_and_new_writes_wait(mode, caplog):
    with OwnLedger(latency=0) as ledger, ThreadPoolExecutor(2) as threads:
        shop, may_end = Shop(ledger, mode), threading.Event()
        shop.refund()("done")
        shop.then += [TimeoutError(), lambda: may_end.wait(60)]
        with pytest.raises(TimeoutError):
            shop.refund()("unknown")
        ledger.renewing.clear()
        running = threads.submit(shop.refund(lease=0.4), "running")
        eventually(lambda: "running" in shop.paid)
        time.sleep(0.2)

        assert shop.refund(wait=0)("done") == "receipt 1"
        for order_id, options in [("new", {}), ("unknown", {"reconcile": nothing_found}), ("unknown", {})]:
            with pytest.raises(LedgerError, match="could not renew"):
                shop.refund(wait=0.05, on_unknown="retry", **options)(order_id)
        waiting = threads.submit(shop.refund(), "new")
        time.sleep(0.1)
        assert shop.paid == ["done", "unknown", "running"]
        ledger.renewing.set()
        assert waiting.result() == "receipt 4"
        may_end.set()
        running.result()
    assert [(record.bounded_name, record.bounded_running) for record in events(caplog, "leases_behind")] == [
        ("refund", 1)
    ]


def half_before_and_half_after(mode, ledger, fail):
    """80 callers, of which 40 are inside their write when the store fails. Counts how they ended."""
    inside, failed = [], threading.Event()

    def pay(order_id):
        inside.append(order_id)
        failed.wait(60)
        return "paid"

    async def apay(order_id):
        inside.append(order_id)
        while not failed.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return "paid"

    guarded, times = guard(ledger, name=f"refund {mode}")(apay if mode.is_async else pay), []

    @contextmanager
    def timed():
        """Each caller has a clock of its own, since hundreds of threads take seconds to start."""
        called_at = time.monotonic()
        try:
            yield
        finally:
            times.append((called_at, time.monotonic()))

    async def awrite(number):
        with timed():
            return await guarded(number)

    write = awrite if mode.is_async else timed()(guarded)
    with ThreadPoolExecutor(1) as thread:
        early = thread.submit(outcomes, mode, write, 40)
        eventually(lambda: len(inside) == 40)
        fail()
        began = time.monotonic()
        failed.set()
        results = outcomes(mode, lambda number: write(40 + number), 40) + early.result()
    assert max(ended_at - max(called_at, began) for called_at, ended_at in times) < STATED_SECONDS, ledger
    return Counter(result if result == "paid" else type(result) for result in results), len(inside)


def test_every_caller_hears_in_the_stated_time_that_its_store_has_gone(new_url, tmp_path, caplog):
    """All fail side by side, sync and async, as each takes ten seconds or more."""
    with ExitStack() as stack:
        failures = {}

        def add(name, url, fail):
            both_are_inside = threading.Barrier(len(MODES), action=fail, timeout=60)
            for mode in MODES:
                failures[name, mode] = mode, stack.enter_context(open_ledger(url)), both_are_inside.wait

        for store in ("postgres", "pgbouncer", "redis"):
            relay = Relay(new_url(store))
            add(f"{store} is silent", relay.url, relay.passing.clear)
            stack.enter_context(relay)
        for server in (server_or_skip(PostgresServer, fsync="off"), server_or_skip(RedisServer)):
            stack.enter_context(server)
            add(f"{type(server).__name__} is down", server.url, server.stop)
        add("sqlite is locked", new_url("sqlite"), lambda: other.execute("BEGIN IMMEDIATE"))
        other = stack.enter_context(closing(sqlite3.connect(tmp_path / "writes.db", check_same_thread=False)))
        # A sync caller is itself inside the user's operation, which only that can end.
        own = stack.enter_context(OwnLedger(latency=0))
        failures["a user's store is silent"] = MODES[1], own, own.answering.clear
        ended = side_by_side(lambda failure: half_before_and_half_after(*failure), failures.values())
    assert dict(zip(failures, ended, strict=True)) == dict.fromkeys(failures, ({"paid": 40, LedgerError: 40}, 40))
    assert len(events(caplog, "write_not_saved")) == 40 * len(failures)


def test_a_claim_that_lands_after_its_caller_gave_up_is_released(monkeypatch):
    monkeypatch.setattr("langgraph_bounded.ledgers._threads._SILENT_SECONDS", 0.2)
    with OwnLedger(latency=0) as ledger:
        paid = []

        @guard(ledger)
        async def refund(order_id):
            paid.append(order_id)

        ledger.answering.clear()
        with pytest.raises(LedgerError, match="has not answered"):
            asyncio.run(refund("A1"))
        ledger.answering.set()
    assert (paid, ledger.unfinished()) == ([], [])


def test_a_rerun_that_waits_for_room_finds_a_result_that_was_settled_meanwhile(mode):
    def lost(order_id):
        raise TimeoutError

    with OwnLedger(latency=0) as ledger, ThreadPoolExecutor(1) as thread:
        refund = guard(ledger, on_unknown="retry", wait=5)(mode.node(lost))
        assert type(outcomes(mode, refund, 1)[0]) is TimeoutError
        [record] = ledger.unknown()
        ledger.renewing.clear()
        thread.submit(guard(ledger, name="long", lease=1)(lambda order_id: ledger.renewing.wait()), 0)
        time.sleep(0.6)  # Its renewal is late by now, so this process takes no new lease.
        threading.Timer(0.2, ledger.resolve, (record, "paid")).start()
        ended = outcomes(mode, refund, 1)
        ledger.renewing.set()
    assert ended == ["paid"]
