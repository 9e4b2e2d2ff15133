"""`tokens`, `cost` and quotas hold at any width and in mid-stream. Each test runs under a budget and under a quota."""

import asyncio
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import uvloop
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, ToolRetryMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt

from langgraph_bounded import (
    Budget,
    BudgetExceeded,
    Quota,
    bounded,
    open_ledger,
    report,
    set_price,
    spend,
    with_budget,
)
from langgraph_bounded._engine.waiting import Holds
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.crowds import FORMS, PLAN, Relay, Slow, Talker, asking, crowd, node_of, reply_of, side_by_side
from ..support.loops import (
    QUESTION,
    State,
    as_agent,
    as_enforced,
    as_wrapped,
    figures,
    is_valid,
    runaway,
    thread,
    tool_that_runs,
    verdict,
)
from ..support.modes import Mode
from ..support.pairs import in_pairs

KINDS = ["tokens", "cost", "quota", "cost quota"]
WIDE = {"max_concurrency": 64}
COMPLETED = ("completed", None)
every_crowd = pytest.mark.parametrize("form", FORMS)
every_loop = pytest.mark.parametrize("form", [as_enforced, as_agent, as_wrapped])
one_by_one = pytest.mark.parametrize("form", [as_agent, as_wrapped])


class Limit:
    """A limit of so many tokens, or of what they cost, on a run or in a quota."""

    def __init__(self, kind, ledger):
        self._kind, self._ledger = kind, ledger
        self.stopped = ("limit_reached", kind.removeprefix("cost "))

    def __call__(self, tokens, **more):
        limit = {"cost": tokens / 1000} if "cost" in self._kind else {"tokens": tokens}
        if "quota" not in self._kind:
            return Budget(**limit, **more)
        self.quota = Quota("all", ledger=self._ledger, scope="global", **limit)
        return Budget(quotas=[self.quota], **more)

    def spent(self, result):
        """The run's tokens, which a quota must agree with."""
        assert "quota" not in self._kind or self.quota.status().tokens == report(result).tokens
        return report(result).tokens


@pytest.fixture(params=KINDS)
def limit(request, monkeypatch):
    monkeypatch.setattr("langgraph_bounded._metering.prices._own", {})
    for name in ("scripted", "router", "other"):
        set_price(name, input=1000, output=1000)
    with open_ledger("memory://") as ledger:
        yield Limit(request.param, ledger)


@in_pairs(limit=KINDS)
@every_crowd
@pytest.mark.parametrize(("size", "tokens", "served"), [(100, 500 + PLAN, 5), (1900, 10_000, 5)])
def test_a_fan_out_gets_all_that_fits_and_no_more(mode, limit, form, size, tokens, served):
    model = Slow([reply_of(80, size - 80)], seconds=0.01)
    result = mode.invoke(crowd(form, mode, limit(tokens), [asking(model)] * 50), QUESTION, WIDE)
    assert (verdict(result), model.calls, limit.spent(result)) == (limit.stopped, served, PLAN + served * size)


@in_pairs(limit=KINDS)
@every_crowd
@pytest.mark.parametrize(("max_tokens", "room"), [(None, 4000), (50, 50)])
def test_first_calls_whose_holds_fit_do_not_wait(mode, limit, form, max_tokens, room):
    model = Slow(["Done."], together=20, max_tokens=max_tokens, input_tokens=1)
    result = mode.invoke(crowd(form, mode, limit(PLAN + 20 * (room + 1)), [asking(model)] * 20), QUESTION, WIDE)
    assert (verdict(result), model.peak) == (COMPLETED, 20)


@in_pairs(limit=KINDS)
@every_crowd
def test_waiters_are_forecast_again_when_a_call_ends(mode, limit, form):
    model = Slow(["Done."], seconds=0.3)
    result = mode.invoke(crowd(form, mode, limit(2100), [asking(model)] * 20), QUESTION, WIDE)
    assert (verdict(result), model.calls, model.peak > 10) == (COMPLETED, 20, True)


@in_pairs(limit=KINDS)
def test_waiters_are_served_in_their_order_of_arrival(limit):
    order = []
    model = Slow(lambda messages: order.append(messages[0].text) or reply_of(5, 95), seconds=0.05)

    def job(number):
        async def ask():
            await asyncio.sleep(number * 0.002)
            await model.ainvoke(str(number))

        return None, ask

    asyncio.run(crowd("bounded", Mode(True), limit(1000 + PLAN), [job(n) for n in range(20)]).ainvoke(QUESTION))
    assert sorted(order) == [str(number) for number in range(10)]


