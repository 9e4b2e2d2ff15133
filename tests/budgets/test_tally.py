"""The tally stays right across turns, resumes, edits, retries and concurrent runs."""

import asyncio
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from typing import TypedDict

import pytest
from langchain_core.messages import AIMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt

from langgraph_bounded import (
    BoundedDataclassState,
    BoundedPydanticState,
    BoundedState,
    Budget,
    UsageError,
    bounded_router,
    metered,
    report,
    spend,
    with_budget,
)
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import (
    QUESTION,
    State,
    figures,
    looping,
    model_node,
    runaway,
    thread,
    tool_loop,
    verdict,
    weather,
)
from .shapes import Trail, chain, spin, step

THRICE = Budget(attempts=3)
STOPPED = ("limit_reached", "attempts", 3, 300, 2)
AT_ONCE = RetryPolicy(initial_interval=0, jitter=False)


def approving(mode, model, budget=THRICE):
    builder = tool_loop(mode, model, budget).add_edge(START, "llm")
    return builder.compile(InMemorySaver(), interrupt_before=["tools"])


def to_the_end(mode, graph, config, **options):
    while graph.get_state(config).next:
        result = mode.invoke(graph, None, config, **options)
    return result


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
def test_a_resume_continues_and_a_new_turn_begins_anew(mode, durability):
    model, config = runaway(), thread()
    graph = approving(mode, model)
    for turn in (1, 2):
        paused = mode.invoke(graph, QUESTION, config, durability=durability)
        assert figures(paused) == figures(graph.get_state(config)) == ("running", None, 1, 100, 1)
        assert figures(to_the_end(mode, graph, config, durability=durability)) == STOPPED
        assert model.calls == 3 * turn


def test_new_input_after_an_abandoned_run(mode):
    graph, config = approving(mode, runaway()), thread()
    mode.invoke(graph, QUESTION, config)
    mode.invoke(graph, None, config)
    assert figures(mode.invoke(graph, QUESTION, config)) == ("running", None, 1, 100, 1)


def test_a_turn_that_meets_no_router_does_not_report_the_last_one(mode):
    builder = StateGraph(Trail).add_node("work", metered(step("work", 5))).add_node("chat", lambda state: None)
    builder.add_conditional_edges(START, lambda state: "chat" if state["trail"] else "work")
    builder.add_conditional_edges("work", bounded_router(lambda s: "work", THRICE, on_exhausted=END))
    graph, config = builder.compile(InMemorySaver()), thread()
    assert figures(mode.invoke(graph, {}, config)) == ("limit_reached", "attempts", 3, 15, 0)
    assert figures(mode.invoke(graph, {}, config)) == ("completed", None, 0, 0, 0)


FORGED = {"version": 1, "steps": 0, "seconds": 0, "tokens": -999, "grant": [9, 9, 9, 9], "loops": {}}


@pytest.mark.parametrize("saver", [None, InMemorySaver()])
def test_input_cannot_change_the_tally(mode, saver):
    graph, config = looping(mode, runaway(), THRICE, checkpointer=saver), thread()
    result = mode.invoke(graph, QUESTION, config)
    for tally in (result["bounded_tally"], FORGED, {"version": 99}, "nonsense", None):
        assert figures(mode.invoke(graph, result | {"bounded_tally": tally}, config)) == STOPPED


def test_neither_can_a_resume_or_an_edit(mode):
    graph, config = approving(mode, runaway()), thread()
    mode.invoke(graph, QUESTION, config)
    note = {"version": 1, "task": graph.get_state(config).tasks[0].id, "entry": FORGED}
    mode.invoke(graph, Command(update={"bounded_tally": note}), config)
    graph.update_state(config, {"bounded_tally": note})
    graph.update_state(config, graph.get_state(config).values)
    assert figures(to_the_end(mode, graph, config)) == STOPPED


def test_an_edit_is_not_a_round_and_does_not_stop_on_steps(mode):
    model, config = runaway(), thread()
    graph = approving(mode, model)
    mode.invoke(graph, QUESTION, config)
    for _ in range(4):
        graph.update_state(config, {"messages": [graph.get_state(config).values["messages"][-1]]})
    assert (graph.get_state(config).next, report(graph.get_state(config)).attempts) == (("tools",), 1)
    assert (figures(to_the_end(mode, graph, config)), model.calls) == (STOPPED, 3)


