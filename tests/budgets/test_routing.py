"""Labels, path maps, commands, and the wiring mistakes that are refused."""

import inspect
from enum import Enum
from typing import Literal, TypedDict

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.runtime import Runtime
from langgraph.types import CachePolicy, Command, Send

from langgraph_bounded import (
    Budget,
    UsageError,
    bounded_command,
    bounded_router,
    metered,
    report,
    stop_node,
    tool_node,
)

from ..support.loops import (
    QUESTION,
    State,
    figures,
    is_valid,
    looping,
    runaway,
    thread,
    tool_loop,
    verdict,
    weather,
)
from .shapes import Trail, chain, spin, step

TWICE = Budget(attempts=2)
MAP = {"retry": "work", "accept": END, "quit": "stop"}


def judge(state) -> Literal["retry", "accept"]:
    return "retry"


def with_stop(mode):
    return chain(mode, "work").add_node("stop", step("stop"))


def edges(graph):
    return {edge.target for edge in graph.get_graph().edges if edge.source == "work"}


@pytest.mark.parametrize(("inner", "outer"), [(MAP, None), (None, MAP), (MAP, MAP)])
def test_a_path_map_works_in_either_place_and_is_drawn(mode, inner, outer):
    router = bounded_router(mode.node(judge), TWICE, done="accept", on_exhausted="quit", path_map=inner)
    graph = with_stop(mode).add_conditional_edges("work", router, outer).compile()
    assert mode.invoke(graph, {})["trail"] == ["work", "work", "stop"]
    assert edges(graph) == {"work", "stop", END}


class Verdict(Enum):
    AGAIN = 1
    GOOD = 2


@pytest.mark.parametrize(("again", "good"), [(True, False), (Verdict.AGAIN, Verdict.GOOD)])
def test_labels_need_not_be_text(mode, again, good):
    def route(state):
        return good if len(state["trail"]) == 2 else again

    builder = spin(mode, Budget(), 0, route, done=good, path_map={again: "work", good: END})
    assert figures(mode.invoke(builder.compile(), {}))[:3] == ("completed", None, 2)


@pytest.mark.parametrize(
    ("routing", "words"),
    [
        ({"done": "acept"}, "done names 'acept'.*'retry', 'accept'"),
        ({"done": "accept", "failed": ["rejct"]}, "failed names 'rejct'"),
        ({"done": "accept", "failed": "accept"}, "both done and failed"),
        ({"path_map": {"accept": END}}, "'retry' is missing from path_map"),
        ({"path_map": MAP, "on_exhausted": "qiut"}, "'qiut' is missing from path_map"),
        ({"on_exhausted": {"tokens": "stop"}}, "default"),
        ({"on_exhausted": {"token": "stop", "default": "stop"}}, "unknown reason 'token'"),
        ({"on_exhausted": stop_node()}, "name of a node"),
        ({"progress": "error"}, "function"),
    ],
)
def test_labels_are_checked_at_construction(routing, words):
    with pytest.raises((ValueError, TypeError), match=words):
        bounded_router(judge, TWICE, **routing)


def test_destinations_are_checked_at_compile(mode):
    with pytest.raises(ValueError, match="stpo"):
        tool_loop(mode, runaway(), TWICE, on_exhausted="stpo").add_edge(START, "llm").compile()


@pytest.mark.parametrize(
    ("label", "routing", "words"),
    [
        ("wrok", {}, "'wrok' names no node"),
        (None, {}, "None names no node"),
        (Send("wrok", {}), {}, "'wrok' names no node"),
        ("work", {"on_exhausted": "stpo"}, "'stpo' names no node"),
        ("again", {"path_map": {"work": "work"}}, "'again' is not among"),
        ([], {}, "empty list"),
    ],
)
def test_a_mistyped_label_is_loud_in_the_first_round(mode, label, routing, words):
    visits = []
    with pytest.raises(UsageError, match=words):
        mode.invoke(spin(mode, Budget(), 0, lambda s: visits.append(1) or label, **routing).compile(), {})
    assert visits == [1]


