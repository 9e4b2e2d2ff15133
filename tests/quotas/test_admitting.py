"""Which calls a quota lets start: all that fit, and no other."""

import asyncio
import threading
import time
from dataclasses import dataclass

import pytest
from langchain_core.messages import AIMessageChunk, HumanMessage
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver

from langgraph_bounded import Budget, BudgetExceeded, Quota, bounded, explain, report, set_price
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, is_valid, looping, runaway, thread
from ..support.pairs import in_pairs
from ..writes.support import DURABLE_STORES, eventually
from .conftest import each_form
from .support import (
    BUSY,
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
    sized,
    spent,
    tenant,
)


@in_pairs(service=FORMS)
@pytest.mark.parametrize("limit", [{"tokens": 300}, {"tokens": 399}, {"calls": 3}, {"cost": 0.3}])
def test_a_quota_lasts_over_runs(service, mode, ledger, limit):
    set_price("a dime a call", input=1000, output=1000)
    model, quota = answering(model_name="a dime a call"), daily(ledger, **limit)
    graph = service.graph(model, [quota])
    assert [ending(service.ask(graph)) for _ in range(5)] == [COMPLETED] * 3 + [STOPPED] * 2
    status = quota.status()
    assert (model.calls, status.tokens, status.cost, status.calls) == (3, 300, 0.3, 3)


@in_pairs(service=FORMS, any_ledger=["memory", *DURABLE_STORES])
def test_a_stop_in_a_loop_is_graceful_and_the_thread_goes_on_after_a_reset(service, mode, any_ledger):
    model, quota, config = runaway(), daily(any_ledger, tokens=350), thread()
    graph = service.graph(model, [quota], checkpointer=InMemorySaver())
    result = service.ask(graph, config)
    assert str(report(result)).startswith("limit_reached: quota (daily), after ")
    assert (model.calls, report(result).tokens, spent(quota)) == (3, 300, (300, 3))
    assert is_valid(result["messages"])
    assert result["messages"][-1].response_metadata["bounded"] == {"outcome": "limit_reached", "reason": "quota"}
    assert graph.get_state(config).next == ()
    assert "Finding: a quota had no room" in explain(result)
    service.mode.call(quota.areset if service.mode.is_async else quota.reset)
    assert ending(service.ask(graph, config)) == STOPPED
    assert (model.calls, spent(quota)) == (6, (300, 3))


@in_pairs
@pytest.mark.parametrize("form", ["bounded", "middleware"])
@pytest.mark.parametrize("option", ["wrap_up", "ask"])
def test_a_stop_has_no_wrap_up_and_no_question(form, mode, ledger, option):
    model, service = runaway(), Service(form, mode)
    graph = service.graph(model, [daily(ledger, calls=2)], checkpointer=InMemorySaver(), **{option: True})
    result = service.ask(graph, thread())
    assert (ending(result), model.calls, "__interrupt__" in result) == (STOPPED, 2, False)


def test_a_router_can_send_a_quota_stop_elsewhere(mode, ledger):
    budget = Budget(quotas=[daily(ledger, calls=1)])
    exits = {"quota": "stop", "default": "tools"}
    graph = looping(mode, runaway(), budget, meter=bounded(budget, when_spent="skip"), on_exhausted=exits)
    assert list(mode.stream(graph, QUESTION)[-1]) == ["stop"]


def test_a_bounded_node_raises_by_default(mode, ledger):
    budget = Budget(quotas=[daily(ledger, calls=0)])
    with pytest.raises(BudgetExceeded, match=r"quota \(daily\)"):
        mode.invoke(looping(mode, model := runaway(), budget, meter=bounded(budget)), QUESTION)
    assert model.calls == 0


@in_pairs(service=FORMS)
@pytest.mark.parametrize(("size", "served"), [(100, 20), (700, 4), (1000, 3)])
def test_concurrent_runs_get_all_that_fits_and_no_more(service, mode, ledger, size, served):
    model, quota = ScriptedModel([sized(size)]), daily(ledger, tokens=3000)
    endings = [ending(result) for result in service.ask_at_once(service.graph(model, [quota]), 20)]
    assert (endings.count(COMPLETED), endings.count(STOPPED)) == (served, 20 - served)
    assert spent(quota) == (model.tokens_served, served)


@each_form
def test_calls_that_have_room_run_side_by_side(service, mode, ledger):
    model = SlowModel(["Sunny."], gate=lambda: len(model.started) == 10)
    results = service.ask_at_once(service.graph(model, [daily(ledger, tokens=42_000)]), 10)
    assert {ending(result) for result in results} == {COMPLETED}


