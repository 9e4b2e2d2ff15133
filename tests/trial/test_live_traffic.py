"""What `enforce=False` leaves alone, what still holds under it, and what it logs."""

import asyncio
import logging
import threading

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_bounded import Budget, Quota, bounded, open_ledger, remaining, report, with_budget
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel

from ..quotas.support import FORMS, Service, daily, of, spent, tenant
from ..quotas.test_outages import Flaky
from ..scenarios.table import FRONT_ENDS, World
from ..scenarios.test_limits import CUT_OFF, ending_on
from ..support.crowds import Talker
from ..support.loops import ASK, QUESTION, State, runaway, thread, verdict, weather
from ..writes.support import events

COMPLETED = ("completed", None)
in_each_form = pytest.mark.parametrize("form", FORMS)
under_each_front_end = pytest.mark.parametrize("front_end", ["router", "middleware", "wrapped"])


def tried(**limits):
    return Budget(**limits, enforce=False)


def lacks(caplog):
    return [(record.bounded_lacks, record.bounded_name) for record in events(caplog, "trial_incomplete")]


def asking(times):
    return ScriptedModel([*[ASK] * times, "Rain."])


@pytest.mark.parametrize("value", ["false", 0, None])
def test_enforce_is_a_bool(value):
    with pytest.raises(TypeError, match="enforce must be True or False"):
        Budget(enforce=value)


@under_each_front_end
@pytest.mark.parametrize(("attempts", "would_stop"), [(2, "attempts"), (None, "steps")])
def test_the_stop_before_the_recursion_limit_holds(front_end, attempts, would_stop, mode):
    graph = FRONT_ENDS[front_end](mode, runaway(), [weather], tried(attempts=attempts))
    ended = report(mode.invoke(graph, QUESTION, thread(recursion_limit=15)))
    assert (ended.reason, ended.would_stop) == ("steps", would_stop)
    assert f"would stop: {would_stop}" in str(ended)


@under_each_front_end
def test_a_cut_off_call_does_not_run(front_end, mode):
    world = World(mode, None)
    graph = FRONT_ENDS[front_end](mode, ScriptedModel([CUT_OFF, "Rain."]), [world.tool(str)], tried(attempts=1))
    assert (verdict(mode.invoke(graph, QUESTION, thread())), world.ran) == (COMPLETED, [])


@pytest.mark.parametrize(("reply", "calls"), [(ending_on("error", AIMessage("")), 1), (CUT_OFF, 50)])
def test_an_agent_is_not_asked_again_without_end(reply, calls, mode):
    agent = create_agent(model := ScriptedModel([reply]), [weather], middleware=[BoundedMiddleware(tried())])
    assert (verdict(mode.invoke(agent, QUESTION)), model.calls) == (("failed", "no_answer"), calls)


def test_nobody_is_warned_or_asked(mode):
    middleware = BoundedMiddleware(tried(attempts=3, repeats=2), warn_at=0.3, ask=True, wrap_up=True)
    agent = create_agent(asking(5), [weather], middleware=[middleware], checkpointer=InMemorySaver())
    result = mode.invoke(agent, QUESTION, thread())
    assert [message.type for message in result["messages"]] == ["human", *["ai", "tool"] * 5, "ai"]


def test_a_budget_inside_holds_and_remaining_tells_only_of_that(mode):
    seen = []
    tool = World(mode, None).tool(lambda city: seen.append(remaining()))
    inner = create_agent(runaway(), [tool], middleware=[BoundedMiddleware(Budget(attempts=3))])
    assert verdict(mode.invoke(with_budget(inner, tried(tokens=1)), QUESTION)) == ("limit_reached", "attempts")
    assert [(left.attempts, left.tokens) for left in seen] == [(2, None), (1, None)]


@under_each_front_end
def test_remaining_ignores_it(front_end, mode):
    seen = []
    tool = World(mode, None).tool(lambda city: seen.append(remaining()))
    mode.invoke(FRONT_ENDS[front_end](mode, asking(1), [tool], tried(tokens=500, deadline=9)), QUESTION, thread())
    assert seen == [remaining()]


@pytest.mark.parametrize("is_graph", [False, True])
def test_a_bounded_node_runs(is_graph, mode):
    agent = create_agent(model := asking(3), [weather])
    node = agent if is_graph else mode.node(lambda state: agent.invoke(state))
    budget = tried(attempts=2) if is_graph else tried(tokens=50)
    graph = StateGraph(State).add_node("work", bounded(budget, reserve_tokens=900)(node)).add_edge(START, "work")
    ended = report(mode.invoke(graph.compile(), QUESTION))
    assert (ended.outcome, ended.would_stop, model.calls) == ("completed", "attempts" if is_graph else "tokens", 4)


@pytest.mark.parametrize("wrappers", [1, 2])
def test_a_deadline_would_cancel_only_async_work(mode, wrappers, advance):
    async def wait(state):
        await asyncio.sleep(0.3)

    builder = StateGraph(State).add_node("early", lambda state: advance(99.9)).add_edge(START, "early")
    graph = builder.add_node("last", wait if mode.is_async else lambda state: advance(9)).add_edge("early", "last")
    graph = with_budget(graph.compile(), Budget()) if wrappers == 2 else graph.compile()
    ended = report(mode.invoke(with_budget(graph, tried(deadline=100 if mode.is_async else 105)), QUESTION))
    assert (ended.outcome, ended.would_stop) == ("completed", "deadline" if mode.is_async else None)


