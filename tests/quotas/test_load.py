"""Quotas under load: crowds, cancelled runs, workers that are far away or short-lived, and a silent store."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from langgraph_bounded import Budget, LedgerError, open_ledger, spend
from langgraph_bounded._quotas import clerk
from langgraph_bounded.ledgers._memory import MemoryLedger
from langgraph_bounded.testing import ScriptedModel

from ..support.crowds import Slow, asking, crowd, reply_of
from ..support.loops import ASK, QUESTION
from ..support.modes import Mode
from ..support.pairs import in_pairs
from ..writes.support import DURABLE_STORES, events, eventually
from ..writes.worker import processes
from . import worker
from .conftest import each_form
from .support import COMPLETED, FORMS, STOPPED, Service, SlowModel, answering, daily, ending, one_node, spent
from .test_outages import Flaky

each_form_on_a_store = pytest.mark.parametrize(
    ("form", "url"), list(zip(FORMS, DURABLE_STORES, strict=True)), indirect=["url"]
)


@each_form
def test_a_tenants_short_chats_run_side_by_side(service, mode, ledger):
    model = Slow(["Sunny."], seconds=1)
    results = service.ask_at_once(service.graph(model, Budget(deadline=4, quotas=[daily(ledger, tokens=8000)])), 20)
    assert ({ending(result) for result in results}, model.peak) == ({COMPLETED}, 19)


def test_the_room_for_a_first_reply_is_sized_anew_in_each_period(ledger, advance):
    service, quota = Service("middleware", Mode(True)), daily(ledger, tokens=8000)
    for seconds, peak in ((0, 4), (0, 5), (86_400, 4)):
        advance(seconds)
        service.ask_at_once(service.graph(model := Slow(["Sunny."], seconds=0.2), [quota]), 5)
        assert model.peak == peak


@each_form_on_a_store
def test_a_fan_out_and_a_long_stream_in_several_processes_keep_to_the_limit(form, url, spawn):
    """A process that comes last knows nothing of the workers, so its first holds all that is left and may pass it."""
    open_ledger(url).close()
    for job, limit, most in (("fan_out", 10_000, 11_900), ("stream", 14_000, 15_000)):
        barrier = processes.Barrier(2)
        jobs = [
            spawn(worker.crowd_or_stream, url, form, Mode(is_async), barrier, job, limit) for is_async in (True, False)
        ]
        for process in jobs:
            process.join(100)
            assert process.exitcode == 0
        with open_ledger(url) as ledger:
            assert limit - 2000 < daily(ledger, per=None, calls=1).status().tokens <= most


def cancel_sync_workers(form, budget, model, width, when):
    """Cancel an async run of sync workers, and return once all of its threads have ended."""

    async def run():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(width + 1))
        running = asyncio.create_task(crowd(form, Mode(False), budget, [asking(model)] * width).ainvoke(QUESTION))
        await asyncio.to_thread(eventually, when)
        await asyncio.sleep(0.2)
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        cancelled.set()

    cancelled = threading.Event()
    thread = threading.Thread(target=asyncio.run, args=(run(),), daemon=True)
    thread.start()
    assert cancelled.wait(30)
    return thread


@pytest.mark.parametrize("form", FORMS)
def test_a_thread_that_waits_for_a_hold_ends_when_its_run_is_cancelled(form, ledger, background):
    release, quota = threading.Event(), daily(ledger, tokens=4100)
    holder, model = SlowModel(["Sunny."], gate=release.is_set), answering()
    other = background(one_node(lambda state: holder.invoke("Hi") and {}, Budget(quotas=[quota])).invoke, {})
    eventually(lambda: holder.started)
    thread = cancel_sync_workers(form, Budget(quotas=[quota]), model, 3, when=lambda: True)
    thread.join(10)
    release.set()
    other.result()
    assert (thread.is_alive(), model.calls, spent(quota)) == (False, 0, (100, 1))


@each_form_on_a_store
def test_a_sync_call_that_is_served_after_its_run_was_cancelled_is_charged(form, url):
    release = threading.Event()
    model = SlowModel([reply_of(1000, 1000)], gate=release.is_set)
    with open_ledger(url) as ledger:
        quota = daily(ledger, tokens=10_000)
        thread = cancel_sync_workers(form, Budget(quotas=[quota]), model, 10, when=lambda: len(model.started) == 2)
        release.set()
        thread.join(10)
        assert (thread.is_alive(), model.calls, spent(quota)) == (False, 2, (4010, 3))


@pytest.mark.parametrize("form", FORMS)
def test_no_thread_is_left_waiting_wherever_a_deadline_falls(form):
    class SlowLedger(MemoryLedger):
        def insert(self, row):
            time.sleep(0.02)
            return super().insert(row)

    async def run(seconds):
        graph = crowd(form, Mode(False), Budget(deadline=seconds, quotas=[quota]), [asking(model)] * 2)
        with suppress(TimeoutError):
            await asyncio.wait_for(graph.ainvoke(QUESTION), 0.25 - seconds)

    async def runs():
        for step in range(12):
            await run(0.02 * step + 0.01)

    with SlowLedger() as ledger:
        quota, model = daily(ledger, tokens=10**6), answering()
        thread = threading.Thread(target=asyncio.run, args=(runs(),), daemon=True)
        thread.start()
        thread.join(30)
        assert not thread.is_alive()
        assert quota.status().tokens >= model.tokens_served


def test_a_waiter_does_not_starve_behind_the_newcomers_of_another_worker(background):
    """Its first call needs all that is left, and the busy worker always has some of that held."""
    is_served, service = threading.Event(), Service("middleware", Mode(False))

    def keep_busy():
        while not is_served.is_set():
            service.ask(busy_graph)

    with Flaky() as busy, Flaky(busy) as quiet:
        model = Slow([reply_of(1, 1)], seconds=0.05)
        busy_graph = service.graph(model, [daily(busy, calls=10**6, tokens=4000)])
        crowd_of_runs = [background(keep_busy) for _ in range(3)]
        try:
            eventually(lambda: model.calls)
            graph = service.graph(answering(), Budget(deadline=10, quotas=[daily(quiet, tokens=4000)]))
            assert ending(service.ask(graph)) == COMPLETED
        finally:
            is_served.set()
        for run in crowd_of_runs:
            run.result()


@each_form_on_a_store
def test_a_worker_that_is_far_from_the_store_gets_its_turn(form, url, bank, spawn):
    service = Service(form, Mode(form == "middleware"))
    with open_ledger(url) as ledger:
        for _ in range(2):
            spawn(worker.serve_until_killed, bank, url, Service("bounded", Mode(True)), 5)
        eventually(lambda: len(set(bank.read("served"))) == 2)
        for name in ("insert", "replace", "get", "delete"):
            setattr(ledger, name, worker.delayed(getattr(ledger, name), 0.035))
        graph, before = service.graph(answering(), [daily(ledger, per=None, tokens=10**9)]), len(bank.read("served"))
        assert ending(service.ask(graph)) == COMPLETED
        assert len(bank.read("served")) > before


def test_no_charge_is_lost_in_an_outage(mode, monkeypatch, caplog):
    monkeypatch.setattr(clerk, "PATIENCE_SECONDS", 0.2)
    service = Service("with_budget", mode)
    with Flaky() as flaky:
        model = SlowModel(["Sunny."], gate=lambda: flaky.is_down or setattr(flaky, "is_down", len(model.started) == 57))
        quota = daily(flaky, tokens=10**6)
        assert {ending(result) for result in service.ask_at_once(service.graph(model, [quota]), 57)} == {COMPLETED}
        time.sleep(0.5)
        flaky.is_down = False
        eventually(lambda: spent(daily(flaky._store, calls=1)) == (5700, 57))
    assert events(caplog, "quota_not_charged") == []


@in_pairs(service=FORMS)
def test_a_silent_store_keeps_a_caller_for_one_wait_at_the_charge_and_one_at_the_next_hold(service, mode, monkeypatch):
    class Silent(MemoryLedger):
        def insert(self, row):
            assert is_up.wait(60)
            return super().insert(row)

    def reply(messages):
        is_up.clear()
        return ASK

    assert 2 * clerk.PATIENCE_SECONDS * 1.05 < 20
    monkeypatch.setattr(clerk, "PATIENCE_SECONDS", 0.2)
    (is_up := threading.Event()).set()
    with Silent() as ledger:
        quota = daily(ledger, calls=9)
        with pytest.raises(LedgerError, match="not answered"):
            service.ask(service.graph(ScriptedModel(reply), [quota]))
        is_up.set()
        assert spent(quota) == (100, 1)


def test_a_count_does_not_grow_with_the_processes_that_have_used_it():
    store, sizes = MemoryLedger(), []
    for _ in range(100):
        with Flaky(store) as ledger:
            one_node(lambda state: spend(tokens=1), Budget(quotas=[daily(ledger, calls=1)])).invoke({})
        sizes += [len(row.body) for row in store._rows.values()]
    assert (spent(daily(store, calls=1)), max(sizes) < 2500) == ((100, 0), True)


def test_a_charge_in_doubt_is_not_sent_again_once_its_receipt_may_have_been_crowded_out(caplog):
    def lose_the_reply():
        flaky.after_write = None
        for _ in range(40):
            with Flaky(flaky) as rival:
                one_node(lambda state: spend(tokens=1), Budget(quotas=[daily(rival, calls=1)])).invoke({})
        raise TimeoutError

    with Flaky() as flaky:
        flaky.after_write = lose_the_reply
        one_node(lambda state: spend(tokens=1000), Budget(quotas=[quota := daily(flaky, calls=1)])).invoke({})
        assert (spent(quota), len(events(caplog, "quota_not_charged"))) == ((1040, 0), 1)


@in_pairs(service=FORMS)
@pytest.mark.parametrize("limit", [{"tokens": 250}, {"calls": 2}, {"tokens": 200}])
def test_exhausted_says_whether_a_new_run_would_be_refused(service, mode, ledger, limit):
    quota = daily(ledger, **limit)
    graph = service.graph(answering(), [quota])
    seen = [(quota.status().exhausted, ending(service.ask(graph))) for _ in range(3)]
    assert seen == [(False, COMPLETED), (False, COMPLETED), (True, STOPPED)]
