"""Loops by edge, `Command` and `Send`, at any depth and in any kind of state."""

import logging
import operator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Annotated

import pytest
from langchain_core.messages import HumanMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphDrained, GraphRecursionError
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.pregel.remote import RemoteGraph
from langgraph.runtime import RunControl
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt
from pydantic import BaseModel, ConfigDict
from typing_extensions import TypedDict

from langgraph_bounded import Budget, UsageError, continue_node, remaining, report, spend, with_budget
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import figures, thread, verdict, weather
from .support import Log, logs, without_tally

LIMIT, THRICE = "limit_reached", Budget(attempts=3)


def chain(mode, *names, state=Log):
    return StateGraph(state).add_sequence([(name, logs(mode, name)) for name in names]).add_edge(START, names[0])


def by_edge(mode):
    return chain(mode, "draft", "judge").add_edge("judge", "draft")


def by_command(mode):
    builder = StateGraph(Log).add_edge(START, "draft")
    for name, other in (("draft", "judge"), ("judge", "draft")):
        builder.add_node(name, mode.node(lambda _, n=name, o=other: Command(update={"log": [n]}, goto=o)))
    return builder


def by_send(mode):
    builder = StateGraph(Log).add_node("draft", logs(mode, "draft")).add_node("judge", logs(mode, "judge"))
    builder.add_conditional_edges("draft", lambda state: [Send("judge", state)])
    return builder.add_edge(START, "draft").add_conditional_edges("judge", lambda state: [Send("draft", state)])


def as_node(mode, inner):
    return StateGraph(Log).add_node("inner", inner).add_edge(START, "inner")


def in_function(mode, inner):
    async def acall(state):
        return await inner.ainvoke({})

    return as_node(mode, acall if mode.is_async else lambda state: inner.invoke({}))


def in_thread(mode, inner):
    def call(state, config):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(inner.invoke, {}, config).result()

    return as_node(mode, call)


@pytest.mark.parametrize("nest", [None, as_node, in_function, in_thread])
@pytest.mark.parametrize("loop", [by_edge, by_command, by_send])
def test_every_cycle_is_held_and_nothing_after_it_runs(mode, loop, nest):
    builder = loop(type(mode)(False) if nest is in_thread else mode)
    if nest:
        builder = nest(mode, builder.compile()).add_node("publish", logs(mode, "publish")).add_edge("inner", "publish")
    graph, config = with_budget(builder.compile(InMemorySaver()), THRICE), thread()
    for turn in (1, 2) if nest is not as_node else (1,):
        result = mode.invoke(graph, {}, config)
        assert (result["log"], figures(result)[:3]) == (["draft", "judge"] * 3 * turn, (LIMIT, "attempts", 3))
        assert graph.get_state(config).next == ()


def test_an_inner_loop_restarts_with_each_outer_round(mode):
    builder = chain(mode, "plan", "try")
    builder.add_conditional_edges("try", lambda state: "plan" if state["log"][-3:] == ["try"] * 3 else "try")
    result = mode.invoke(with_budget(builder.compile(), THRICE), {})
    assert result["log"] == ["plan", "try", "try", "try"] * 3
    assert {name: loop.attempts for name, loop in report(result).loops.items()} == {"plan": 3, "try": 9}


def test_the_sends_of_a_step_are_one_round_and_parallel_loops_count_apart(mode):
    builder = StateGraph(Log)
    for name in ("a", "b", "worker"):
        builder.add_node(name, logs(mode, name))
    builder.add_conditional_edges(START, lambda state: ["a", "b", *[Send("worker", {})] * 10])
    for name in "ab":
        builder.add_conditional_edges(name, lambda state, name=name: name if state["log"].count(name) < 3 else END)
    assert figures(mode.invoke(with_budget(builder.compile(), THRICE), {}))[:3] == ("completed", None, 6)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")
    log: Annotated[list, operator.add] = []
    attempts: int = 3


@dataclass(frozen=True, slots=True)
class Slotted:
    log: Annotated[list, operator.add] = field(default_factory=list)
    attempts: int = 3


