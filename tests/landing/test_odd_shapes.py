"""Landings beside breakpoints, parallel branches, wide batches, and loops that the wiring does not show."""

import time
from typing import Annotated, TypedDict

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_bounded import Budget, report, with_budget
from langgraph_bounded.testing import ScriptedModel

from ..any_graph.support import Log, logs
from ..support.loops import thread


def with_nodes(mode, *names):
    builder = StateGraph(Log)
    for name in names:
        builder.add_node(name, logs(mode, name))
    return builder


def endless(mode):
    return with_nodes(mode, "search", "summarise").add_edge(START, "search").add_edge("search", "search")


@pytest.mark.parametrize("stopped_in", ["subgraph", "model call"])
@pytest.mark.parametrize("pause", [{"interrupt_before": ["publish"]}, {"interrupt_after": ["write"]}])
def test_a_landing_stops_at_a_breakpoint_after_a_stop_inside_a_task(mode, stopped_in, pause):
    model = ScriptedModel(["A finding."])
    asks = mode.node(lambda state: {"log": [model.invoke("Go on.").text for _ in range(5)]})
    builder = with_nodes(mode, "write", "publish").add_edge(START, "research").add_edge("write", "publish")
    builder.add_node("research", endless(mode).compile() if stopped_in == "subgraph" else asks)
    graph = with_budget(builder.compile(InMemorySaver(), **pause), Budget(attempts=2, tokens=200), on_exhausted="write")
    config = thread()
    assert "publish" not in mode.invoke(graph, {"log": []}, config)["log"]
    assert mode.invoke(graph, None, config)["log"][-2:] == ["write", "publish"]


def test_a_named_node_that_ran_beside_the_stopped_loop_is_passed_over(mode):
    builder = with_nodes(mode, "write", "publish", "poll", "sorry").add_edge(START, "poll").add_edge("poll", "poll")
    builder.add_edge(START, "write").add_edge("write", "publish")
    graph = with_budget(builder.compile(), Budget(attempts=5), on_exhausted=["write", "sorry"])
    log = mode.invoke(graph, {"log": []})["log"]
    assert (log.count("publish"), log[-1]) == (1, "sorry")


def test_a_loop_of_undeclared_commands_after_a_named_node_lands_on_the_next(mode):
    builder = with_nodes(mode, "write", "sorry").add_edge(START, "write").add_edge("write", "poll")
    builder.add_node("poll", mode.node(lambda state: Command(goto="poll", update={"log": ["poll"]})))
    graph = with_budget(builder.compile(), Budget(attempts=1), on_exhausted=["write", "sorry"])
    assert mode.invoke(graph, {"log": []})["log"] == ["write", "poll", "sorry"]


def test_a_named_node_that_the_whole_budget_refused_is_not_started_again(mode):
    model, uploads = ScriptedModel(["A section."]), []

    def write(state):
        uploads.append("outline")
        return {"log": [model.invoke("Write.").text for _ in range(4)]}

    builder = (
        with_nodes(mode, "plan").add_node("write", mode.node(write)).add_edge(START, "plan").add_edge("plan", "write")
    )
    mode.invoke(with_budget(builder.compile(), Budget(tokens=300, reserve=0.3), on_exhausted="write"), {"log": []})
    assert uploads == ["outline"]


def test_a_wide_batch_of_graphs_keeps_the_results_that_were_paid_for(mode):
    model = ScriptedModel(["A summary."])
    one = StateGraph(Log).add_node("one", mode.node(lambda state: {"log": [model.invoke("A page.").text]}))
    one, pages, config = one.add_edge(START, "one").compile(), [{"log": []}] * 150, {"max_concurrency": 4}

    def each(state):
        return {"log": [text for result in one.batch(pages, config) for text in result["log"]]}

    async def aeach(state):
        return {"log": [text for result in await one.abatch(pages, config) for text in result["log"]]}

    builder = with_nodes(mode, "reduce").add_node("map", aeach if mode.is_async else each).add_edge(START, "map")
    result = mode.invoke(with_budget(builder.compile(), Budget(tokens=2000), on_exhausted="reduce"), {"log": []})
    assert result["log"].count("A summary.") == model.calls == 20


