"""A store that goes away, is slow, or loses a reply."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from langgraph_bounded import LedgerError, NotApplied, OutcomeUnknown, WriteInProgress, open_ledger
from langgraph_bounded.ledgers._memory import MemoryLedger

from ..support.servers import PostgresServer, RedisServer, server_or_skip
from .relay import Relay
from .support import Shop, events, eventually, guard


@pytest.fixture(scope="module", params=[partial(PostgresServer, fsync="off"), RedisServer], ids=["postgres", "redis"])
def own_server(request):
    with server_or_skip(request.param) as server:
        yield server


@pytest.fixture
def server(own_server):
    yield own_server
    if own_server.process.poll() is not None:
        own_server.start()


@pytest.fixture
def shop(server, mode):
    with open_ledger(server.url) as ledger:
        yield Shop(ledger, mode)


@pytest.fixture
def refund(shop, request):
    return shop.refund(name=request.node.name)


def test_records_outlive_a_restart(server, shop, refund, mode):
    refund("A1")
    shop.then.append(TimeoutError())
    with pytest.raises(TimeoutError):
        refund("B2")
    server.restart(crash=mode.is_async)
    assert refund("A1") == "receipt 1"
    with pytest.raises(OutcomeUnknown):
        refund("B2")
    assert shop.paid == ["A1", "B2"]


def test_nothing_runs_while_the_ledger_is_down(server, shop, refund):
    server.stop()
    with pytest.raises(LedgerError, match=str(server.port)):
        refund("A1")
    assert shop.paid == []
    server.start()
    assert refund("A1") == "receipt 1"


def test_a_restart_during_the_write_loses_nothing(server, shop, refund):
    shop.then.append(lambda: server.restart(crash=True))
    assert refund("A1") == refund("A1") == "receipt 1"


def test_the_caller_gets_its_result_though_it_cannot_be_saved(server, shop, request, caplog, monkeypatch):
    monkeypatch.setattr("langgraph_bounded._writes.outcome._RETRY_SECONDS", 0.1)
    refund = shop.refund(name=request.node.name, lease=0.3)
    shop.then.append(server.stop)
    assert refund("A1") == "receipt 1"
    assert [record.levelname for record in events(caplog, "write_not_saved")] == ["WARNING"]
    server.start()
    with pytest.raises(OutcomeUnknown):
        refund("A1")


@pytest.mark.parametrize("store", ["postgres", "pgbouncer", "redis"])
def test_a_lost_reply_changes_nothing(new_url, store, mode, caplog):
    with Relay(new_url(store)) as relay, open_ledger(relay.url) as ledger:
        shop = Shop(ledger, mode)
        refund = shop.refund()
        refund("warm")
        relay.lose_next_reply = True
        assert refund("claim") == "receipt 2"
        shop.then.append(lambda: setattr(relay, "lose_next_reply", True))
        assert refund("save") == refund("save") == "receipt 3"
        assert not relay.lose_next_reply
        assert ledger.unfinished() == []
    assert events(caplog, "write_late") == []


class Faulty(MemoryLedger):
    """Calls what is queued for an operation before doing it."""

    def __init__(self):
        super().__init__()
        self.before_change, self.after_insert = [], []

    def insert(self, row):
        found = super().insert(row)
        if self.after_insert:
            self.after_insert.pop()()
        return found

    def _matches(self, *condition):
        if self.before_change:
            self.before_change.pop()()
        return super()._matches(*condition)


def fail():
    raise ConnectionError


def test_a_save_and_a_release_are_retried(mode):
    with Faulty() as ledger:
        shop = Shop(ledger, mode)
        refund = shop.refund()
        shop.then.append(NotApplied())
        ledger.before_change += [fail] * 3
        with pytest.raises(NotApplied):
            refund("A1")
        ledger.before_change += [fail] * 3
        assert refund("A1") == refund("A1") == "receipt 2"


def test_the_first_caller_sees_its_own_error_when_the_ledger_fails_too(ledger, mode):
    shop = Shop(ledger, mode)
    shop.then.append(lambda: (ledger.close(), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        shop.refund()("A1")
    with pytest.raises(LedgerError, match="closed"):
        shop.refund()("B2")
    assert shop.paid == ["A1"]


def test_renewal_goes_on_after_a_failure(mode, caplog):
    with Faulty() as ledger:
        shop, renewed = Shop(ledger, mode), threading.Event()
        shop.then.append(lambda: (ledger.before_change.extend([renewed.set, fail]), renewed.wait(60)))
        shop.refund(lease=0.2)("A1")
    assert renewed.is_set()
    assert [record.bounded_error for record in events(caplog, "lease_not_renewed")] == ["ConnectionError"]


def test_a_claim_that_was_lost_before_the_function_began_does_not_run(mode):
    with Faulty() as ledger:
        shop = Shop(ledger, mode)
        ledger.after_insert.append(lambda: ledger.resolve(*eventually(ledger.unknown), "by hand"))
        assert shop.refund(lease=0.05)("A1") == "by hand"
        assert shop.paid == []


@pytest.mark.parametrize("settler", ["reconcile", "release", "resolve"])
def test_a_sign_of_life_at_the_last_moment_stops_a_settlement(mode, move_clock, settler):
    with Faulty() as ledger:
        shop = Shop(ledger, mode)

        def nothing_found():
            raise NotApplied

        def meanwhile():
            [row] = ledger.unfinished()
            move_clock(601)
            [record] = ledger.unknown()
            ledger.before_change.append(lambda: ledger._write(row, row.created_at, row.updated_at + 601))
            settle = {
                "reconcile": lambda: other_worker(shop.refund(reconcile=nothing_found, wait=0), "A1"),
                "release": lambda: ledger.release(record),
                "resolve": lambda: ledger.resolve(record, "by hand"),
            }
            with pytest.raises((LedgerError, WriteInProgress), match="still running"):
                settle[settler]()

        shop.then.append(meanwhile)
        assert shop.refund(lease=600)("A1") == shop.refund()("A1") == "receipt 1"


def other_worker(function, *args):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


@pytest.mark.parametrize("moment", ["after_insert", "before_change"])
def test_cancellation_while_the_ledger_is_busy_causes_one_effect(moment):
    """During the claim the key is released again. During the save the result is kept."""
    reached, go_on, paid = threading.Event(), threading.Event(), []
    with Faulty() as ledger:
        getattr(ledger, moment).append(lambda: (reached.set(), go_on.wait(60)))

        @guard(ledger)
        async def refund(order_id):
            paid.append(order_id)
            return "receipt"

        async def cancel():
            task = asyncio.create_task(refund("A1"))
            await asyncio.to_thread(reached.wait, 60)
            task.cancel()
            await task

        with pytest.raises(asyncio.CancelledError):
            asyncio.run(cancel())
        go_on.set()
        assert asyncio.run(refund("A1")) == "receipt"
        assert paid == ["A1"]


@pytest.mark.parametrize("moment", ["claiming", "running"])
def test_an_abandoned_coroutine_stops_renewing(moment):
    loop, closed = asyncio.new_event_loop(), threading.Event()
    loop.set_exception_handler(lambda *details: None)
    with Faulty() as ledger:
        if moment == "claiming":
            ledger.after_insert.append(lambda: (loop.call_soon_threadsafe(loop.stop), closed.wait(60)))

        @guard(ledger, lease=0.1)
        async def refund(order_id):
            loop.stop()
            await loop.create_future()

        loop.create_task(refund("A1"))
        loop.run_forever()
        loop.close()
        closed.set()
        eventually(lambda: (gc.collect(), not ledger._renewer.get()._leases and ledger.unknown())[1])