@in_pairs(limit=KINDS)
def test_a_call_holds_the_largest_reply_but_needs_only_one_like_the_last(mode, limit):
    model = Slow([reply_of(10, 990), reply_of(10, 90)], seconds=0.02)
    builder = StateGraph(State).add_node("work", node_of(asking(model), mode.is_async)).add_edge(START, "work")
    builder.add_conditional_edges("work", lambda state: [Send("work", {})] * {1: 1, 2: 8}.get(model.calls, 0))
    result = mode.invoke(with_budget(builder.compile(), limit(2000)), QUESTION, WIDE)
    assert (verdict(result), model.calls, model.peak) == (COMPLETED, 10, 1)


@in_pairs(limit=KINDS)
def test_forecasts_go_by_model_and_follow_a_prompt_that_shrinks(mode, limit):
    large, small = ScriptedModel([reply_of(5000, 100), reply_of(10, 100)]), ScriptedModel(["Hi."], model_name="other")

    @mode.node
    def work(state):
        small.invoke("x" * 200), large.invoke("x" * 20_000), small.invoke("x" * 200), large.invoke("Short.")

    assert verdict(mode.invoke(side_by_side(limit(5500), work=work), {})) == COMPLETED


@in_pairs(limit=KINDS)
@every_crowd
def test_a_refused_call_is_not_made_to_a_fallback_instead(mode, limit, form):
    fallback = ScriptedModel(["Done."], model_name="other")
    ask, aask = asking(ScriptedModel(["Done."]).with_fallbacks([fallback]))

    async def thrice():
        await aask(), await aask(), await aask()

    result = mode.invoke(crowd(form, mode, limit(250), [(lambda: (ask(), ask(), ask()), thrice)]), QUESTION)
    assert (verdict(result), fallback.calls, limit.spent(result)) == (limit.stopped, 0, PLAN + 200)


@in_pairs(limit=KINDS)
def test_a_forecast_outlasts_an_interrupt(mode, limit):
    model = ScriptedModel([reply_of(100, 500)])

    @mode.node
    def work(state):
        model.invoke("Work.")
        interrupt("Again?")

    graph = StateGraph(State).add_node(work).add_edge(START, "work").compile(InMemorySaver())
    graph, config = with_budget(graph, limit(1000)), thread()
    mode.invoke(graph, QUESTION, config)
    assert (verdict(mode.invoke(graph, Command(resume=True), config)), model.calls) == (limit.stopped, 1)


@in_pairs(limit=KINDS)
@every_loop
@pytest.mark.parametrize("kind", ["text", "reasoning", "call"])
def test_a_stream_is_cut_at_the_limit(mode, limit, form, kind, caplog):
    caplog.set_level("INFO", "langgraph_bounded")
    ran, model = [], Talker(25_000, kind=kind)
    weather = tool("weather", description="Look.")(lambda city: ran.append(city))
    parts = mode.stream(form(mode, model, limit(1000), [weather]), QUESTION, stream_mode=["messages", "values"])
    result = [part for name, part in parts if name == "values"][-1]
    assert (verdict(result), limit.spent(result), ran) == (limit.stopped, 1001, [])
    assert 950 < len(model.sent) <= 1000
    assert is_valid(result["messages"])
    records = [(record.bounded_event, record.bounded_tokens) for record in caplog.records]
    assert records == [("model_call", 1001), ("stop", 1001), ("run_end", 1001)]


@in_pairs(limit=KINDS)
@every_crowd
def test_parallel_streams_pass_a_limit_by_a_chunk_each_and_leave_room_for_an_unstreamed_call(mode, limit, form):
    talker, slow = Talker(25_000, max_tokens=100), Slow([reply_of(1, 500)], seconds=0.5, max_tokens=500)
    jobs = [asking(slow), *[asking(talker, stream=True, max_tokens=100)] * 4]
    result = mode.invoke(crowd(form, mode, limit(2000), jobs), QUESTION, WIDE)
    assert (verdict(result), slow.calls) == (limit.stopped, 1)
    assert 2000 < limit.spent(result) <= 2000 + 4 * 6


