"""A deep researcher delivers what it has paid for, whichever limit stops it."""

import asyncio
from collections import Counter

import pytest
from langgraph.checkpoint.memory import InMemorySaver

from langgraph_bounded import Budget, Quota, open_ledger, remaining, report, with_budget
from langgraph_bounded.testing import ScriptedModel

from ..any_graph.support import assert_closed, notices
from ..support.loops import QUESTION, thread, verdict
from ..support.modes import Mode
from .research import Research

LANDING = ["summarise", "write_report"]


def assert_delivered(research, result, reason):
    last = result["messages"][-1]
    assert (verdict(result), notices(result["messages"]), research.writer.calls) == (("limit_reached", reason), [], 1)
    assert research.paid_for
    assert set(last.text.split()) == set(research.paid_for)
    assert report(result).tokens == research.tokens


@pytest.mark.parametrize("searches", [None, 2], ids=["endless researchers", "endless supervisor"])
@pytest.mark.parametrize(
    ("reason", "limits"),
    [
        ("attempts", {"attempts": 4}),
        ("tokens", {"tokens": 2000}),
        ("cost", {"cost": 0.02}),
        ("tool_calls", {"tool_calls": 8}),
        ("deadline", {"deadline": 750}),
    ],
)
def test_the_report_has_every_finding(mode, advance, searches, reason, limits):
    research = Research(mode, searches=searches, on_search=lambda: advance(100))
    graph = with_budget(research.graph(InMemorySaver()), Budget(**limits), on_exhausted=LANDING)
    assert_delivered(research, mode.invoke(graph, QUESTION, config := thread()), reason)
    assert graph.get_state(config).next == ()


def test_after_no_progress_and_too_many_steps(mode):
    for reason, budget, config in (("no_progress", Budget(repeats=3), {}), ("steps", Budget(), {"recursion_limit": 9})):
        research = Research(mode, searches=2 if config else None, repeats=True)
        result = mode.invoke(with_budget(research.graph(), budget, on_exhausted=LANDING), QUESTION, config)
        assert_delivered(research, result, reason)


@pytest.mark.parametrize("searches", [None, 2])
@pytest.mark.parametrize(("reason", "limit"), [("tokens", 4000), ("cost", 0.04), ("deadline", 4000)])
def test_with_a_reserve_the_whole_run_stays_within_the_limit(mode, advance, searches, reason, limit):
    research = Research(mode, searches=searches, on_search=lambda: advance(100))
    graph = with_budget(research.graph(), Budget(**{reason: limit}, reserve=0.25), on_exhausted=LANDING)
    assert_delivered(research, result := mode.invoke(graph, QUESTION), reason)
    assert 0.7 * limit <= getattr(report(result), "seconds" if reason == "deadline" else reason) <= limit


def test_nested_landings_leave_half_of_the_reserve_for_the_last_word(mode):
    research = Research(mode, width=6)
    graph = with_budget(research.graph(), Budget(tokens=2000, reserve=0.2), on_exhausted=LANDING)
    result = mode.invoke(graph, QUESTION)
    assert (research.summariser.calls, research.writer.calls, report(result).tokens) == (2, 1, 1900)


def test_without_a_last_word_nested_landings_may_use_all_of_it(mode):
    research = Research(mode, width=6)
    graph = with_budget(research.graph(), Budget(tokens=2000, reserve=0.2), on_exhausted=["summarise"])
    result = mode.invoke(graph, QUESTION)
    assert (research.summariser.calls, len(result["notes"]), report(result).tokens) == (4, 4, 2000)
    assert_closed(result["messages"], "tokens")


def test_a_named_node_that_the_graph_reaches_by_itself_may_use_the_reserve(mode):
    research = Research(mode, searches=1, width=1)
    graph = with_budget(research.graph(rounds=1), Budget(tokens=1000, reserve=0.5), on_exhausted=LANDING)
    assert (verdict(mode.invoke(graph, QUESTION)), research.tokens) == (("completed", None), 600)


def test_remaining_gives_what_the_asking_code_may_use(mode):
    seen, research = {}, Research(mode, width=1)
    for name in ("planner", "summariser", "writer"):
        getattr(research, name).script = lambda messages, name=name: seen.update({name: remaining().tokens}) or "Hm."
    graph = with_budget(research.graph(), Budget(tokens=1000, reserve=0.4), on_exhausted=LANDING)
    mode.invoke(graph, QUESTION)
    assert seen == {"planner": 600, "summariser": 200, "writer": 300}


def test_a_last_word_that_is_refused_gives_way_to_one_notice(mode):
    research, wrap_up = Research(mode, width=1), ScriptedModel(["Unused."])
    graph = with_budget(research.graph(), Budget(tokens=550, reserve=0.01), on_exhausted=LANDING, wrap_up=wrap_up)
    research.writer.script = lambda messages: [research.planner.invoke("More.") for _ in range(9)]
    assert_closed(mode.invoke(graph, QUESTION)["messages"], "tokens")
    assert wrap_up.calls == 0


def test_a_spent_quota_refuses_the_landing_too(mode):
    research = Research(mode, width=1)
    quota = Quota("daily", ledger=open_ledger("memory://"), scope="global", calls=4)
    result = mode.invoke(with_budget(research.graph(), Budget(quotas=[quota]), on_exhausted=LANDING), QUESTION)
    assert_closed(result["messages"], "quota")
    assert research.tokens == 400


@pytest.mark.parametrize("reserve", [0, 0.5])
def test_at_the_deadline_a_task_that_waits_for_a_graph_gets_its_result(reserve):
    research = Research(Mode(True))

    async def search():
        await asyncio.sleep(60 if len(research.paid_for) >= 3 else 0)
        return research.search.func()

    research.search.coroutine = search
    graph = with_budget(research.graph(), Budget(deadline=1 / (1 - reserve), reserve=reserve), on_exhausted=LANDING)
    assert_delivered(research, asyncio.run(graph.ainvoke(QUESTION)), "deadline")


@pytest.mark.parametrize("on_exhausted", [None, LANDING])
def test_the_updates_stream_has_one_closing_and_nothing_of_a_node_that_did_not_run(mode, on_exhausted):
    research = Research(mode, searches=1)
    graph = with_budget(research.graph(), Budget(tokens=1500), on_exhausted=on_exhausted)
    chunks = mode.stream(graph, QUESTION, stream_mode="updates", subgraphs=True)
    updates = [(name, update) for _, chunk in chunks for name, update in chunk.items()]
    names = Counter(name for name, _ in updates)
    ran = {
        "plan": research.planner,
        "think": research.thinker,
        "summarise": research.summariser,
        "write_report": research.writer,
    }
    assert [names[name] for name in ("bounded_stop", *ran)] == [1, *(model.calls for model in ran.values())]
    closing = chunks[-1][1]
    assert (verdict(closing), report(closing["bounded_stop"]).tokens) == (("limit_reached", "tokens"), research.tokens)
    assert len(notices(closing["bounded_stop"].get("messages", []))) == (0 if on_exhausted else 1)