@pytest.mark.parametrize(("slow_part", "kept"), [("graph", 2), ("caller", 0)])
def test_only_the_time_between_late_graphs_ends_their_caller(mode, advance, slow_part, kept):
    model = ScriptedModel(["A summary."])

    def slowly(log, more):
        advance(float(slow_part == "graph"))
        return log + more

    class Slow(TypedDict):
        log: Annotated[list, slowly]

    one = StateGraph(Slow).add_node("one", lambda state: {"log": [model.invoke("A page.").text]})
    one = one.add_edge(START, "one").compile()

    def each(state):
        results = [advance(float(slow_part == "caller")) or one.invoke({"log": []}) for _ in range(10)]
        return {"log": [text for result in results for text in result["log"]]}

    builder = with_nodes(mode, "reduce").add_node("map", each).add_edge(START, "map")
    result = mode.invoke(with_budget(builder.compile(), Budget(tokens=200), on_exhausted="reduce"), {"log": []})
    assert (result["log"].count("A summary."), model.calls) == (kept, 2)


def test_a_called_graph_with_a_named_node_lands_before_the_recursion_limit(mode):
    inner = endless(mode).compile()

    async def acall(state):
        return await inner.ainvoke(state)

    builder = with_nodes(mode, "write").add_node(
        "research", acall if mode.is_async else lambda state: inner.invoke(state)
    )
    graph = with_budget(builder.add_edge(START, "research").compile(), Budget(), on_exhausted=["*/summarise", "write"])
    result = mode.invoke(graph, {"log": []}, {"recursion_limit": 25})
    assert (report(result).reason, result["log"][-2:]) == ("steps", ["summarise", "write"])


@pytest.mark.parametrize("budget", [Budget(tokens=300), Budget(tokens=300, attempts=None)], ids=["default", "None"])
def test_a_loop_in_a_named_node_ends_soon_without_a_reserve(mode, budget):
    model = ScriptedModel(["Again."])
    step = mode.node(lambda state: {"log": [model.invoke("Go on.").text]})
    looping = StateGraph(Log).add_node("step", step).add_edge(START, "step").add_edge("step", "step").compile()
    builder = StateGraph(Log).add_node("research", looping).add_node("write", looping).add_edge(START, "research")
    mode.invoke(with_budget(builder.compile(), budget, on_exhausted="write"), {"log": []}, {"recursion_limit": 600})
    assert model.calls <= 3 + 50


def test_a_landing_goes_on_after_a_person_has_answered_for_its_node(mode):
    builder = endless(mode).add_node("review", lambda state: {}).add_node("publish", lambda state: {"log": ["publish"]})
    builder.add_edge("summarise", "review").add_edge("review", "publish")
    graph = builder.compile(InMemorySaver(), interrupt_before=["review"])
    graph, config = with_budget(graph, Budget(attempts=2), on_exhausted="summarise"), thread()
    mode.invoke(graph, {"log": []}, config)
    graph.update_state(config, {"log": ["approved"]}, as_node="review")
    assert mode.invoke(graph, None, config)["log"][-2:] == ["approved", "publish"]


def test_a_nested_entrypoint_returns_what_its_graph_has_landed_with(mode):
    inner = endless(mode).compile()

    async def aresearch(state):
        return await inner.ainvoke(state)

    def research(state):
        return inner.invoke(state)

    workflow = entrypoint()(aresearch if mode.is_async else research)
    builder = with_nodes(mode, "write").add_node("research", workflow).add_edge(START, "research")
    graph = with_budget(builder.compile(), Budget(attempts=2), on_exhausted=["*/summarise", "write"])
    assert mode.invoke(graph, {"log": []})["log"] == ["search", "search", "summarise", "write"]


def test_a_named_node_that_finished_beside_the_stopped_task_does_not_run_again(mode):
    builder = with_nodes(mode, "notify", "sorry").add_node("research", endless(mode).compile())
    builder.add_edge(START, "notify").add_edge(START, "research")
    graph = with_budget(builder.compile(), Budget(attempts=20), on_exhausted=["notify", "sorry"])
    log = mode.invoke(graph, {"log": []})["log"]
    assert (log.count("notify"), log[-1]) == (1, "sorry")