@in_pairs(limit=KINDS)
@every_crowd
@pytest.mark.parametrize("other", ["unstreamed", "late stream"])
def test_a_stream_that_only_a_hold_is_in_the_way_of_waits_for_it(mode, limit, form, other):
    slow = asking(Slow(["Done."], seconds=0.3)) if other == "unstreamed" else asking(Talker(1, pause=0.3), stream=True)
    talker = Talker(1500, model_name="other")
    result = mode.invoke(crowd(form, mode, limit(5000), [slow, asking(talker, stream=True, max_tokens=100)]), QUESTION)
    assert (verdict(result), len(talker.sent)) == (COMPLETED, 1500)


@in_pairs(limit=KINDS)
@every_crowd
@pytest.mark.parametrize("sent", ["tools", "images"])
def test_a_first_hold_has_room_for_what_is_sent_beside_the_text(mode, limit, form, sent):
    tools = [{"name": f"tool_{number}", "description": "Looks a thing up for you. " * 70} for number in range(20)]
    images = [("user", [{"type": "image", "base64": "AAAA", "mime_type": "image/png"}] * 6)]
    model = Slow([reply_of(9000, 20)], seconds=0.02)
    jobs = [asking(model, max_tokens=100, **({"tools": tools} if sent == "tools" else {"prompt": images}))] * 20
    result = mode.invoke(crowd(form, mode, limit(40_000), jobs), QUESTION, WIDE)
    assert (verdict(result), model.calls) == (limit.stopped, 4)


@in_pairs(limit=KINDS)
@one_by_one
@pytest.mark.parametrize("told_apart_by", ["tool", "agent"])
def test_sub_agents_do_not_share_a_forecast(mode, limit, form, told_apart_by):
    model = Slow([reply_of(100, 1800)], seconds=0.01)
    agents = {"plan": create_agent(Slow(["A plan."]), name="planner"), "work": create_agent(model, name="worker")}
    if told_apart_by == "tool":
        agents = {"plan": create_agent(Slow(["A plan."])), "work": create_agent(model)}
        tools = [tool_that_runs(agent, name) for name, agent in agents.items()]
        plan, work = tool_call("plan"), tool_call("work")
    else:
        tools = [tool("task", description="Ask.")(lambda kind: agents[kind].invoke(QUESTION)["messages"][-1].text)]
        plan, work = tool_call("task", kind="plan"), tool_call("task", kind="work")
    lead = ScriptedModel([plan, AIMessage("", tool_calls=[dict(work.tool_calls[0]) for _ in range(20)]), "Done."])
    result = mode.invoke(form(mode, lead, limit(10_000), tools), QUESTION, WIDE)
    assert (verdict(result), model.calls) == (limit.stopped, 5)


def test_a_model_that_asks_a_helper_and_writes_its_own_reply_is_charged():
    class Rewriting(ScriptedModel):
        def _generate(self, messages, *args, **kwargs):
            ScriptedModel(["A better query."]).invoke("Rewrite it.")
            return super()._generate(messages)

    model = Rewriting(["An answer."], input_tokens=None)
    graph = side_by_side(Budget(), work=node_of(asking(model, "word " * 5000), is_async=False))
    assert report(graph.invoke({})).tokens > 5000


@in_pairs(limit=KINDS)
def test_a_paused_stream_and_a_later_call_do_not_wait_for_each_other(mode, limit):
    class Guard(Relay):
        def _generate(self, *args, **kwargs):
            time.sleep(0.5)
            return super()._generate(*args, **kwargs)

        _agenerate = BaseChatModel._agenerate

    jobs = {
        "guarded": asking(Guard(Slow([reply_of(10, 20)], max_tokens=400, model_name="other")), max_tokens=400),
        "stream": asking(Talker(800), stream=True, max_tokens=100),
    }
    graph = side_by_side(limit(1000, deadline=30), **{name: node_of(job, mode.is_async) for name, job in jobs.items()})
    result = mode.invoke(graph, {})
    assert verdict(result) in (COMPLETED, limit.stopped)
    assert limit.spent(result) <= 1000


@pytest.mark.parametrize("is_inside", [True, False])
def test_retry_middleware_does_not_retry_a_refusal(mode, is_inside, monkeypatch):
    waits = []
    monkeypatch.setattr("langchain.agents.middleware.model_retry.calculate_delay", lambda *a, **k: waits.append(a) or 0)
    both = [BoundedMiddleware(Budget(tokens=1000)), ModelRetryMiddleware()]
    agent = create_agent(talker := Talker(25_000), middleware=both if is_inside else both[::-1])
    *_, (_, result) = mode.stream(agent, QUESTION, stream_mode=["messages", "values"])
    assert (verdict(result), talker.calls, waits) == (("limit_reached", "tokens"), 1, [])