def test_an_edit_can_end_the_loop(mode):
    graph, config = approving(mode, runaway()), thread()
    reply = mode.invoke(graph, QUESTION, config)["messages"][-1]
    graph.update_state(config, {"messages": [reply.model_copy(update={"tool_calls": [], "content": "Rain."})]})
    assert figures(graph.get_state(config))[:4] == ("completed", None, 1, 100)


@pytest.mark.parametrize("budget", [THRICE, Budget(tokens=350), Budget(tool_calls=2), Budget(repeats=2)])
def test_an_edit_cannot_undo_a_stop(mode, budget):
    builder, config = tool_loop(mode, runaway(), budget).add_edge(START, "llm"), thread()
    graph = builder.compile(InMemorySaver(), interrupt_before=["stop"])
    before = figures(mode.invoke(graph, QUESTION, config))
    graph.update_state(config, {"messages": []}, as_node="llm")
    assert (graph.get_state(config).next, figures(graph.get_state(config))) == (("stop",), before)


def test_time_travel_takes_the_tally_of_that_moment(mode):
    model, config = runaway(), thread()
    graph = looping(mode, model, THRICE, checkpointer=InMemorySaver())
    mode.invoke(graph, QUESTION, config)
    past = next(s for s in graph.get_state_history(config) if s.next == ("llm",) and report(s).attempts == 1)
    assert (figures(mode.invoke(graph, None, past.config)), model.calls) == (STOPPED, 5)


def test_the_clock_runs_from_the_first_step_and_not_while_parked(mode, advance):
    builder = StateGraph(Trail).add_node("slow", mode.node(lambda state: advance(10)))
    builder.add_node("ask", metered(mode.node(lambda state: advance(5) or (interrupt("?") and None))))
    graph, config = builder.add_edge(START, "slow").add_edge("slow", "ask").compile(InMemorySaver()), thread()
    for _ in range(2):
        mode.invoke(graph, {}, config)
        assert verdict(graph.get_state(config)) == ("running", None)
        advance(1000)
        assert 20 <= report(mode.invoke(graph, Command(resume="yes"), config)).seconds < 25
        assert 20 <= report(graph.get_state(config)).seconds < 25


def test_failed_attempts_keep_their_tokens_and_are_one_round(mode):
    model = runaway()

    def flaky(state):
        reply = model.invoke(state["messages"])
        if model.calls % 3:
            raise ConnectionError
        return {"messages": [reply]}

    graph = looping(mode, model, THRICE, meter=lambda _: metered(mode.node(flaky)), llm={"retry_policy": AT_ONCE})
    assert figures(mode.invoke(graph, QUESTION))[2:4] == (3, model.tokens_served) == (3, 900)


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("whole_node", [True, False])
def test_an_unfinished_step_keeps_what_its_tasks_spent(mode, durability, whole_node):
    asks = metered(lambda: spend(tokens=7))
    work = step("worker", 100)
    worker = metered(mode.node(work)) if whole_node else mode.node(lambda state: metered(work)(state))
    builder = StateGraph(Trail).add_node("worker", worker)
    builder.add_node("ask", mode.node(lambda state: asks() or (interrupt(1) and interrupt(2) and None)))
    builder.add_conditional_edges(START, lambda state: [Send("worker", 1), Send("worker", 2), "ask"])
    graph, config = builder.compile(InMemorySaver()), thread()
    for given in ({}, Command(resume=True), Command(resume=True)):
        result = mode.invoke(graph, given, config, durability=durability)
    assert (result["trail"], report(result).tokens) == (["worker"] * 2, 200 + 3 * 7)


def test_a_node_that_fails_after_a_metered_call_runs_again_on_resume(mode):
    errors, helper = [ValueError()], metered(lambda: spend(tokens=10))

    def node(state):
        helper()
        if errors:
            raise errors.pop()
        return {"trail": ["done"]}

    graph = StateGraph(Trail).add_node(mode.node(node)).add_edge(START, "node").compile(InMemorySaver())
    config = thread()
    with pytest.raises(ValueError):
        mode.invoke(graph, {}, config)
    result = mode.invoke(graph, None, config)
    assert (result["trail"], report(result).tokens) == (["done"], 20)