def test_an_outer_map_without_on_exhausted_is_loud(mode):
    router = bounded_router(judge, Budget(), done="accept", on_exhausted="stop")
    builder = with_stop(mode).add_conditional_edges("work", router, {"retry": "work", "accept": END})
    with pytest.raises(UsageError, match="'stop' is not among"):
        mode.invoke(builder.compile(), {})


def test_a_send_counts_as_its_node(mode):
    def route(state):
        return [Send("work", {}), Send("stop", {})]

    builder = with_stop(mode).add_node("quit", step("quit"))
    builder.add_conditional_edges("work", bounded_router(route, TWICE, done="stop", on_exhausted="quit"))
    assert sorted(mode.invoke(builder.compile(), {})["trail"]) == ["quit", "stop", "stop", "work", "work"]


def test_the_route_gets_what_langgraph_injects_and_its_own_schema(mode):
    class Narrow(TypedDict):
        trail: list[str]

    seen = []

    def route(state: Narrow, config: RunnableConfig, runtime: Runtime):
        seen.append((list(state), config["configurable"]["user"], runtime.context))
        return "work"

    graph = spin(mode, TWICE, 0, mode.node(route)).compile()
    result = mode.invoke(graph, {}, {"configurable": {"user": "u"}}, context="c")
    assert (seen, report(result).attempts) == ([(["trail"], "u", "c")] * 2, 2)


def test_a_runnable_can_be_the_route(mode):
    builder = spin(mode, TWICE, 0, RunnableLambda(judge), done="accept", path_map={"retry": "work", "accept": END})
    graph = builder.compile()
    assert (verdict(mode.invoke(graph, {})), edges(graph)) == (("limit_reached", "attempts"), {"work", END})


def test_a_router_on_start_sees_the_fresh_run(mode):
    builder = StateGraph(Trail).add_node("work", step("work", 5))
    builder.add_conditional_edges(START, bounded_router(lambda s: "work", Budget(deadline=0), on_exhausted=END))
    result = mode.invoke(builder.compile(), {})
    assert (result["trail"], verdict(result)) == ([], ("limit_reached", "deadline"))


@pytest.mark.parametrize("leads_back", [True, False])
def test_a_loop_left_by_another_way(mode, leads_back):
    builder = spin(mode, Budget(), 0, lambda state: "next").add_node("next", lambda state: None)
    if leads_back:
        builder.add_conditional_edges("next", lambda state: END, ["work", END])
    assert report(mode.invoke(builder.compile(), {})).outcome == "completed"


def test_a_forgotten_mixin_is_named(mode):
    builder = StateGraph(MessagesState).add_node("work", lambda state: None).add_edge(START, "work")
    builder.add_conditional_edges("work", bounded_router(mode.node(lambda state: "work"), TWICE))
    with pytest.raises(UsageError, match="BoundedState"):
        mode.invoke(builder.compile(), QUESTION)
    with pytest.raises(UsageError, match="BoundedState"):
        report({"messages": []})


def test_a_loop_needs_no_metered_node(mode):
    model = runaway()
    result = mode.invoke(looping(mode, model, Budget(tokens=250), meter=lambda node: node), QUESTION)
    assert (report(result).reason, report(result).nodes["llm"].tokens) == ("tokens", 200)
    assert model.calls == 2


def test_a_router_before_the_metered_node_is_not_refused(mode):
    builder = StateGraph(Trail).add_node("gate", lambda state: None).add_node("work", metered(step("work", 100)))
    builder.add_edge(START, "gate").add_edge("work", "gate")
    builder.add_conditional_edges("gate", bounded_router(lambda s: "work", Budget(tokens=250), on_exhausted=END))
    assert figures(mode.invoke(builder.compile(), {}))[1:4] == ("tokens", 3, 200)


@pytest.mark.parametrize("routing", [{"on_exhausted": END}, {"on_exhausted": {"steps": END, "default": "stop"}}])
def test_ending_on_a_pending_tool_call_is_refused_at_the_first(mode, routing):
    model = runaway()
    with pytest.raises(UsageError, match="stop_node"):
        mode.invoke(looping(mode, model, Budget(), **routing), QUESTION)
    assert model.calls == 1


