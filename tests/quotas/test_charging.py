"""Each call is charged once, however its run ends."""

import asyncio
import logging
import threading
import time
from contextlib import suppress

import pytest
from blockbuster import blockbuster_ctx
from langchain.agents import create_agent
from langchain_core.caches import InMemoryCache
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, RetryPolicy, interrupt

from langgraph_bounded import Budget, Quota, open_ledger, report, set_price, spend
from langgraph_bounded.ledgers._memory import MemoryLedger
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, QUESTION, runaway, thread, tool_that_runs, weather
from ..support.modes import Mode
from ..support.pairs import in_pairs
from ..writes.relay import Relay
from ..writes.support import events, eventually
from .conftest import each_form
from .support import (
    COMPLETED,
    FORMS,
    STOPPED,
    Service,
    SlowModel,
    answering,
    daily,
    ending,
    of,
    one_node,
    spent,
    tenant,
)

AROUND_TOOLS = [form for form in FORMS if form != "bounded"]


class SlowLedger(MemoryLedger):
    def replace(self, *args):
        time.sleep(0.05)
        return super().replace(*args)


def stored(ledger, quota):
    """What another process would see now: the rows alone, and nothing that is queued here."""
    with MemoryLedger() as copy:
        for row in list(ledger._rows.values()):
            copy.insert(row)
        return spent(Quota(quota.name, ledger=copy, scope="global", per=quota.per, calls=1))


def delegating(sub_agent):
    return ScriptedModel([tool_call("research"), "Done."]), [tool_that_runs(sub_agent)]


@pytest.mark.parametrize("form", AROUND_TOOLS)
def test_a_sub_agent_spends_and_is_stopped_by_its_callers_quota(form, mode, ledger):
    inner, quota, service = runaway(), daily(ledger, calls=4), Service(form, mode)
    model, tools = delegating(create_agent(inner, [weather]))
    assert ending(service.ask(service.graph(model, [quota], tools))) == STOPPED
    assert (model.calls, inner.calls, spent(quota)) == (1, 3, (400, 4))


@in_pairs(service=FORMS)
@pytest.mark.parametrize(("inner_limit", "outer_limit", "inner_calls"), [(3, 9, 2), (9, 4, 3)])
def test_a_quota_that_a_caller_and_its_sub_agent_name_is_charged_once(
    service, mode, ledger, inner_limit, outer_limit, inner_calls
):
    inner, own = runaway(), Quota("own", ledger=ledger, scope="global", calls=99)
    model, tools = delegating(service.graph(inner, [daily(ledger, calls=inner_limit), own]))
    caller = Service("middleware", service.mode)
    caller.ask(caller.graph(model, [quota := daily(ledger, calls=outer_limit)], tools))
    assert (inner.calls, own.status().calls) == (inner_calls, inner_calls)
    assert spent(quota) == (model.tokens_served + inner.tokens_served, model.calls + inner.calls)


@pytest.mark.parametrize("is_function", [False, True])
def test_a_routers_quota_is_charged_for_all_that_is_metered_in_its_loop(mode, ledger, is_function):
    quota, service = daily(ledger, calls=3), Service("bounded", mode)
    model, tools = delegating(create_agent(inner := ScriptedModel([ASK, "Sunny."]), [weather]))
    graph = service.graph(model, (lambda state: Budget(quotas=[quota])) if is_function else [quota], tools)
    assert ending(service.ask(graph)) == STOPPED
    assert (model.calls, inner.calls, spent(quota)) == (1, 2, (300, 3))


def test_a_sub_agent_that_opened_the_same_ledger_again_is_charged_once(mode, url):
    service = Service("middleware", mode)
    with open_ledger(url) as ledger, open_ledger(url) as again:
        model, tools = delegating(service.graph(answering(), [daily(again, per=None, calls=3)]))
        assert (
            ending(service.ask(service.graph(model, [quota := daily(ledger, per=None, calls=3)], tools))) == COMPLETED
        )
        assert spent(quota) == (300, 3)


@pytest.mark.parametrize("form", AROUND_TOOLS)
def test_a_sub_agents_tighter_limit_stops_only_the_sub_agent(form, mode, ledger):
    service = Service(form, mode)
    model, tools = delegating(Service("middleware", mode).graph(runaway(), [daily(ledger, calls=3)]))
    result = service.ask(service.graph(model, [quota := daily(ledger, calls=9)], tools))
    assert (result["messages"][-1].text, model.calls, spent(quota)) == ("Done.", 2, (400, 4))


