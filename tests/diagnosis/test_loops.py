"""`unbounded-loop` and `bypassed-router`."""

from typing import Literal

import pytest
from langgraph.errors import GraphRecursionError
from langgraph.graph import END
from langgraph.types import Command

from langgraph_bounded import (
    Budget,
    UsageError,
    bounded_command,
    check_graph,
    continue_node,
    failure_handler,
    report,
    stop_node,
)

from .graphs import BUDGET, both, bounded, build, route

LIMIT = {"recursion_limit": 60}


def broken(state):
    raise KeyError("broken")


def again(state) -> Command[Literal["a", "__end__"]]:
    return Command(goto="a")


def back_to_a(state) -> Command[Literal["a"]]:
    return Command(goto="a")


ENDLESS = {
    "static edges": (lambda: build("a>b>a"), "ab", "only static edges"),
    "a self loop": (lambda: build("a>a"), "a", "'a' -> 'a'"),
    "a plain router": (lambda: build("a b>a", a=route("b", END)), "ab", "router after 'a'"),
    "a plain command": (lambda: build("a", nodes={"a": again}), "a", "@bounded_command"),
    "an exit": (lambda: build("a b>a", a=bounded("b", "a", done="b", on_exhausted=END)), "ab", "by an exit"),
    "a failed exit": (lambda: build("a b>a", a=bounded("b", "a", END, failed="b")), "ab", "by an exit"),
    "on_exhausted": (lambda: build("a b>a", a=bounded("a", END, on_exhausted="b")), "ab", "by on_exhausted"),
    "a plain loop inside a bounded one": (
        lambda: build("a>b c", b=route("b", "c"), c=bounded("a", END)),
        "b",
        "router after 'b'",
    ),
    "a plain loop around a bounded one": (
        lambda: build("a b", a=bounded("b", "a", done="b"), b=route("a", END)),
        "ab",
        "by an exit",
    ),
    "a handler that skips the router": (
        lambda: build("a", nodes={"a": {"action": broken, "error_handler": back_to_a}}, a=bounded("a", END)),
        "a",
        "error handler",
    ),
    "a failure_handler that skips the router": (
        lambda: build(
            "a>b",
            nodes={"b": {"action": broken, "error_handler": failure_handler(goto="a")}},
            b=bounded("a", END),
        ),
        "ab",
        "when 'b' fails",
    ),
    "a default handler": (
        lambda: build("a", nodes={"a": broken}).set_node_defaults(error_handler=back_to_a),
        "a",
        "error handler",
    ),
    "on_exhausted of a stopped run": (
        lambda: build(
            "b a",
            nodes={"b": {"action": broken, "error_handler": failure_handler(goto="a")}},
            a=bounded("a", END, on_exhausted="b"),
        ),
        "ba",
        "error handler",
    ),
}


@pytest.mark.parametrize("case", ENDLESS)
def test_a_cycle_that_never_ends_is_reported(case, mode):
    make, nodes, fix = ENDLESS[case]
    assert both(make()) == [("unbounded-loop", *nodes)]
    assert fix in check_graph(make())[0].message
    with pytest.raises((GraphRecursionError, UsageError), match=r"Recursion limit|failed again"):
        mode.invoke(make().compile(), {"messages": []}, LIMIT)


SOUND = {
    "a line": lambda: build("a>b>c"),
    "a diamond": lambda: build("a>b>d a>c>d"),
    "a bounded router": lambda: build("a b>a", a=bounded("b", END, on_exhausted=END)),
    "a plain router in a bounded loop": lambda: build(
        "a b>c c", a=route("b", "c"), c=bounded("a", END, on_exhausted=END)
    ),
    "a bounded command": lambda: build("a", nodes={"a": bounded_command(BUDGET, on_exhausted=END)(again)}),
    "nested loops": lambda: build(
        "a b", a=bounded("a", "b", done="b", on_exhausted="b"), b=bounded("a", END, on_exhausted=END)
    ),
    "a static edge that leads away": lambda: build("a>log", a=bounded("a", END, on_exhausted=END)),
    "a join that fires once": lambda: build("s>a s>b c>a").add_edge(["a", "b"], "c"),
    "a join that waits for the router": lambda: build("c>a b", c=bounded(END, "b")).add_edge(["a", "b"], "c"),
    "a handler that leads to the router": lambda: build(
        "a b>a",
        nodes={"b": {"action": broken, "error_handler": back_to_a}},
        a=bounded("b", END, on_exhausted=END),
    ),
    "a failure after the exit": lambda: build(
        "a b",
        nodes={"b": {"action": broken, "error_handler": failure_handler(goto="a")}},
        a=bounded("b", "a", done="b", on_exhausted=END),
    ),
    "a default handler and a stop node": lambda: build(
        "a stop", nodes={"a": broken, "stop": stop_node()}, a=bounded("a", END, on_exhausted="stop")
    ).set_node_defaults(error_handler=failure_handler(goto="stop")),
}