def test_a_cached_source_is_refused_only_when_the_policy_is_in_force(mode):
    builder = tool_loop(mode, runaway(), TWICE, llm={"cache_policy": CachePolicy()}).add_edge(START, "llm")
    assert report(mode.invoke(builder.compile(), QUESTION)).attempts == 2
    with pytest.raises(UsageError, match="@cached"):
        mode.invoke(builder.compile(cache=InMemoryCache()), QUESTION)


def command_loop(mode, budget, model, **routing):
    def llm(state: State) -> Command[Literal["tools", "__end__"]]:
        reply = model.invoke(state["messages"])
        return Command(update={"messages": [reply]}, goto="tools" if reply.tool_calls else END)

    builder = StateGraph(State).add_node("work", bounded_command(budget, **routing)(mode.node(llm)))
    builder.add_node("tools", tool_node([weather])).add_node("stop", stop_node())
    return builder.add_edge(START, "work").add_edge("tools", "work")


@pytest.mark.parametrize(
    "budget", [Budget(attempts=3), Budget(tokens=250), Budget(tool_calls=1), Budget(repeats=2), Budget()]
)
def test_a_command_does_what_a_router_does(mode, budget):
    graph, config = (
        command_loop(mode, budget, runaway(), on_exhausted="stop").compile(),
        {"recursion_limit": 20},
    )
    result = mode.invoke(graph, QUESTION, config)
    assert figures(result) == figures(mode.invoke(looping(mode, runaway(), budget), QUESTION, config))
    assert is_valid(result["messages"])
    assert edges(graph) == {"tools", "stop", END}


def test_a_command_is_checked_as_a_router_is(mode):
    with pytest.raises(ValueError, match="'finsh'"):
        command_loop(mode, TWICE, runaway(), done="finsh")
    with pytest.raises(ValueError, match="stpo"):
        command_loop(mode, TWICE, runaway(), on_exhausted="stpo").compile()
    with pytest.raises(UsageError, match="stop_node"):
        mode.invoke(command_loop(mode, TWICE, runaway(), on_exhausted=END).compile(), QUESTION)


def test_a_commands_progress_sees_its_update(mode):
    node = mode.node(lambda state: Command(update={"trail": ["x"]}, goto="work"))
    seen = []
    bound = bounded_command(Budget(repeats=2), on_exhausted=END, progress=lambda s: seen.append(len(s["trail"])))
    result = mode.invoke(StateGraph(Trail).add_node("work", bound(node)).add_edge(START, "work").compile(), {})
    assert (seen, verdict(result)) == ([1, 2], ("limit_reached", "no_progress"))


def test_a_static_edge_that_goto_does_not_cancel_is_loud(mode):
    node = bounded_command(TWICE, on_exhausted=END)(mode.node(lambda state: Command(goto="next")))
    builder = StateGraph(Trail).add_node("work", node).add_node("next", step("next")).add_edge(START, "work")
    with pytest.raises(UsageError, match="static edge from 'work'"):
        mode.invoke(builder.add_edge("work", "next").add_edge("next", "work").compile(), {})


def test_handoffs_between_subgraphs_are_the_parents_loop(mode):
    def agent(other):
        node = mode.node(lambda state: step("", 10)(state) and Command(graph=Command.PARENT, goto=other))
        bound = bounded_command(Budget(attempts=3), on_exhausted="stop")
        return StateGraph(Trail).add_node("talk", bound(node)).add_edge(START, "talk").compile()

    builder = StateGraph(Trail).add_node("a", agent("b")).add_node("b", agent("a")).add_node("stop", step("stop"))
    result = mode.invoke(builder.add_edge(START, "a").compile(), {})
    assert (figures(result), result["trail"]) == (("limit_reached", "attempts", 5, 50, 0), ["stop"])


def test_a_handoff_to_a_parent_without_the_mixin_is_loud(mode):
    node = bounded_command(TWICE)(mode.node(lambda state: Command(graph=Command.PARENT, goto="a")))
    inner = StateGraph(State).add_node("talk", node).add_edge(START, "talk").compile()
    with pytest.raises(UsageError, match="BoundedState"):
        mode.invoke(StateGraph(MessagesState).add_node("a", inner).add_edge(START, "a").compile(), QUESTION)