@each_form
def test_concurrent_runs_under_quotas_in_either_order_all_end(service, mode, ledger, background):
    quotas = [daily(ledger, tokens=2500), Quota("ever", ledger=ledger, scope="global", tokens=3000)]
    model = answering()
    runs = [background(service.ask_at_once, service.graph(model, order), 15) for order in (quotas, quotas[::-1])]
    endings = [ending(result) for run in runs for result in run.result()]
    assert (endings.count(COMPLETED), endings.count(STOPPED)) == (25, 5)
    assert [spent(quota) for quota in quotas] == [(2500, 25)] * 2


@each_form
def test_each_tenant_has_a_count_and_a_plan(service, mode, ledger):
    plans = {"free": 100, 7: 200, ("acme", "ann"): None}
    quota = daily(ledger, scope=tenant, tokens=plans.get)
    graph = service.graph(answering(), [quota])
    for name in [*plans] * 3:
        service.ask(graph, of(name))
    assert [(quota.status(name).tokens, quota.status(name).tokens_left) for name in plans] == [
        (100, 0),
        (200, 0),
        (300, None),
    ]
    plans["free"] = 200
    assert ending(service.ask(graph, of("free"))) == COMPLETED
    assert quota.status("7").tokens == 200


@each_form
def test_a_conversation_has_a_count_of_its_own(service, mode, ledger):
    quota = Quota("daily", ledger=ledger, scope="thread", calls=2)
    graph, first = service.graph(answering(), [quota], checkpointer=InMemorySaver()), thread()
    assert [ending(service.ask(graph, config)) for config in (first, first, thread(), first)] == [
        *[COMPLETED] * 3,
        STOPPED,
    ]
    status = quota.status(first["configurable"]["thread_id"])
    assert (status.calls, status.calls_left, status.cost_left, status.resets_at) == (2, 0, None, None)


@each_form
def test_the_tenant_and_its_plan_can_come_from_the_context(service, mode, ledger):
    @dataclass
    class Customer:
        name: str
        calls: int

    def budget(state, runtime):
        return Budget(
            quotas=[daily(ledger, scope=lambda config, runtime: runtime.context.name, calls=runtime.context.calls)]
        )

    graph = service.graph(runaway(), budget)
    for customer in (Customer("acme", 2), Customer("globex", 3)):
        assert ending(service.ask(graph, context=customer)) == STOPPED
        assert daily(ledger, scope=tenant, calls=9).status(customer.name).calls == customer.calls


@each_form
def test_a_count_belongs_to_its_name_and_period(service, mode, ledger):
    service.ask(service.graph(answering(), [daily(ledger, calls=1)]))
    assert daily(ledger, tokens=150).status().tokens_left == 50
    assert daily(ledger, tokens=50).status().tokens_left == 0
    assert spent(daily(ledger, per="month", calls=1)) == (0, 0)
    assert spent(Quota("other", ledger=ledger, scope="global", per="day", calls=1)) == (0, 0)


@each_form
def test_a_call_that_one_quota_refuses_takes_nothing_from_another(service, mode, ledger):
    roomy, model = Quota("roomy", ledger=ledger, scope="global", calls=1), answering()
    assert ending(service.ask(service.graph(model, [roomy, daily(ledger, calls=0)]))) == STOPPED
    assert spent(roomy) == (0, 0)
    assert ending(service.ask(service.graph(model, Budget(quotas=[roomy], deadline=30)))) == COMPLETED


@each_form
def test_a_first_call_needs_room_for_the_smallest_call_of_the_period(service, mode, ledger):
    model = ScriptedModel([sized(700), sized(100), sized(150), sized(50)])
    graph = service.graph(model, [daily(ledger, tokens=5000)])
    service.ask(graph), service.ask(graph)
    assert ending(service.ask(service.graph(model, [daily(ledger, tokens=899)]))) == STOPPED
    assert ending(service.ask(service.graph(model, [daily(ledger, tokens=900)]))) == COMPLETED


@in_pairs(service=FORMS)
@pytest.mark.parametrize(
    ("characters", "limit", "expected"),
    [
        (3000, {"tokens": 200}, COMPLETED),
        (8000, {"tokens": 1900}, STOPPED),
        (8000, {"tokens": 2100}, COMPLETED),
        (8000, {"cost": 1.9}, STOPPED),
        (8000, {"cost": 2.1}, COMPLETED),
    ],
)
def test_a_first_call_needs_room_for_a_large_prompt(service, mode, ledger, characters, limit, expected):
    set_price("dear", input=1000, output=9000)
    graph = service.graph(answering(model_name="dear"), [daily(ledger, **limit)])
    assert ending(service.ask(graph, question={"messages": [("user", "x" * characters)]})) == expected