@pytest.mark.parametrize("case", SOUND)
def test_a_near_miss_is_clean_and_ends(case, mode):
    assert both(SOUND[case]()) == []
    result = mode.invoke(SOUND[case]().compile(), {"messages": []}, LIMIT)
    assert report(result).reason != "steps"


def forked(edges, budget=BUDGET, **nodes):
    return build(f"a {edges}", nodes=nodes, a=bounded("f", END, budget=budget, on_exhausted=END))


@pytest.mark.parametrize(("edges", "deferred"), [("f>x>a f>y>z>a", ""), ("f>x>a f>y>a", "y"), ("f>x>a f>y>z>a", "f")])
def test_branches_that_come_back_out_of_step(edges, deferred, mode):
    builder = forked(edges, **{name: {"defer": True} for name in deferred})
    assert both(builder) == []
    assert report(mode.invoke(builder.compile(), {"messages": []}, LIMIT)).reason == "attempts"


@pytest.mark.parametrize(
    "make",
    [
        lambda: forked("f>x>a f>y>a"),
        lambda: forked("f>x>a f>y>z>a", a={"defer": True}),
        lambda: forked("f>x>m f>y>m n>a").add_conditional_edges("m", route("n", "a")),
        lambda: forked("f>x f>y>z").add_edge(["x", "z"], "a"),
        lambda: forked("f>x>m>a f>y>z>m", m={"defer": True}),
        lambda: forked("f>x>a f>y>z"),
    ],
)
def test_branches_that_come_back_together(make, mode):
    assert both(make()) == []
    assert report(mode.invoke(make().compile(), {"messages": []}, LIMIT)).attempts == 3


def interlocked(budget):
    """Each router's exit leads to the other's round, and either can restart the other's count."""
    return build(
        "a b c",
        a=bounded("b", "c", done="c", budget=budget, on_exhausted=END),
        b=route("a"),
        c=bounded("a", "b", done="b", on_exhausted=END),
    )


def test_loops_that_restart_each_other():
    assert both(interlocked(BUDGET)) == [("unbounded-loop", "a", "b", "c")]


def test_a_total_of_the_run_is_never_restarted():
    def graph(budget):
        # Every cycle takes a round at "a" or at "b", and each router's exit stays in the tangle.
        return (
            build(
                "a b",
                a=bounded("again", "on", done="on", budget=budget, path_map={"again": "a", "on": "b"}),
                b=bounded("a", "c", done="c", budget=budget),
            )
            .add_node("c", lambda state: {})
            .add_conditional_edges("c", bounded("a", "d", done="d", budget=budget))
        )

    def closed(budget):
        return graph(budget).add_node("d", lambda state: {}).add_edge("d", "b")

    assert both(closed(BUDGET)) == [("unbounded-loop", "a", "b", "c", "d")]
    assert both(closed(Budget(deadline=5))) == [("unbounded-loop", "b", "c", "d")]


def test_a_cycle_through_continue_node_waits_for_a_person():
    nodes = {"ask": continue_node(goto="b", otherwise="stop"), "stop": stop_node()}
    assert both(build("a b>a ask stop", nodes=nodes, a=bounded("b", END, on_exhausted="ask"))) == []


def test_a_tangle_is_reported_once_and_separate_loops_apart():
    names = "abcdefghijkl"
    everywhere = build(" ".join(names), **{name: route(*names, END) for name in names})
    assert both(everywhere) == [("unbounded-loop", *names)]
    assert "several cycles among 12 nodes" in check_graph(everywhere)[0].message
    assert sorted(both(build("a>b>a b>c>d>c"))) == [
        ("unbounded-loop", "a", "b"),
        ("unbounded-loop", "c", "d"),
    ]


def test_a_join_whose_nodes_all_run_again_is_a_cycle():
    assert both(build("c>a c>b").add_edge(["a", "b"], "c")) == [("unbounded-loop", "c", "a", "b")]


@pytest.mark.parametrize(
    "make",
    [
        lambda: build("a>b>a", a=bounded(END, "b")),
        lambda: build("a>a", a=bounded(END, "a")),
        lambda: build("a>b", a=bounded(END, "b"), b=route("a", END)),
        lambda: build("a>b a>c", a=bounded(END, "b")).add_edge(["b", "c"], "a"),
    ],
)
def test_a_static_edge_beside_a_bounded_router(make, mode):
    assert both(make()) == [("bypassed-router", "a")]
    assert "Remove that add_edge('a'" in check_graph(make())[0].message
    with pytest.raises(GraphRecursionError):
        mode.invoke(make().compile(), {"messages": []}, LIMIT)


def test_a_static_edge_beside_a_bounded_command():
    assert both(build("a>b>a", nodes={"a": bounded_command(BUDGET)(again)})) == [("bypassed-router", "a")]


def test_a_long_cycle_needs_no_recursion_and_has_a_short_message():
    names = [f"n{number}" for number in range(3000)]
    [problem] = check_graph(build(">".join([*names, "n0"])))
    assert problem.nodes == tuple(names)
    assert len(problem.message) < 300