def test_commands_that_declare_nothing_complete(mode):
    builder = StateGraph(Trail).add_edge(START, "a")
    for name, goto in (("a", "b"), ("b", END)):
        builder.add_node(name, bounded_command(TWICE)(mode.node(lambda state, goto=goto: Command(goto=goto))))
    assert verdict(mode.invoke(builder.compile(), {})) == ("completed", None)


@pytest.mark.parametrize(("label", "expected"), [("no", ("failed", "no")), ("again", ("limit_reached", "attempts"))])
def test_one_workers_verdict_outlasts_the_others_rounds(mode, label, expected):
    def work(job):
        if job["left"] is None:
            return Command(goto="no" if label == "no" else Send("work", job))
        return Command(goto=Send("work", {"left": job["left"] - 1}) if job["left"] else END)

    def budget(state):
        return Budget(attempts=1 if state["left"] is None else 9)

    builder = StateGraph(Trail).add_node("no", step("no"))
    builder.add_node("work", bounded_command(budget, failed="no", on_exhausted=END)(mode.node(work)))
    builder.add_conditional_edges(START, lambda state: [Send("work", {"left": left}) for left in (None, 2)])
    assert verdict(mode.invoke(builder.compile(), {})) == expected


def test_a_route_that_raised_does_not_resume_into_success(mode):
    graph, config = spin(mode, TWICE, 0, lambda state: state["missing"]).compile(InMemorySaver()), thread()
    with pytest.raises(KeyError):
        mode.invoke(graph, {}, config)
    assert report(mode.invoke(graph, None, config)).detail == "KeyError in the router after work"


def test_content_returned_as_a_label_is_not_shown(mode):
    with pytest.raises(UsageError, match="names no node") as caught:
        mode.invoke(spin(mode, TWICE, 0, lambda state: "card 4111 1111").compile(), {})
    assert "4111" not in str(caught.value)


@pytest.mark.parametrize("sources", [["next"], "next"])
def test_a_loop_is_open_while_a_deferred_node_waits(mode, sources):
    builder = spin(mode, Budget(), 0, lambda state: "next").add_node("next", step("next"))
    builder.add_node("join", step("join"), defer=True).add_edge(sources, "join").add_edge("join", "work")
    graph, config = builder.compile(InMemorySaver(), interrupt_before=["join"]), thread()
    assert verdict(mode.invoke(graph, {}, config)) == verdict(graph.get_state(config)) == ("running", None)


def test_a_join_that_waits_for_the_router_is_no_way_past_it(mode):
    builder = spin(mode, TWICE, 0, lambda state: "b").add_node("a", step("a")).add_node("b", step("b"))
    graph = builder.add_edge("work", "a").add_edge(["a", "b"], "work").compile()
    assert verdict(mode.invoke(graph, {})) == ("limit_reached", "attempts")


def test_a_router_looks_like_its_route_and_is_traced_as_it(mode):
    def route(state):
        """Asks the config."""
        return get_config()["configurable"]["label"]

    class Spans(BaseCallbackHandler):
        def on_chain_start(self, serialized, inputs, **kwargs):
            names.append(kwargs["name"])

    names, router = [], bounded_router(mode.node(route), TWICE, on_exhausted=END)
    assert (router.__name__, router.__doc__) == ("route", "Asks the config.")
    assert inspect.signature(router) == inspect.signature(route)
    graph = chain(mode, "work").add_conditional_edges("work", router).compile()
    for callbacks in ([], [Spans()]):
        result = mode.invoke(graph, {}, {"configurable": {"label": "work"}, "callbacks": callbacks})
        assert report(result).attempts == 2
    assert names.count("route") == 2


def test_a_router_can_be_called_by_another():
    router = bounded_router(lambda state: "work", TWICE, on_exhausted=END)
    builder = StateGraph(Trail).add_node("work", step("work")).add_edge(START, "work")
    assert report(builder.add_conditional_edges("work", lambda state: router(state)).compile().invoke({})).attempts == 2