def test_nor_does_it_run_a_tool_again_whose_model_call_was_refused(mode):
    ran, helper = [], ScriptedModel(["Rain."])
    tools = [tool("weather", description="Look.")(lambda city: ran.append(city) or [helper.invoke(c) for c in city])]
    middleware = [BoundedMiddleware(Budget(tokens=250)), ToolRetryMiddleware(initial_delay=0)]
    result = mode.invoke(create_agent(runaway(), tools, middleware=middleware), QUESTION)
    assert (verdict(result), len(ran)) == (("limit_reached", "tokens"), 1)


@in_pairs(limit=KINDS)
@every_crowd
def test_a_stream_may_outgrow_its_hold(mode, limit, form):
    jobs = [asking(Talker(size), stream=True, max_tokens=100) for size in (900, 50)]
    assert verdict(mode.invoke(crowd(form, mode, limit(1000), jobs), QUESTION)) == COMPLETED


@in_pairs(limit=KINDS)
@every_loop
def test_what_a_sub_agent_spent_does_not_keep_out_the_answer(mode, limit, form):
    research = tool_that_runs(create_agent(ScriptedModel([reply_of(1000, 100)])))
    result = mode.invoke(form(mode, ScriptedModel([tool_call("research"), "Done."]), limit(1600), [research]), QUESTION)
    assert (verdict(result), limit.spent(result)) == (COMPLETED, 1300)


@one_by_one
@pytest.mark.parametrize("how", ["sub-agent", "spend"])
def test_nor_does_it_keep_out_later_rounds(mode, form, how):
    research = tool_that_runs(create_agent(ScriptedModel([reply_of(1000, 100)])))
    if how == "spend":
        research = tool("research", description="Pay.")(lambda: spend(tokens=1100))
    note = tool("note", description="Note.")(lambda: "ok")
    model = ScriptedModel([tool_call("research"), tool_call("note"), tool_call("note"), "Done."])
    assert verdict(mode.invoke(form(mode, model, Budget(tokens=1600), [research, note]), QUESTION)) == COMPLETED


@every_loop
def test_a_round_whose_first_call_would_be_refused_does_not_begin(mode, form):
    assert figures(mode.invoke(form(mode, runaway(), Budget(tokens=250)), QUESTION))[:4] == (
        "limit_reached",
        "tokens",
        2,
        200,
    )


@pytest.mark.parametrize("pauses", [False, True])
def test_a_round_needs_room_for_what_its_nodes_pass_to_spend(mode, pauses):
    model = ScriptedModel(["Again."])

    @mode.node
    def work(state):
        spend(tokens=300)
        model.invoke("Work.")

    builder = StateGraph(State).add_node(work).add_edge(START, "work").add_edge("work", "work")
    graph = builder.compile(InMemorySaver(), interrupt_after=["work"] if pauses else None)
    graph, config = with_budget(graph, Budget(tokens=1000)), thread()
    result = mode.invoke(graph, QUESTION, config)
    while graph.get_state(config).next:
        result = mode.invoke(graph, None, config)
    assert (verdict(result), report(result).tokens) == (("limit_reached", "tokens"), 800)


def test_a_loop_of_tasks_goes_by_the_same_rule():
    model, helper = ScriptedModel(["Again."]), ScriptedModel([reply_of(1000, 100)])
    ask = task(name="ask")(lambda: model.invoke("Work.").text)
    research = task(name="research")(lambda: helper.invoke("Work.").text)

    @entrypoint()
    def workflow(_):
        while True:
            ask().result()
            helper.calls or research().result()

    with pytest.raises(BudgetExceeded) as raised:
        with_budget(workflow, Budget(tokens=1450)).invoke(1)
    assert (raised.value.report.tokens, raised.value.report.attempts) == (1400, 3)


