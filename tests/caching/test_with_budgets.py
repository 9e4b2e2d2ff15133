from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command

from langgraph_bounded import (
    BoundedDataclassState,
    BoundedError,
    BoundedPydanticState,
    BoundedState,
    Budget,
    BudgetExceeded,
    EvictingCache,
    bounded,
    bounded_command,
    bounded_router,
    cache_key,
    cache_policy,
    cached,
    metered,
    report,
    spend,
    stop_node,
)
from langgraph_bounded.testing import ScriptedModel

from .graphs import Chat, one_node, thread


class State(Chat, BoundedState):
    wasted: int


def asking(model):
    return lambda state: {"messages": [model.invoke(state["question"])]}


def stacked(node, meter, cached_on_top):
    return cached("question")(meter(node)) if cached_on_top else meter(cached("question")(node))


def endless_loop(node, budget, *, policy=None, **options):
    builder = StateGraph(State).add_node("node", node, cache_policy=policy).add_node("stop", stop_node())
    builder.add_conditional_edges("node", bounded_router(lambda state: "node", budget, on_exhausted="stop"))
    return builder.add_edge(START, "node").compile(**options)


either_order = pytest.mark.parametrize("cached_on_top", [True, False])


@either_order
@pytest.mark.parametrize("meter", [metered, bounded(Budget(tokens=1000))], ids=["metered", "bounded"])
def test_the_router_still_runs_and_a_hit_costs_no_tokens(mode, meter, cached_on_top):
    model = ScriptedModel(["Again"])
    node = stacked(mode.node(asking(model)), meter, cached_on_top)
    graph = endless_loop(node, Budget(attempts=4, tokens=1000), checkpointer=InMemorySaver())
    states = [mode.invoke(graph, {"question": "a"}, thread(name)) for name in "12"]
    assert [(r.reason, r.attempts, r.tokens) for r in map(report, states)] == [
        ("attempts", 4, 100),
        ("attempts", 4, 0),
    ]
    assert ([m.content for m in states[1]["messages"][:-1]], model.calls) == (["Again"] * 4, 1)


def test_the_router_refuses_a_natively_cached_source(mode):
    node = mode.node(asking(ScriptedModel(["Again"])))
    graph = endless_loop(node, Budget(), policy=cache_policy("question"), cache=EvictingCache())
    with pytest.raises(BoundedError, match="@cached"):
        mode.invoke(graph, {"question": "a"})


def test_a_native_hit_does_not_replay_the_tokens(mode):
    model = ScriptedModel(["Hello"])
    options = {"policy": cache_policy(), "cache": EvictingCache(), "checkpointer": InMemorySaver()}
    graph = one_node(metered(mode.node(asking(model))), State, **options)
    tokens = [report(mode.invoke(graph, {"question": "a"}, thread(name))).tokens for name in "12"]
    assert (tokens, model.calls) == ([100, 0], 1)


def after_wasting(node, *, policy=None, **options):
    waste = metered(lambda state: spend(tokens=state["wasted"]))
    builder = StateGraph(State).add_node("waste", waste).add_node("node", node, cache_policy=policy)
    return builder.add_edge(START, "waste").add_edge("waste", "node").compile(**options)


@either_order
def test_a_skip_is_not_cached(mode, cached_on_top):
    model = ScriptedModel(["Hello"])
    graph = after_wasting(
        stacked(mode.node(asking(model)), bounded(Budget(tokens=500), when_spent="skip"), cached_on_top)
    )
    replies = [len(mode.invoke(graph, {"question": "a", "wasted": n})["messages"]) for n in (500, 0, 0, 500)]
    assert (replies, model.calls) == ([0, 1, 1, int(cached_on_top)], 1)