@pytest.mark.parametrize("state", [Strict, Slotted])
@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_state_that_is_a_class(mode, state, version):
    graph = with_budget(
        chain(mode, "a", state=state).add_edge("a", "a").compile(), lambda s: Budget(attempts=s.attempts)
    )
    result = mode.invoke(graph, {"attempts": 2}, version=version)
    assert figures(result)[:3] == (LIMIT, "attempts", 2)
    assert version == "v1" or (isinstance(result.value, state), result.value.log) == (True, ["a", "a"])


class Answer(TypedDict):
    answer: str


@pytest.mark.parametrize("loops", [False, True])
def test_an_output_schema_that_the_last_step_does_not_write(mode, loops):
    model = ScriptedModel(["Hm."])
    builder = StateGraph(Log, output_schema=Answer).add_edge(START, "answer").add_edge("answer", "think")
    builder.add_node("answer", lambda state: {"answer": "42"}).add_node(
        "think", lambda state: model.invoke("?") and None
    )
    bare = (builder.add_edge("think", "think") if loops else builder).compile()
    result = mode.invoke(with_budget(bare, THRICE), {})
    assert without_tally(result) == {"answer": "42"}
    assert figures(result) == ((LIMIT, "attempts", 3, 300, 0) if loops else ("completed", None, 0, 100, 0))


def test_a_bare_list_is_bounded(mode):
    for reducer, given, item in ((operator.add, [], 1), (add_messages, [HumanMessage("Go.")], ("ai", "Again."))):
        builder = StateGraph(Annotated[list, reducer]).add_node("a", mode.node(lambda state, item=item: [item]))
        result = mode.invoke(with_budget(builder.add_edge(START, "a").add_edge("a", "a").compile(), THRICE), given)
        assert result == [1, 1, 1] or (len(result), "bounded" in result[-1].response_metadata) == (5, True)


def test_repeats_watches_the_state_of_a_loop_without_tools(mode):
    builder = StateGraph(Answer).add_node("a", mode.node(lambda state: {"answer": (state["answer"] + "!")[:3]}))
    bare = builder.add_edge(START, "a").add_edge("a", "a").compile()
    assert figures(mode.invoke(with_budget(bare, Budget(repeats=2)), {"answer": ""}))[1:3] == ("no_progress", 4)
    by_kind = with_budget(bare, Budget(repeats=2), progress=lambda state: state["answer"][0])
    assert figures(mode.invoke(by_kind, {"answer": ""}))[1:3] == ("no_progress", 2)


def test_on_exhausted_and_the_nodes_after_it_run_once_whatever_is_spent(mode):
    model = ScriptedModel(["Hm."])

    def asking(name):
        return mode.node(lambda state: model.invoke("?") and {"log": [name]})

    builder = StateGraph(Log).add_node("work", asking("work")).add_node("sorry", asking("sorry"))
    builder.add_node("tell", asking("tell")).add_node("publish", logs(mode, "publish"), defer=True)
    builder.add_edge(START, "work").add_edge("work", "work").add_edge("work", "publish")
    builder.add_edge("sorry", "tell").add_edge("tell", "sorry")
    graph, config = with_budget(builder.compile(InMemorySaver()), Budget(tokens=200), on_exhausted="sorry"), thread()
    mode.invoke(graph, {}, config, interrupt_before=["tell"])
    result = mode.invoke(graph, None, config)
    assert (result["log"], figures(result)) == (["work", "work", "sorry", "tell"], (LIMIT, "tokens", 2, 400, 0))
    assert graph.get_state(config).next == ()


def test_on_exhausted_may_ask_to_continue(mode):
    builder = chain(mode, "a").add_edge("a", "a").add_node("ask", continue_node(goto="a", otherwise=END))
    graph, config = with_budget(builder.compile(InMemorySaver()), THRICE, on_exhausted={"default": "ask"}), thread()
    results = [mode.invoke(graph, given, config) for given in ({}, Command(resume=True), Command(resume=False))]
    assert [(len(result["log"]), verdict(result)) for result in results] == [
        (n, (LIMIT, "attempts")) for n in (3, 6, 6)
    ]