@in_pairs(limit=KINDS)
@every_loop
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_model_that_relays_anothers_reply_is_charged_once(mode, limit, form, is_streamed):
    model = Relay(Talker(95) if is_streamed else ScriptedModel(["Sunny."]))
    graph, modes = form(mode, model, limit(350)), ["messages", "values"] if is_streamed else ["values"]
    for _ in range(1 if limit.stopped[1] != "quota" else 3):
        result = [part for name, part in mode.stream(graph, QUESTION, stream_mode=modes) if name == "values"][-1]
        assert (verdict(result), report(result).tokens, list(report(result).models)) == (COMPLETED, 100, ["scripted"])
    assert limit.stopped[1] != "quota" or limit.quota.status().calls == 3


@in_pairs(limit=KINDS)
@every_crowd
def test_a_relay_neither_waits_for_itself_nor_holds_twice(mode, limit, form):
    inner = Slow(["Done."], seconds=0.01)
    result = mode.invoke(crowd(form, mode, limit(500 + PLAN), [asking(Relay(inner))] * 20), QUESTION, WIDE)
    assert (verdict(result), inner.calls, limit.spent(result)) == (limit.stopped, 5, 500 + PLAN)


@in_pairs(limit=KINDS)
def test_a_relayed_stream_is_cut_at_the_limit_and_not_at_half(mode, limit):
    work = node_of(asking(Relay(Talker(25_000)), stream=True), mode.is_async)
    result = mode.invoke(side_by_side(limit(1000), work=work), {})
    assert (verdict(result), 990 < limit.spent(result) < 1010) == (limit.stopped, True)


@in_pairs(limit=KINDS)
def test_readers_of_streams_do_not_wait_for_each_other(mode, limit):
    talker, checker = Talker(3, pause=0.05), ScriptedModel(["Fine."], model_name="other")

    def read():
        return [checker.invoke("Check.") for _ in talker.stream("Talk.")]

    async def aread():
        return [await checker.ainvoke("Check.") async for _ in talker.astream("Talk.")]

    result = mode.invoke(crowd("with_budget", mode, limit(8100), [(read, aread)] * 4), QUESTION, WIDE)
    assert (verdict(result), checker.calls, report(result).seconds < 30) == (COMPLETED, 16, True)


@in_pairs(limit=KINDS)
def test_two_streams_can_be_read_in_step(limit):
    async def work(state):
        streams = [Talker(3).astream("Talk.") for _ in range(2)]
        while all(await asyncio.gather(*(anext(stream, None) for stream in streams))):
            pass

    result = asyncio.run(side_by_side(limit(1000), work=work).ainvoke({}))
    assert (verdict(result), limit.spent(result)) == (COMPLETED, 16)


@in_pairs(limit=KINDS)
def test_a_call_that_its_node_cancelled_gives_its_hold_back(limit):
    async def work(state):
        with suppress(TimeoutError):
            await asyncio.wait_for(Slow(["Late."], seconds=60).ainvoke("Work."), 0.1)
        await ScriptedModel(["Done."]).ainvoke("Work.")

    result = asyncio.run(side_by_side(limit(1000), work=work).ainvoke({}))
    assert (verdict(result), report(result).seconds < 30) == (COMPLETED, True)


@in_pairs(limit=KINDS)
def test_a_wait_ends_at_once_when_the_run_is_stopped(mode, limit):
    slow, late, waited = Slow(["Done."], seconds=2), ScriptedModel(["Done."]), []

    def wait_for_room(state):
        time.sleep(0.3)
        try:
            late.invoke("Work.")
        finally:
            waited.append(slow.calls)

    def stop(state):
        time.sleep(0.6)
        late.invoke("x" * 40_000)

    graph = side_by_side(limit(1000), first=node_of(asking(slow), mode.is_async), second=wait_for_room, third=stop)
    assert (verdict(mode.invoke(graph, {})), late.calls, waited) == (limit.stopped, 0, [0])


@in_pairs(limit=KINDS)
@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_sync_nodes_that_wait_do_not_starve_an_async_call_of_the_executor(limit, run_loop):
    class WithoutAsync(Slow):
        _agenerate = BaseChatModel._agenerate

    model = WithoutAsync(["Done."], seconds=0.01)

    async def first(state):
        await model.ainvoke("Work.")

    def worker(state):
        time.sleep(0.2)
        model.invoke("Work.")

    async def run():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        await asyncio.sleep(0)
        return await side_by_side(limit(300), **{f"worker{n}": worker for n in range(4)}, z=first).ainvoke({})

    result = run_loop(run())
    assert (verdict(result), limit.spent(result), report(result).seconds < 30) == (limit.stopped, 300, True)


