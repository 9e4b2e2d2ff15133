"""The codes that are about labels, state and caching. Each fault is also shown by a run."""

import functools
from dataclasses import dataclass
from typing import Literal

import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.graph import END, MessagesState
from langgraph.prebuilt import tools_condition
from langgraph.types import CachePolicy, Command, Send

from langgraph_bounded import (
    BoundedDataclassState,
    BoundedPydanticState,
    Budget,
    UsageError,
    bounded_command,
    bounded_router,
    cached,
    check_graph,
    failure_handler,
    metered,
    report,
    stop_node,
    tool_node,
)

from .graphs import BUDGET, both, bounded, build, found, idle, route

TOKENS = Budget(attempts=3, tokens=1000)
ENDS = {"again": "a", "ok": END}


def undeclared(state):
    return "again"


def run(mode, builder, **options):
    return mode.invoke(builder.compile(**options), {"messages": []})


UNKNOWN_LABELS = {
    "a label missing from the map": (lambda: build("a", a=(route("stop", "ok"), {"ok": END})), "'stop'"),
    "END missing from the map": (lambda: build("a tools", a=(tools_condition, ["tools"])), "'__end__'"),
    "a label that names no node": (lambda: build("a", a=route("tols", END)), "'tols' names no node"),
    "a map that names no node": (lambda: build("a", a=(undeclared, {"again": "b"})), "'b' names no node"),
    "on_exhausted names no node": (lambda: build("a", a=bounded("a", END, on_exhausted="stp")), "'stp'"),
    "on_exhausted missing from the map": (
        lambda: build("a stop", a=(bounded_router(undeclared, BUDGET, done="ok", on_exhausted="stop"), ENDS)),
        "'stop' is not among",
    ),
    "a misspelt exit": (
        lambda: build("a", a=(bounded_router(undeclared, BUDGET, done="ok", failed="bad"), ENDS)),
        "'bad'",
    ),
    "an own map that names no node": (
        lambda: build("a", a=bounded("again", "ok", done="ok", path_map={"again": "b", "ok": END})),
        "'b' names no node",
    ),
    "two maps that differ": (
        lambda: build("a b>a", a=(bounded("again", "ok", done="ok", path_map=ENDS), ENDS | {"again": "b"})),
        "'a' is not among",
    ),
    "a handler's goto": (
        lambda: build("a", nodes={"a": {"error_handler": failure_handler(goto="b")}}),
        "'b'",
    ),
    "destinations": (lambda: build("a", nodes={"a": {"destinations": ("b",)}}), "'b'"),
    "a static edge": (lambda: build("a").add_edge("a", "b"), "'b'"),
}


@pytest.mark.parametrize("case", UNKNOWN_LABELS)
def test_unknown_label(case):
    make, words = UNKNOWN_LABELS[case]
    assert found(make()) == [("unknown-label", "a")]
    assert words in check_graph(make())[0].message


def test_an_edge_from_no_node():
    assert found(build("a").add_edge("typo", "a")) == [("unknown-label", "typo")]


@pytest.mark.parametrize(("own", "outer"), [(ENDS, None), (None, ENDS), (ENDS, ENDS), (ENDS, ["a", END])])
@pytest.mark.parametrize("choose", [undeclared, route("again", "ok")])
def test_a_map_may_be_given_to_either_or_both(own, outer, choose, mode):
    router = bounded_router(choose, BUDGET, done="ok", on_exhausted="ok", path_map=own)
    builder = build("a", a=(router, outer))
    assert both(builder) == []
    assert report(run(mode, builder)).reason == "attempts"


def test_labels_need_not_be_text():
    router = bounded_router(lambda state: False, BUDGET, done=True, path_map={True: END, False: "a"})
    assert both(build("a", a=router)) == []


def test_sends_are_declared_by_a_list_of_nodes(mode):
    router = bounded_router(lambda state: [Send("b", {})] * 2, BUDGET, on_exhausted=END)
    builder = build("a b>a", a=(router, ["b", END]))
    assert both(builder) == []
    assert report(run(mode, builder)).attempts == 3


def test_unnamed_exit(mode):
    builder = build("a publish", a=bounded("publish", "a", END))
    assert both(builder) == [("unnamed-exit", "a")]
    assert "'publish' cannot lead back" in check_graph(builder)[0].message
    assert report(run(mode, builder)).outcome == "completed"
    assert both(build("a", a=bounded("again", "ok", path_map=ENDS))) == [("unnamed-exit", "a")]


@pytest.mark.parametrize("named", ["done", "failed", "on_exhausted"])
def test_a_named_exit(named):
    assert both(build("a publish", a=bounded("a", "publish", **{named: "publish"}))) == []