@each_form
def test_a_real_clients_streams_are_charged_and_refused(service, mode, ledger, provider):
    provider.script({"calls": [("weather", '{"city": "Oslo"}')]})
    quota = daily(ledger, tokens=250, cost=1)
    graph = service.graph(provider.openai(stream_usage=True), [quota])
    *_, (_, result) = service.mode.stream(graph, QUESTION, stream_mode=["messages", "values"])
    assert (ending(result), [request["stream"] for request in provider.requests]) == (STOPPED, [True] * 2)
    assert (spent(quota), quota.status().cost) == ((200, 2), 0.0008)


@each_form
def test_a_resume_charges_nothing_again(service, mode, ledger):
    @tool
    def approve() -> str:
        """Ask a person."""
        return interrupt("May I?")

    model, quota, config = ScriptedModel([tool_call("approve"), "Done."]), daily(ledger, tokens=200), thread()
    graph = service.graph(model, [quota], [approve], checkpointer=InMemorySaver())
    assert "__interrupt__" in service.ask(graph, config)
    assert stored(ledger, quota) == (100, 1)
    assert ending(service.ask(graph, config, Command(resume="yes"))) == COMPLETED
    assert spent(quota) == (200, 2)


def test_every_attempt_of_a_retried_node_is_charged(mode, ledger):
    model, quota = answering(), daily(ledger, calls=9)

    @mode.node
    def flaky(state):
        model.invoke("Hi")
        raise ConnectionError

    graph = one_node(flaky, Budget(quotas=[quota]), retry_policy=RetryPolicy(initial_interval=0, jitter=False))
    with pytest.raises(ConnectionError):
        mode.invoke(graph, {})
    assert stored(ledger, quota) == (300, 3)


def test_a_call_that_was_not_served_costs_nothing_and_leaves_no_hold(mode, ledger):
    model, quota = ScriptedModel([ConnectionResetError, ConnectionResetError, "Sunny."]), daily(ledger, calls=1)
    middleware = [BoundedMiddleware(Budget(quotas=[quota])), TransientRetryMiddleware(initial_interval=0)]
    result = mode.invoke(create_agent(model, [], middleware=middleware), QUESTION)
    assert (ending(result), model.calls, spent(quota)) == (COMPLETED, 3, (100, 1))


@each_form
def test_a_hit_of_the_llm_cache_is_free(service, mode, ledger):
    quota = daily(ledger, calls=2)
    graph = service.graph(answering(cache=(cache := InMemoryCache())), [quota])
    lookup, update = cache.lookup, cache.update
    cache.lookup, cache.update = lambda *_: lookup("", ""), lambda _, __, reply: update("", "", reply)
    assert [ending(service.ask(graph)) for _ in range(3)] == [COMPLETED] * 3
    assert spent(quota) == (100, 1)


@pytest.mark.parametrize("moment", ["in the call", "waiting", "asking the ledger"])
@pytest.mark.parametrize("form", FORMS)
def test_a_cancelled_run_leaves_no_hold(form, moment):
    service = Service(form, Mode(is_async=True))
    model = SlowModel(["Sunny."], gate=lambda: False)

    async def cancel(graph, ledger):
        runs = [asyncio.create_task(graph.ainvoke(QUESTION)) for _ in range(2 if moment == "waiting" else 1)]
        while not (ledger._rows if moment == "asking the ledger" else model.started):  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.2 * (moment == "waiting"))
        for run in runs:
            run.cancel()
        await asyncio.wait(runs)
        assert all(run.cancelled() for run in runs)

    with SlowLedger() as ledger:
        quota = daily(ledger, calls=1)
        asyncio.run(cancel(service.graph(model, [quota]), ledger))
        assert spent(quota) == (0, 0)
        assert ending(service.ask(service.graph(answering(), Budget(quotas=[quota], deadline=10)))) == COMPLETED


def test_a_cancelled_run_is_charged_for_the_calls_it_made_before_its_ledger_closes():
    model, called = answering(), asyncio.Event()

    async def node(state):
        await model.ainvoke("Hi")
        called.set()
        await asyncio.sleep(120)

    async def cancel():
        async with SlowLedger() as ledger:
            quota = daily(ledger, calls=9)
            run = asyncio.create_task(one_node(node, Budget(quotas=[quota])).ainvoke({}))
            await called.wait()
            run.cancel()
            with suppress(asyncio.CancelledError):
                await run
        return stored(ledger, quota)

    assert asyncio.run(cancel()) == (100, 1)


@each_form
def test_charges_have_landed_when_the_next_node_begins(service, mode):
    @tool
    def look() -> str:
        """Look at the ledger."""
        seen.append(stored(ledger, quota))
        return "ok"

    with SlowLedger() as ledger:
        quota, seen = daily(ledger, calls=9), []
        service.ask(service.graph(ScriptedModel([tool_call("look"), "Done."]), [quota], [look]))
        assert (seen, stored(ledger, quota)) == ([(100, 1)], (200, 2))