def test_a_sync_call_on_an_event_loop_goes_ahead_if_it_fits():
    async def blocking(state):
        await asyncio.sleep(0.05)
        ScriptedModel(["Done."]).invoke("Work.")

    graph = side_by_side(Budget(tokens=1000), a=node_of(asking(Slow(["Done."], seconds=0.3)), True), b=blocking)
    assert figures(asyncio.run(graph.ainvoke({})))[::3] == ("completed", 200)


@pytest.mark.parametrize("concurrency", [64, 1])
def test_a_reservation_and_its_calls_hold_the_same_tokens(mode, concurrency):
    model = Slow(["Done."], together=min(concurrency, 10))
    worker = bounded(Budget(tokens=1000), reserve_tokens=100)(node_of(asking(model), mode.is_async))
    builder = StateGraph(State).add_node("work", worker).add_edge("work", END)
    graph = builder.add_conditional_edges(START, lambda state: [Send("work", {})] * 10).compile()
    assert figures(mode.invoke(graph, QUESTION, {"max_concurrency": concurrency}))[::3] == ("completed", 1000)


@in_pairs(limit=KINDS)
@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_keep_to_the_bound_and_end(mode, limit, seed, monkeypatch):
    """Each reply is within its hold, since those of one node and model only get shorter, or it is streamed."""
    chance, models, streams = random.Random(seed), [], 0

    def job_of(kind, model):
        ask, aask = asking(model, **({"stream": True} if kind == "stream" else {}))
        if kind == "batch":
            return lambda: model.batch(["Work."] * 3), lambda: model.abatch(["Work."] * 3)
        return asking(Relay(model)) if kind == "relay" else (ask, aask)

    def random_graph(depth):
        nonlocal streams
        builder, before = StateGraph(State), START
        for stage in range(chance.randint(1, 3)):
            name, width = f"stage{stage}", chance.choice([1, 2, 7, 25][: 4 - depth * 2])
            kind = chance.choice(["plain", "batch", "relay", "stream", "reserved", *["graph"] * (2 - 2 * depth)])
            if kind == "graph":
                node = random_graph(depth + 1)
            else:
                sizes = sorted((chance.randint(1, 300) for _ in range(5)), reverse=True)
                model = Slow([reply_of(1, size) for size in sizes], seconds=chance.choice([0, 0.005]))
                models.append(sizes[0])
                streams += 25 * width * (kind == "stream")
                node = node_of(job_of(kind, Talker(sizes[0]) if kind == "stream" else model), mode.is_async)
                node = bounded(Budget(), reserve_tokens=301)(node) if kind == "reserved" else node
            builder.add_node(name, node).add_node(f"after {name}", lambda state: None).add_edge(name, f"after {name}")
            builder.add_conditional_edges(before, lambda state, n=name, w=width: [Send(n, state)] * w)
            before = f"after {name}"
        return builder.compile()

    waits, wait = [], Holds._wait_for_turn
    monkeypatch.setattr(Holds, "_wait_for_turn", lambda *args: waits.append(1) or wait(*args))
    graph, tokens = random_graph(0), chance.choice([300, 2000, 9000, 10**7])
    result = mode.invoke(with_budget(graph, limit(tokens)), QUESTION, {"max_concurrency": chance.choice([2, 64])})
    # A call may hold all that is left, and only that one can then spend beyond its hold.
    assert limit.spent(result) <= tokens + max(models) + min(streams, 25) * 6
    assert (
        (verdict(result), waits) == (COMPLETED, [])
        if tokens == 10**7
        else verdict(result) in (COMPLETED, limit.stopped)
    )
    assert verdict(result) == COMPLETED or limit.spent(result) > tokens - 2 * 301
    assert report(result).seconds < 50


@in_pairs(limit=KINDS)
@pytest.mark.parametrize(("prompts", "calls"), [(4, 4), (30, 0)])
def test_the_short_prompts_of_one_generate_have_to_fit_together(mode, limit, prompts, calls):
    model, batch = ScriptedModel([reply_of(100, 1)]), [[HumanMessage("la " * 100)]] * prompts
    job = lambda: model.generate(batch), lambda: model.agenerate(batch)
    result = mode.invoke(crowd("with_budget", mode, limit(500 + PLAN), [job]), QUESTION)
    assert (verdict(result), model.calls) == (COMPLETED if calls else limit.stopped, calls)