@pytest.mark.parametrize("tokens", [100, 200])
def test_the_nodes_after_a_named_one_run_when_the_stop_comes_in_them(mode, tokens):
    model, builder = ScriptedModel(["Text."]), StateGraph(Log).add_edge(START, "search")
    steps = [
        (name, lambda state, name=name: model.invoke("Go.") and {"log": [name]}) for name in ("search", "write", "cite")
    ]
    builder.add_sequence([(name, mode.node(step)) for name, step in steps])
    graph = with_budget(builder.compile(), Budget(tokens=tokens), on_exhausted="write")
    assert mode.invoke(graph, {"log": []})["log"] == ["search", "write", "cite"]


def test_a_resumed_landing_streams_no_none_for_a_task_that_was_cut_short(mode):
    model = ScriptedModel(["Text."])
    inner = StateGraph(Log).add_node("search", mode.node(lambda state: model.invoke("Go.") and {"log": ["search"]}))
    inner.add_node("ask", mode.node(lambda state: {"log": [interrupt("Enough?")]}))
    inner.add_edge(START, "search").add_edge("search", "search")

    def other(state):
        time.sleep(0.2)
        model.invoke("Go.")

    builder = StateGraph(Log).add_node("research", inner.compile()).add_node(other)
    builder.add_edge(START, "research").add_edge(START, "other")
    graph = with_budget(builder.compile(InMemorySaver()), Budget(attempts=2), on_exhausted=["ask"])
    config = thread()
    mode.invoke(graph, {"log": []}, config)
    updates = mode.stream(graph, Command(resume="yes"), config, stream_mode="updates")
    assert [update for update in updates if None in update.values()] == []


@pytest.mark.parametrize("lingers", [0, 0.5])
def test_a_subgraph_that_paused_before_the_stop_lands_at_the_resume(mode, lingers):
    model = ScriptedModel(["Text."])
    asking = StateGraph(Log).add_node("find", mode.node(lambda state: model.invoke("Go.") and {"log": ["find"]}))
    asking.add_node("ask", mode.node(lambda state: {"log": [interrupt("Go on?")]}))
    asking.add_node("linger", lambda state: time.sleep(lingers))  # The pause leaves the subgraph only after this.
    asking.add_edge(START, "find").add_edge("find", "ask").add_edge("find", "linger")
    slow = (
        StateGraph(Log).add_node("poll", lambda state: time.sleep(0.1)).add_edge(START, "poll").add_edge("poll", "poll")
    )
    builder = with_nodes(mode, "write").add_node("one", asking.compile()).add_node("two", slow.compile())
    builder.add_edge(START, "one").add_edge(START, "two")
    graph = with_budget(builder.compile(InMemorySaver()), Budget(attempts=2), on_exhausted="write")
    config = thread()
    assert "__interrupt__" in mode.invoke(graph, {"log": []}, config)
    result = mode.invoke(graph, Command(resume="yes"), config)
    assert (result["log"], report(result).tokens) == (["find", "write"], model.tokens_served)


@pytest.mark.parametrize("pause", ["breakpoint", "interrupt"])
@pytest.mark.parametrize("leads_back", [False, True])
def test_an_edit_of_a_paused_landing_does_not_start_the_stopped_loop_again(mode, pause, leads_back):
    builder = StateGraph(Log).add_edge(START, "think")
    for name in ("think", "act"):
        builder.add_node(name, lambda state, name=name: {"log": [name]})
    builder.add_node("write", lambda state: {"log": [interrupt("Well?") if pause == "interrupt" else "write"]})
    builder.add_conditional_edges("think", lambda state: "act", ["act", "write"]).add_edge("act", "think")
    if leads_back:
        builder.add_conditional_edges("write", lambda state: END, ["think", END])
    graph = builder.compile(InMemorySaver(), interrupt_before=["write"] if pause == "breakpoint" else [])
    graph, config = with_budget(graph, Budget(attempts=2), on_exhausted="write"), thread()
    before = mode.invoke(graph, {"log": []}, config)["log"]
    graph.update_state(config, {"log": ["edit"]})
    assert {"think", "act"}.isdisjoint(mode.invoke(graph, None, config)["log"][len(before) :])