def test_a_half_filled_join_does_not_fire_early_in_the_next_turn(mode):
    builder = StateGraph(Log)
    for name in ("quick", "slow", "slower", "join", "loop"):
        builder.add_node(name, logs(mode, name))
    builder.add_conditional_edges(START, lambda state: ["slow"] if state["log"] else ["quick", "loop"])
    builder.add_edge("loop", "loop").add_edge("slow", "slower").add_edge(["quick", "slower"], "join")
    graph, config = with_budget(builder.compile(InMemorySaver()), THRICE), thread()
    mode.invoke(graph, {}, config)
    assert "join" not in mode.invoke(graph, {}, config)["log"]


def test_routers_handlers_and_retries_are_metered(mode):
    model = ScriptedModel(["Hm."])

    def flaky(state):
        model.invoke("?")
        raise ConnectionError

    def handler(state):
        model.invoke("?")
        return Command(goto="flaky")

    builder = StateGraph(Log).add_conditional_edges(START, lambda state: model.invoke("?") and "flaky")
    policy = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False)
    builder.add_node("flaky", mode.node(flaky), retry_policy=policy, error_handler=mode.node(handler))
    assert figures(mode.invoke(with_budget(builder.compile(), THRICE), {})) == (LIMIT, "attempts", 3, 1000, 0)
    assert figures(mode.invoke(with_budget(builder.compile(), Budget(tokens=0)), {})) == (LIMIT, "tokens", 0, 0, 0)


def test_a_cached_loop_is_held_and_a_stopped_node_is_not_cached(mode):
    model = ScriptedModel(["Hm."])
    node = mode.node(lambda state: {"answer": model.invoke("?").content})
    builder = StateGraph(Answer).add_node("a", node, cache_policy=CachePolicy(key_func=lambda state: state["answer"]))
    bare = builder.add_edge(START, "a").add_edge("a", "a").compile(cache=InMemoryCache())
    assert verdict(mode.invoke(with_budget(bare, Budget(tokens=0)), {"answer": "Hm."})) == (LIMIT, "tokens")
    assert figures(mode.invoke(with_budget(bare, THRICE), {"answer": "Hm."}))[:3] == (LIMIT, "attempts", 3)
    assert model.calls >= 1


def test_a_loop_inside_a_node_is_held_by_its_spend_even_if_it_swallows_the_refusal(mode):
    model = ScriptedModel(["Hm."])

    def stubborn(state):
        try:
            while True:
                model.invoke("?")
        except Exception:
            return {"log": ["an answer"]}

    result = mode.invoke(with_budget(as_node(mode, mode.node(stubborn)).compile(), Budget(tokens=300)), {})
    assert figures(result) == (LIMIT, "tokens", 0, 300, 0)


def test_tools_that_a_node_calls_by_itself_count(mode):
    node = mode.node(lambda state: {"log": [weather.invoke({"city": "Oslo"})]})
    result = mode.invoke(
        with_budget(as_node(mode, node).add_edge("inner", "inner").compile(), Budget(tool_calls=2)), {}
    )
    assert (len(result["log"]), verdict(result), report(result).tool_calls) == (2, (LIMIT, "tool_calls"), 2)


def test_a_node_that_calls_graphs_or_itself_for_ever(mode):
    stuck = by_edge(type(mode)(False)).compile()

    def again(state):
        while True:
            stuck.invoke({})

    recursive = as_node(mode, lambda state: recursive.invoke({})).compile()
    for bare in (as_node(mode, again).compile(), recursive):
        assert verdict(mode.invoke(with_budget(bare, THRICE), {})) == (LIMIT, "attempts")


def test_an_error_after_the_stop_is_logged_and_not_raised(mode, caplog):
    stuck = by_edge(type(mode)(False)).compile()
    graph = with_budget(as_node(mode, lambda state: stuck.invoke({})["answer"]).compile(), THRICE)
    with caplog.at_level(logging.INFO, "langgraph_bounded"):
        assert verdict(mode.invoke(graph, {})) == (LIMIT, "attempts")
    assert [record.bounded_event for record in caplog.records] == ["stop", "error_after_stop", "run_end"]