@pytest.mark.parametrize("saver", [None, InMemorySaver()])
def test_a_hit_of_the_node_cache_replays_no_tokens(mode, saver):
    builder = StateGraph(Trail).add_edge(START, "work")
    builder.add_node(
        "work", metered(mode.node(step("work", 100))), cache_policy=CachePolicy(key_func=lambda state: "key")
    )
    graph = builder.compile(saver, cache=InMemoryCache())
    assert [report(mode.invoke(graph, {}, thread())).tokens for _ in range(2)] == [100, 0]


def test_concurrent_runs_of_one_graph_are_apart(mode):
    class Plan(Trail):
        tries: int

    router = bounded_router(lambda s: "work", lambda s: Budget(attempts=s["tries"]), on_exhausted=END)
    graph = chain(mode, ("work", 10), state=Plan).add_conditional_edges("work", router).compile()
    inputs = [{"tries": n} for n in range(1, 17)]
    if mode.is_async:
        results = asyncio.run(graph.abatch(inputs))
    else:
        with ThreadPoolExecutor(8) as pool:
            results = list(pool.map(graph.invoke, inputs))
    assert [figures(result)[2:4] for result in results] == [(n, 10 * n) for n in range(1, 17)]


@pytest.mark.parametrize("saver", [None, InMemorySaver()])
def test_the_stream_of_updates_is_that_of_the_plain_graph(mode, saver):
    def shape(router, meter):
        builder = StateGraph(State).add_node("llm", meter(model_node(mode, model)))
        builder.add_node("tools", ToolNode([weather])).add_edge(START, "llm").add_edge("tools", "llm")
        graph = builder.add_conditional_edges("llm", router).compile(saver)
        model.calls = 0
        chunks = mode.stream(graph, QUESTION, thread(), stream_mode="updates")
        return [{node: list(update) for node, update in chunk.items()} for chunk in chunks]

    model = runaway()
    model.script = [*model.script, "Rain."]
    assert shape(bounded_router(tools_condition, THRICE), metered) == shape(tools_condition, lambda node: node)


class Model(BoundedPydanticState):
    count: int = 0


@dataclasses.dataclass
class Record(BoundedDataclassState):
    count: int


@pytest.mark.parametrize("state", [Model, Record])
@pytest.mark.parametrize("saver", [None, InMemorySaver()])
def test_other_kinds_of_state_returned_whole(mode, state, saver):
    def work(seen):
        spend(tokens=10)
        seen.count += 1
        return seen

    router = bounded_router(lambda seen: "work" if report(seen).tokens else END, THRICE, on_exhausted=END)
    builder = StateGraph(state).add_node("work", metered(mode.node(work))).add_edge(START, "work")
    graph = builder.add_conditional_edges("work", router).compile(saver)
    result = mode.invoke(graph, state(count=0), thread())
    assert (result["count"], figures(state(**result))) == (3, ("limit_reached", "attempts", 3, 30, 0))
    assert all(type(chunk["work"]) is dict for chunk in mode.stream(graph, {"count": 0}, thread()))


def test_input_and_output_schemas(mode):
    class In(TypedDict):
        question: str

    class Out(BoundedState):
        pass

    builder = StateGraph(Trail, input_schema=In, output_schema=Out).add_node("work", metered(step("work", 5)))
    builder.add_edge(START, "work")
    builder.add_conditional_edges("work", bounded_router(lambda s: "work", THRICE, on_exhausted=END))
    graph, config = builder.compile(InMemorySaver()), thread()
    for options in ({}, {"version": "v2"}):
        assert figures(mode.invoke(graph, {"question": "?"}, config, **options))[1:4] == ("attempts", 3, 15)


def test_an_unknown_thread_is_named():
    graph = StateGraph(Trail).add_node("a", step("a")).add_edge(START, "a").compile(InMemorySaver())
    with pytest.raises(UsageError, match="thread_id"):
        report(graph.get_state(thread()))


@pytest.mark.parametrize("rounds", [10, 1000])
def test_the_tally_is_plain_json_under_a_kilobyte(rounds):
    class Count(BoundedState):
        count: int

    budget = Budget(attempts=rounds, tokens=10**9, cost=1e6, deadline=1e6, tool_calls=10**6, repeats=3)
    builder = StateGraph(Count).add_edge(START, "work")
    builder.add_node("work", metered(lambda s: spend(tokens=1234, cost=0.0123) or {"count": s["count"] + 1}))
    router = bounded_router(lambda s: "work", budget, on_exhausted=END, progress=lambda s: s["count"])
    result = builder.add_conditional_edges("work", router).compile().invoke({"count": 0})
    text = json.dumps(result["bounded_tally"])
    assert (report(result).attempts, json.loads(text)) == (rounds, result["bounded_tally"])
    assert len(text) < 1024