@either_order
def test_the_fallback_of_a_node_that_swallowed_a_refusal_is_not_cached(mode, cached_on_top):
    model = ScriptedModel(["Draft", "Final"])

    def node(state):
        with suppress(BudgetExceeded):
            model.invoke("Draft it")
            return {"answer": model.invoke("Finish it").content}
        return {"answer": "Sorry"}

    graph = after_wasting(stacked(mode.node(node), bounded(Budget(tokens=500)), cached_on_top))
    assert [mode.invoke(graph, {"question": "a", "wasted": n})["answer"] for n in (450, 0)] == [
        "Sorry",
        "Final",
    ]


def test_the_notice_of_a_stopped_inner_graph_is_not_cached(mode):
    model = ScriptedModel(["Again"])
    inner = endless_loop(asking(model), Budget(attempts=2))
    function = cached("question")(mode.node(lambda question: inner.invoke({"question": question})["messages"][-1]))
    mode.call(function, "a"), mode.call(function, "a")
    assert model.calls == 4


def test_a_command_is_held_to_its_budget_on_a_hit(mode):
    calls = []

    @mode.node
    def node(state) -> Command[Literal["node", "__end__"]]:
        calls.append(1)
        return Command(goto="node")

    bound = bounded_command(Budget(attempts=3), on_exhausted=END)
    state = mode.invoke(one_node(bound(cached("question")(node)), State), {"question": "a"})
    assert (report(state).reason, report(state).attempts, len(calls)) == ("attempts", 3, 1)
    with pytest.raises(TypeError, match="under @bounded_command"):
        cached("question")(bound(node))


class PydanticState(BoundedPydanticState):
    question: str
    answer: str = ""


@dataclass
class DataclassState(BoundedDataclassState):
    question: str
    answer: str = ""


@pytest.mark.parametrize("schema", [State, PydanticState, DataclassState])
def test_a_whole_state_hits_whatever_its_tally(mode, cache, schema):
    calls, keys = [], set()

    @cached("whole", cache=cache, name="whole")
    @mode.node
    def node(whole):
        calls.append(1)
        return schema(**(whole if schema is State else vars(whole)) | {"answer": "yes"})

    @metered
    def before(state):
        spend(tokens=100 + len(calls))

    def look(state):
        keys.add((cache_key()(state), cache_key("nested")({"nested": [state]})))

    builder = StateGraph(schema).add_sequence([before, look, ("node", node)]).add_edge(START, "before")
    states = [mode.invoke(builder.compile(), {"question": "a"}) for _ in range(2)]
    assert [(state["answer"], report(state).tokens) for state in states] == [("yes", 100), ("yes", 101)]
    assert (len(calls), len(keys)) == (1, 1)


def test_cache_policy_does_not_replay_a_skip_as_an_answer(mode):
    model = ScriptedModel(["Hello"])
    node = bounded(Budget(tokens=500), when_spent="skip")(mode.node(asking(model)))
    graph = after_wasting(node, policy=cache_policy("question"), cache=EvictingCache())
    results = [mode.invoke(graph, {"question": "a", "wasted": n}) for n in (500, 0, 0)]
    assert ([len(result["messages"]) for result in results], model.calls) == ([0, 1, 1], 1)


def test_cache_policy_does_not_replay_a_stopped_subgraph_as_an_answer(mode):
    model = ScriptedModel(["Again"])
    inner = endless_loop(asking(model), Budget(attempts=2))
    builder = StateGraph(State).add_node("inner", inner, cache_policy=cache_policy("question"))
    graph = builder.add_edge(START, "inner").compile(cache=EvictingCache())
    assert [report(mode.invoke(graph, {"question": "a"})).outcome for _ in range(2)] == ["limit_reached"] * 2
    assert model.calls == 4


def test_the_result_of_an_inner_graph_that_took_its_failed_exit_is_not_cached(mode):
    model = ScriptedModel(["No"])
    builder = StateGraph(State).add_node("node", asking(model)).add_edge(START, "node")
    inner = builder.add_conditional_edges(
        "node", bounded_router(lambda s: END, Budget(), done=(), failed=END)
    ).compile()
    function = cached("question")(mode.node(lambda question: inner.invoke({"question": question})["messages"][-1]))
    mode.call(function, "a"), mode.call(function, "a")
    assert model.calls == 2