def test_a_label_is_not_judged_past_unknown_routes():
    assert both(build("a b", a=bounded("b", END), b=undeclared)) == [("unknown-routes", "b")]


@pytest.mark.parametrize(
    "options",
    [
        {"a": bounded("a", END)},
        {"nodes": {"a": metered(idle)}},
        {"nodes": {"a": stop_node()}},
        {"nodes": {"a": tool_node([])}},
    ],
)
def test_missing_state(options, mode):
    builder = build("a", MessagesState, **options)
    assert both(builder) == [("missing-state", "a")]
    assert "BoundedState" in check_graph(builder)[0].message
    with pytest.raises(UsageError, match="BoundedState"):
        run(mode, builder)


def test_missing_state_is_one_problem_for_a_graph():
    nodes = {"a": metered(idle), "stop": stop_node()}
    builder = build("a>b stop", MessagesState, nodes, b=bounded("a", END, on_exhausted="stop"))
    assert both(builder) == [("missing-state", "a", "b", "stop")]


class Model(BoundedPydanticState):
    count: int = 0


@dataclass
class Data(BoundedDataclassState):
    count: int = 0


@pytest.mark.parametrize("state", [Model, Data])
def test_any_mixin_will_do(state):
    assert both(build("a", state, a=bounded("a", END))) == []


def test_cached_router(mode):
    def graph(node, policy=None):
        return build("a b>a", nodes={node: {"cache_policy": policy}}, a=bounded("b", END, on_exhausted=END))

    assert both(graph("a", CachePolicy()), cache=InMemoryCache()) == [("cached-router", "a")]
    by_default = graph("a").set_node_defaults(cache_policy=CachePolicy())
    assert both(by_default, cache=InMemoryCache()) == [("cached-router", "a")]
    with pytest.raises(UsageError, match="@cached"):
        run(mode, by_default, cache=InMemoryCache())

    assert found(graph("a", CachePolicy()).compile()) == []
    assert report(run(mode, graph("a", CachePolicy()))).attempts == 3
    assert both(graph("b", CachePolicy()), cache=InMemoryCache()) == []
    assert both(build("a", nodes={"a": cached("messages")(idle)}, a=bounded("a", END))) == []


def test_a_loop_with_a_token_limit_needs_no_metered_node():
    assert both(build("a b>a", a=bounded("b", END, budget=TOKENS))) == []


def test_a_graph_that_a_metered_node_runs_needs_no_tally_for_its_own_metered_nodes(mode):
    inner = build("x", MessagesState, nodes={"x": metered(idle)}).compile()
    builder = build("a", nodes={"a": metered(lambda state: inner.invoke(state))})
    assert (both(builder), run(mode, builder)["messages"]) == ([], [])


def test_a_budget_function_is_not_called():
    assert both(build("a", a=bounded("a", END, budget=lambda state: 1 / 0))) == []


def hinted(state) -> Command:
    raise NotImplementedError


def unhinted(state):
    return Command(goto="b")


def hinted_as_text(state: "NotDefined") -> "Command[NotDefined]":  # noqa: F821
    raise NotImplementedError


@pytest.mark.parametrize(
    "options",
    [
        {"a": undeclared},
        {"a": bounded_router(undeclared, BUDGET)},
        {"nodes": {"a": hinted}},
        {"nodes": {"a": unhinted}},
        {"nodes": {"a": hinted_as_text}},
        {"nodes": {"a": metered(unhinted)}},
        {"nodes": {"a": bounded_command(BUDGET)(idle)}},
        {"nodes": {"a": {"error_handler": hinted}}},
    ],
)
def test_unknown_routes(options):
    builder = build("a b", **options)
    assert both(builder) == [("unknown-routes", "a")]
    assert "Literal[...]" in check_graph(builder)[0].message


def only_updates(state) -> Command:
    return Command(update={})


def beside_a_local_class(state: "NotDefined") -> "Command[Literal['b']] | None":  # noqa: F821
    return Command(goto="b")


def several(state) -> list[Command[Literal["b"]]]:
    return [Command(goto="b")]


@pytest.mark.parametrize(
    "node", [{"action": hinted, "destinations": ("b",)}, {"action": unhinted, "destinations": {"b": "on"}}]
)
def test_destinations_declare_a_command(node):
    assert both(build("a b", nodes={"a": node})) == []


@pytest.mark.parametrize("node", [beside_a_local_class, several, functools.partial(several)])
def test_a_hint_is_read_where_langgraph_does_not(node):
    assert both(build("a b", nodes={"a": node})) == []
    assert both(build("a b>a", nodes={"a": node})) == [("unbounded-loop", "a", "b")]


def test_a_last_node_and_a_command_that_only_updates():
    assert both(build("a>b", nodes={"a": only_updates})) == []