@in_pairs(service=FORMS)
@pytest.mark.parametrize(("limit", "expected"), [(3000, STOPPED), (3400, COMPLETED)])
def test_a_later_call_needs_room_for_what_its_prompt_has_grown(service, mode, ledger, limit, expected):
    @tool
    def fetch() -> str:
        """Fetch a long page."""
        return "x" * 12_000

    graph = service.graph(ScriptedModel([tool_call("fetch"), "Done."]), [daily(ledger, tokens=limit)], [fetch])
    assert ending(service.ask(graph)) == expected


@pytest.fixture
def busy(ledger, background):
    """A call that holds all of the quota until this event is set."""
    release = threading.Event()
    model = SlowModel(["Sunny."], gate=release.is_set)
    run = background(
        one_node(lambda state: model.invoke("Hi") and {}, Budget(quotas=[daily(ledger, tokens=1000)])).invoke, {}
    )
    eventually(lambda: model.started)
    yield release
    release.set()
    run.result()


@each_form
def test_a_call_waits_for_a_hold_that_is_in_its_way(service, mode, ledger, busy, background):
    model, quota = answering(), daily(ledger, tokens=1000)
    other = Quota("other", ledger=ledger, scope="global", calls=1)
    waiter = background(service.ask, service.graph(model, [other, quota]))
    time.sleep(0.3)
    assert (model.calls, waiter.done(), quota.status().tokens_left) == (0, False, 1000)
    # It holds nothing meanwhile.
    assert ending(service.ask(service.graph(answering(), [other]))) == COMPLETED
    other.reset()
    busy.set()
    assert ending(waiter.result()) == COMPLETED
    assert spent(quota) == (200, 2)


@each_form
def test_a_wait_ends_at_the_deadline(service, mode, ledger, busy):
    graph = service.graph(model := answering(), Budget(quotas=[daily(ledger, tokens=1000)], deadline=0.5))
    result = service.ask(graph)
    assert (ending(result), model.calls) == (BUSY, 0)
    assert 0.25 < report(result).seconds < 30


@pytest.mark.parametrize(
    ("keys", "taken"), [(["quota"], "quota"), (["quota", "quota_busy"], "quota_busy"), ([], "default")]
)
def test_the_way_out_for_a_quota_serves_for_a_busy_one_too(mode, ledger, busy, keys, taken):
    budget = Budget(quotas=[daily(ledger, tokens=1000)], deadline=0.2)
    exits = dict.fromkeys([*keys, "default"], "tools") | {taken: "stop"}
    graph = looping(mode, answering(), budget, meter=bounded(budget, when_spent="skip"), on_exhausted=exits)
    updates = mode.stream(graph, QUESTION)
    assert [list(update) for update in updates] == [["llm"], ["stop"]]
    assert updates[-1]["stop"]["messages"][-1].response_metadata["bounded"]["reason"] == "quota_busy"


@each_form
def test_a_wait_ends_after_a_minute(service, mode, ledger, advance, busy, background):
    waiter = background(service.ask, service.graph(answering(), [daily(ledger, tokens=1000)]))
    minutes = 0
    while not waiter.done():
        time.sleep(0.1)
        advance(15)
        minutes += 0.25
    assert ending(waiter.result()) == BUSY
    assert minutes >= 1


@each_form
def test_a_spent_quota_refuses_at_once_although_another_is_only_busy(service, mode, ledger, busy):
    empty = Quota("empty", ledger=ledger, scope="global", calls=0)
    result = service.ask(service.graph(answering(), [daily(ledger, tokens=1000), empty]))
    assert ending(result) == ("limit_reached", "quota", "empty")
    assert report(result).seconds < 30


def test_a_sync_call_on_an_event_loop_does_not_wait(ledger, busy):
    async def node(state):
        return {"messages": [answering().invoke("Hi")]}

    result = asyncio.run(one_node(node, Budget(quotas=[daily(ledger, tokens=1000)])).ainvoke({}))
    assert ending(result) == BUSY
    assert report(result).seconds < 30