def test_spend_does_not_wait_and_lands_before_its_node_ends(mode):
    let_through = threading.Event()

    class Gated(SlowLedger):
        def replace(self, *args):
            assert let_through.wait(60)
            return super().replace(*args)

    @mode.node
    def search(state):
        for _ in range(1000):
            spend(tokens=2, cost=0.001)
        let_through.set()

    with Gated() as ledger:
        quota = daily(ledger, cost=1, calls=0)
        mode.invoke(one_node(search, Budget(quotas=[quota])), {})
        assert stored(ledger, quota) == (2000, 0)
        assert (quota.status().cost, quota.status().cost_left) == (1.0, 0)


@each_form
def test_what_a_tool_spends_stops_the_next_call(service, mode, ledger):
    @tool
    def search() -> str:
        """Search, for money."""
        spend(cost=0.5)
        return "nothing"

    set_price("free", input=0, output=0)
    model, quota = ScriptedModel([tool_call("search")], model_name="free"), daily(ledger, cost=1)
    assert ending(service.ask(service.graph(model, [quota], [search]))) == STOPPED
    assert (quota.status().cost, quota.status().calls) == (1.0, 2)


@in_pairs
@pytest.mark.parametrize("form", ["bounded", "middleware"])
@pytest.mark.parametrize(("limit", "calls"), [(9, 3), (2, 2)])
def test_a_wrap_up_is_charged_and_is_left_out_if_it_does_not_fit(form, mode, ledger, limit, calls):
    model = ScriptedModel([tool_call("weather", city="Oslo")] * 2 + ["I could not find out."])
    quota, service = daily(ledger, calls=limit), Service(form, mode)
    result = service.ask(service.graph(model, Budget(attempts=2, quotas=[quota]), wrap_up=True))
    assert ending(result)[:2] == ("limit_reached", "attempts")
    assert (result["messages"][-1].text == "I could not find out.") == (calls == 3)
    assert (model.calls, stored(ledger, quota)) == (calls, (calls * 100, calls))


@each_form
def test_a_record_names_the_scope_of_each_quota(service, mode, ledger, caplog):
    caplog.set_level(logging.INFO, "langgraph_bounded")
    quotas = [daily(ledger, scope=tenant, calls=9), Quota("all", ledger=ledger, scope="global", calls=9)]
    service.ask(service.graph(answering(), quotas), of("acme"))
    service.mode.invoke(one_node(service.mode.node(lambda state: spend(cost=1)), Budget(quotas=quotas)), {}, of(7))
    assert [(record.bounded_model, record.bounded_scopes) for record in events(caplog, "model_call")] == [
        ("scripted", {"daily": "acme", "all": None}),
        (None, {"daily": 7, "all": None}),
    ]


@in_pairs(service=FORMS)
@pytest.mark.parametrize("store", ["postgres", "redis"])
def test_an_uncontended_call_takes_four_round_trips(service, mode, new_url, store):
    with Relay(new_url(store)) as relay, open_ledger(relay.url) as ledger:
        graph = service.graph(answering(), [daily(ledger, scope=tenant, tokens=9000)])
        service.ask(graph, of("warm-up"))
        for name in ("new", "new", "newer"):
            before = relay.round_trips
            service.ask(graph, of(name))
            assert 2 <= relay.round_trips - before <= 4


@pytest.mark.parametrize("store", ["sqlite", "postgres", "redis"])
@pytest.mark.parametrize("form", FORMS)
def test_nothing_blocks_the_event_loop_and_waiters_need_no_thread(form, new_url, store):
    service = Service(form, Mode(is_async=True))
    model = SlowModel(["Sunny."], gate=lambda: threads.append(ours()) or len(threads) > 20)
    threads = []

    def ours():
        return sum(thread.name == "bounded-quotas" for thread in set(threading.enumerate()) - before)

    async def serve():
        with blockbuster_ctx():
            await asyncio.gather(*(graph.ainvoke(QUESTION) for _ in range(30)))
            status = await quota.astatus()
            await quota.areset()
        return status.tokens

    with open_ledger(new_url(store)) as ledger:
        quota, before = daily(ledger, tokens=500), set(threading.enumerate())
        service.ask(service.graph(answering(), [quota]))
        graph = service.graph(model, [quota])
        assert (asyncio.run(serve()), model.calls, spent(quota)) == (500, 4, (0, 0))
        assert 0 < max(threads) <= 8
    if store == "sqlite":
        eventually(lambda: ours() == 0)


@each_form
def test_the_report_and_the_quota_agree_on_cost(service, mode, ledger):
    set_price("odd", input=0.15, output=0.6)
    quota = daily(ledger, cost=0.000024 * 7 + 1e-9)
    result = service.ask(service.graph(runaway(model_name="odd"), [quota]))
    assert quota.status().cost == 0.000168 == pytest.approx(report(result).cost)