@in_each_form
def test_a_quota_is_charged_past_its_limit(form, mode):
    service, quota = Service(form, mode), daily(open_ledger("memory://"), tokens=450)
    graph = service.graph(ScriptedModel(lambda messages: ASK if len(messages) < 5 else "Rain."), tried(quotas=[quota]))
    assert [report(service.ask(graph)).would_stop for _ in range(2)] == [None, "quota"]
    assert (spent(quota), quota.status().exhausted) == ((600, 6), True)


@in_each_form
@pytest.mark.parametrize("hangs", [False, True])
def test_a_ledger_that_is_down_is_logged_and_charged_later(form, hangs, mode, caplog):
    is_back = threading.Event()
    with Flaky() as ledger:
        service, quota = Service(form, mode), daily(ledger, tokens=100)
        ledger.is_down, connect = not hangs, ledger.connect
        ledger.connect = (lambda: is_back.wait(60)) if hangs else connect
        result = service.ask(service.graph(asking(2), tried(quotas=[quota])))
        assert (verdict(result), lacks(caplog)) == (COMPLETED, [("ledger", "daily")])
        ledger.is_down = False
        is_back.set()
        assert spent(quota) == (300, 3)


@in_each_form
@pytest.mark.parametrize("limit", ["cost", "quota"])
def test_a_model_without_a_price_is_logged(form, limit, mode, caplog):
    service = Service(form, mode)
    budget = tried(cost=1) if limit == "cost" else tried(quotas=[daily(open_ledger("memory://"), cost=1)])
    model = ScriptedModel([ASK, ASK, "Rain."], model_name="priceless")
    assert verdict(service.ask(service.graph(model, budget))) == COMPLETED
    assert lacks(caplog) == [("price", "priceless")]


def test_a_run_without_a_tenant_is_logged(mode, caplog):
    quota = Quota("daily", ledger=open_ledger("memory://"), scope=tenant, per="day", tokens=1)
    result = mode.invoke(with_budget(create_agent(asking(1), [weather]), tried(quotas=[quota])), QUESTION, of(None))
    assert (verdict(result), lacks(caplog)) == (COMPLETED, [("scope", "daily")])


def test_a_tried_limit_does_not_tighten_the_same_quota_where_it_is_enforced(mode):
    ledger = open_ledger("memory://")
    middleware = BoundedMiddleware(Budget(quotas=[daily(ledger, tokens=450)]))
    agent = with_budget(
        create_agent(model := runaway(), [weather], middleware=[middleware]), tried(quotas=[daily(ledger, tokens=150)])
    )
    ended = report(mode.invoke(agent, QUESTION))
    assert (ended.reason, ended.would_stop, model.calls, spent(daily(ledger, tokens=1))) == (
        "quota",
        "quota",
        4,
        (400, 4),
    )


@under_each_front_end
def test_records_say_whose_run_it_was_through_its_resumes(front_end, mode, caplog):
    caplog.set_level(logging.INFO, "langgraph_bounded")
    quota = Quota("daily", ledger=open_ledger("memory://"), scope=tenant, per="day", tokens=10**6)
    world = World(mode, None)
    tool = world.tool(lambda city: interrupt("Go on?") if len(world.ran) in (3, 4) else "wet")
    graph = FRONT_ENDS[front_end](mode, runaway(), [tool], tried(attempts=2, quotas=[quota]))
    config = of("acme", thread_id="1") | {"recursion_limit": 13}
    parked = report(mode.invoke(graph, QUESTION, config))
    assert (parked.outcome, parked.would_stop) == ("running", "attempts")
    ended = report(mode.invoke(graph, Command(resume=True), config))
    [stop], [end] = events(caplog, "stop"), events(caplog, "run_end")
    for record in (stop, end):
        found = record.bounded_scopes, record.bounded_longest_loop, record.bounded_would_stop
        assert found == ({"daily": "acme"}, ended.longest_loop, "attempts")
    assert {record.bounded_run_id for record in (stop, *events(caplog, "model_call"))} == {end.bounded_run_id}
    mode.invoke(graph, QUESTION, config)
    assert events(caplog, "run_end")[-1].bounded_run_id not in (end.bounded_run_id, None)


def test_longest_loop_is_not_the_sum_of_a_loop_that_is_entered_again(mode):
    inner, outer = iter([1, 1, 0] * 3), iter([1, 1, 0])
    builder = StateGraph(State)
    for name in ("plan", "try", "check"):
        builder.add_node(name, lambda state: None)
    builder.add_edge(START, "plan").add_edge("plan", "try")
    builder.add_conditional_edges("try", lambda state: "try" if next(inner) else "check")
    builder.add_conditional_edges("check", lambda state: "plan" if next(outer) else END)
    ended = report(mode.invoke(with_budget(builder.compile(), Budget()), QUESTION))
    assert ended.longest_loop == 3 < ended.attempts


@pytest.mark.parametrize("enforce", [False, True])
def test_a_quota_would_have_cut_the_last_stream(mode, enforce):
    with open_ledger("memory://") as ledger:
        budget = Budget(quotas=[Quota("all", ledger=ledger, scope="global", tokens=100)], enforce=enforce)
        graph = with_budget(create_agent(Talker(300)), budget)
        ended = report([part for _, part in mode.stream(graph, QUESTION, stream_mode=["messages", "values"])][-1])
    assert (ended.reason, ended.would_stop) == (("quota", None) if enforce else (None, "quota"))