def test_a_node_may_catch_the_recursion_error_of_its_own_graph(mode):
    stuck = by_edge(type(mode)(False)).compile()

    def careful(state):
        with pytest.raises(GraphRecursionError):
            stuck.invoke({}, {"recursion_limit": 4})

    assert verdict(mode.invoke(with_budget(as_node(mode, careful).compile(), Budget()), {})) == ("completed", None)


def test_spend_and_remaining_work(mode):
    def node(state):
        spend(tokens=10)
        return {"log": [(remaining().tokens, remaining().attempts)]}

    bare = in_function(mode, as_node(mode, mode.node(node)).add_edge("inner", "inner").compile()).compile()
    assert mode.invoke(with_budget(bare, Budget(attempts=3, tokens=100)), {})["log"] == [(90, 3), (80, 2), (70, 1)]


def test_a_budget_function_gets_the_runtime(mode):
    bare = StateGraph(Log, context_schema=dict).add_node("a", logs(mode, "a")).add_edge(START, "a").add_edge("a", "a")
    graph = with_budget(bare.compile(), lambda state, runtime: Budget(attempts=runtime.context["plan"]))
    assert mode.invoke(graph, {}, context={"plan": 2})["log"] == ["a", "a"]


def test_a_finished_subgraph_is_still_counted_when_its_node_is_resumed(mode):
    model = ScriptedModel(["Hm."])
    inner = as_node(mode, lambda state: model.invoke("?") and None).compile()
    bare = as_node(mode, lambda state: (inner.invoke({}) and None) or (interrupt("Sure?") and None))
    graph, config = with_budget(bare.compile(InMemorySaver()), THRICE), thread()
    mode.invoke(graph, {}, config)
    assert report(graph.get_state(config)).tokens == 100
    assert report(mode.invoke(graph, Command(resume=True), config)).tokens == model.tokens_served


def test_parallel_subgraphs_do_not_overspend(mode):
    model = ScriptedModel(["Hm."])
    worker = as_node(mode, mode.node(lambda state: model.invoke("?") and None)).add_edge("inner", "inner").compile()
    builder = StateGraph(Log).add_node("worker", worker)
    builder.add_conditional_edges(START, lambda state: [Send("worker", {})] * 5)
    found = report(mode.invoke(with_budget(builder.compile(), Budget(tokens=1250)), {}))
    assert found.reason == "tokens"
    assert 500 <= found.tokens == model.tokens_served <= 1250


def test_a_drain_still_works(mode):
    control = RunControl()
    bare = as_node(mode, lambda state: control.request_drain()).add_edge("inner", "inner").compile(InMemorySaver())
    with pytest.raises(GraphDrained):
        mode.invoke(with_budget(bare, THRICE), {}, thread(), control=control)


def test_a_nested_graph_that_the_hook_cannot_reach_does_not_run(mode):
    ran = []
    inner = as_node(mode, lambda state: ran.append(1)).add_edge("inner", "inner").compile()
    graph = with_budget(as_node(mode, lambda state: inner.invoke({}, control=RunControl())).compile(), THRICE)
    with pytest.raises(UsageError, match="control="):
        mode.invoke(graph, {})
    assert ran == []


def test_the_graph_is_left_as_it_was(mode):
    bare = by_edge(mode).compile()
    assert type(with_budget(bare, THRICE)) is type(bare)
    with pytest.raises(GraphRecursionError):
        mode.invoke(bare, {}, {"recursion_limit": 10})
    assert "bounded_tally" not in bare.channels


def test_bad_input_names_the_fix(mode):
    builder = by_edge(mode)
    for error, fix, graph, options in (
        (TypeError, r"builder.compile\(\)", builder, {}),
        (TypeError, "compiled graph", print, {}),
        (TypeError, "server", RemoteGraph("agent", url="http://127.0.0.1:1"), {}),
        (ValueError, "'draft', 'judge'", builder.compile(), {"on_exhausted": "drafts"}),
        (ValueError, "empty", builder.compile(), {"message": " "}),
        (TypeError, "progress", builder.compile(), {"progress": 3}),
    ):
        with pytest.raises(error, match=fix):
            with_budget(graph, THRICE, **options)
    with pytest.raises(TypeError, match="Budget"):
        with_budget(builder.compile(), 3)