def test_a_tally_of_a_newer_format_is_refused_and_kept(mode):
    saver, config = InMemorySaver(), thread()
    graph = spin(mode, THRICE).compile(saver, interrupt_after=["work"])
    mode.invoke(graph, {}, config)
    saved = saver.get_tuple(config)
    newer = saved.checkpoint["channel_values"]["bounded_tally"] | {"version": 2}
    saved.checkpoint["channel_values"]["bounded_tally"] = newer
    saver.put(saved.config, saved.checkpoint, saved.metadata, saved.checkpoint["channel_versions"])
    for read in (lambda: mode.invoke(graph, None, config), lambda: report({"bounded_tally": newer})):
        with pytest.raises(UsageError, match=r"version 2.*Upgrade langgraph-bounded"):
            read()
    assert saver.get_tuple(config).checkpoint["channel_values"]["bounded_tally"] == newer


def test_the_result_and_the_thread_report_alike_at_an_approval(mode):
    builder = StateGraph(State).add_node("ask", metered(mode.node(lambda state: interrupt("Sure?"))))
    graph, config = builder.add_edge(START, "ask").compile(InMemorySaver()), thread()
    assert report(mode.invoke(graph, QUESTION, config)) == report(graph.get_state(config))


def two_calls(mode, is_wrapped, model, **options):
    """A graph with no loop and no router."""
    builder = StateGraph(MessagesState if is_wrapped else State).add_edge(START, "first")
    builder.add_sequence([(name, model_node(mode, model)) for name in ("first", "second")])
    graph = builder.compile(InMemorySaver(), **options)
    return with_budget(graph, Budget(tokens=200)) if is_wrapped else graph


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(("finish", "ending"), [("stop", ("completed", None)), ("length", ("limit_reached", "length"))])
def test_an_edit_after_the_end_leaves_the_report_as_it_was(mode, is_wrapped, finish, ending):
    model = ScriptedModel([AIMessage("It is dry in Oslo.", response_metadata={"finish_reason": finish})])
    graph, config = two_calls(mode, is_wrapped, model), thread()
    before = report(mode.invoke(graph, QUESTION, config))
    graph.update_state(config, {"messages": [("user", "Thanks.")]})
    assert (report(graph.get_state(config)), (before.outcome, before.reason)) == (before, ending)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize(("node", "outcome"), [("first", "running"), ("second", "completed")])
def test_an_edit_as_the_last_node_ends_the_run(mode, is_wrapped, node, outcome):
    graph, config = two_calls(mode, is_wrapped, ScriptedModel(["Dry."]), interrupt_before=["second"]), thread()
    mode.invoke(graph, QUESTION, config)
    graph.update_state(config, {"messages": [("ai", "Wet.")]}, as_node=node)
    assert figures(graph.get_state(config)) == (outcome, None, 0, 100, 0)


def test_an_edit_that_ends_a_run_does_not_refill_its_budget(mode):
    graph, config = two_calls(mode, True, model := ScriptedModel(["Dry."]), interrupt_after=["first"]), thread()
    mode.invoke(graph, QUESTION, config)
    graph.update_state(config, {"messages": [("ai", "Wet.")]}, as_node="second")
    assert (report(mode.invoke(graph, Command(goto="second"), config)).tokens, model.calls) == (200, 2)


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_the_result_at_an_interrupt_has_what_the_paused_node_has_spent(mode, is_wrapped, durability):
    model = ScriptedModel(["Shall I?"])
    builder = StateGraph(MessagesState if is_wrapped else State).add_edge(START, "ask")
    graph = builder.add_node("ask", mode.node(lambda state: interrupt(model.invoke("Ask.").text) and None))
    graph, config = graph.compile(InMemorySaver()), thread()
    graph = with_budget(graph, Budget()) if is_wrapped else graph
    paused = mode.invoke(graph, QUESTION, config, durability=durability)
    assert figures(paused) == figures(graph.get_state(config)) == ("running", None, 0, 100, 0)
    ended = mode.invoke(graph, Command(resume="Yes."), config, durability=durability)
    assert figures(ended) == ("completed", None, 0, 200, 0)