class Streaming(ScriptedModel):
    def _stream(self, messages, *args, **kwargs):
        reply = self._generate(messages).generations[0].message
        yield ChatGenerationChunk(message=AIMessageChunk("Sun"))
        yield ChatGenerationChunk(message=AIMessageChunk("ny.", usage_metadata=reply.usage_metadata))


@in_pairs
@pytest.mark.parametrize("is_chain", [False, True])
@pytest.mark.parametrize(("limit", "expected", "calls"), [({"tokens": 1000}, COMPLETED, 2), ({"calls": 1}, STOPPED, 1)])
def test_a_call_does_not_wait_for_the_stream_that_its_node_is_reading(mode, ledger, is_chain, limit, expected, calls):
    model, quota = Streaming(["Sunny."]), daily(ledger, **limit)
    streamed, question = (ChatPromptTemplate([("user", "Hi")]) | model, {}) if is_chain else (model, "Hi")

    def node(state):
        for chunk in streamed.stream(question):
            if chunk.text == "Sun":
                model.invoke("Is that polite?")

    async def anode(state):
        async for chunk in streamed.astream(question):
            if chunk.text == "Sun":
                await model.ainvoke("Is that polite?")

    result = mode.invoke(one_node(anode if mode.is_async else node, Budget(quotas=[quota])), {})
    assert (ending(result)[1:], quota.status().calls) == (expected[1:], calls)
    assert report(result).seconds < 30


@pytest.mark.parametrize(("limit", "served"), [({"tokens": 1000}, 3), ({"calls": 2}, 0)])
def test_prompts_that_start_together_do_not_wait_for_each_other(mode, ledger, limit, served):
    model, quota = answering(), daily(ledger, **limit)

    async def anode(state):
        await model.agenerate([[HumanMessage("Hi")]] * 3)

    node = anode if mode.is_async else lambda state: model.generate([[HumanMessage("Hi")]] * 3) and {}
    result = mode.invoke(one_node(node, Budget(quotas=[quota])), {})
    assert (model.calls, quota.status().calls) == (served, served)
    assert report(result).seconds < 30
    assert ending(mode.invoke(one_node(lambda state: model.invoke("Hi") and {}, Budget(quotas=[quota])), {})) != STOPPED


def test_the_parallel_calls_of_one_node_take_turns(mode, ledger):
    model, quota = answering(), daily(ledger, tokens=500)

    async def anode(state):
        await model.abatch(["Hi"] * 8, return_exceptions=True)

    node = anode if mode.is_async else lambda state: model.batch(["Hi"] * 8, return_exceptions=True) and {}
    result = mode.invoke(one_node(node, Budget(quotas=[quota])), {})
    assert (ending(result), model.calls, spent(quota)) == (STOPPED, 5, (500, 5))


class Delegating(ScriptedModel):
    """It has the model `inner` check each question first."""

    inner: object

    def _generate(self, messages, *args, **kwargs):
        self.inner.invoke(messages)
        return super()._generate(messages)

    async def _agenerate(self, messages, *args, **kwargs):
        await self.inner.ainvoke(messages)
        return super()._generate(messages)


@each_form
def test_a_call_does_not_wait_for_the_call_that_it_is_made_in(service, mode, ledger):
    quota = daily(ledger, tokens=1000)
    result = service.ask(service.graph(Delegating(["Sunny."], inner=answering()), [quota]))
    assert (ending(result), spent(quota)) == (COMPLETED, (200, 2))


@pytest.mark.parametrize("difference", [{}, {"scope": tenant}, {"per": "month"}])
def test_a_routers_quota_is_held_by_a_node_that_has_a_looser_one_of_its_name(mode, ledger, difference):
    loose, tight = daily(ledger, calls=5), daily(ledger, calls=2, **difference)
    meter = bounded(Budget(quotas=[loose]), when_spent="skip")
    result = mode.invoke(looping(mode, model := runaway(), Budget(quotas=[tight]), meter=meter), QUESTION, of("acme"))
    assert (ending(result), model.calls, spent(loose)) == (STOPPED, 2, (200, 2))


def test_a_bounded_runnable_outside_a_graph_finds_the_tenant_in_its_config(mode, ledger):
    quota = daily(ledger, scope=tenant, calls=1)
    chain = bounded(Budget(quotas=[quota]))(ChatPromptTemplate([("user", "Hi")]) | answering())
    assert mode.invoke(chain, {}, of("acme")).text == "Sunny."
    with pytest.raises(BudgetExceeded, match=r"quota \(daily\)"):
        mode.invoke(chain, {}, of("acme"))
    assert spent(quota, "acme") == (100, 1)
