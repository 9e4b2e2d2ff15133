"""What `check_graph` takes: builders, subgraphs, agents, and findings to accept."""

import dataclasses
import runpy
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ToolCallLimitMiddleware,
    after_agent,
)
from langchain_core.runnables import RunnableLambda
from langgraph.cache.memory import InMemoryCache
from langgraph.func import entrypoint
from langgraph.graph import END, MessagesState
from langgraph.types import CachePolicy, Command

from benchmarks import check as benchmark
from langgraph_bounded import Budget, bounded_command, check_graph, failure_handler, metered, report
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel

from .graphs import BUDGET, both, bounded, build, found, idle, route

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
ENDLESS = build("x>y>x").compile()


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_every_example_checks_clean(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(path.parent)
    assert check_graph(runpy.run_path(str(path))["graph"]) == []


def test_it_runs_nothing_and_changes_nothing():
    calls = []
    builder = build("a b>a", nodes={"a": calls.append}, a=(lambda state: calls.append(state), ["b", END]))
    builder.set_node_defaults(error_handler=failure_handler(goto=END), cache_policy=CachePolicy())

    def contents():
        return repr((builder.nodes, builder.edges, builder.branches, builder.channels, builder.compiled))

    before = contents()
    assert found(builder) == [("unbounded-loop", "a", "b")]
    assert (calls, contents()) == ([], before)


def test_a_problem_is_plain_data():
    [problem] = check_graph(ENDLESS.with_retry())
    assert dataclasses.asdict(problem) == {
        "code": "unbounded-loop",
        "nodes": ("x", "y"),
        "message": problem.message,
    }
    assert str(problem) == f"unbounded-loop: {problem.message}"


@pytest.mark.parametrize(("given", "words"), [(None, "not NoneType"), ("a.py", "not str"), (build, "call it")])
def test_anything_else_is_refused(given, words):
    with pytest.raises(TypeError, match=words):
        check_graph(given)


def calls_it(state):
    return ENDLESS.invoke(state)


class Holder:
    def __init__(self):
        self.graph = ENDLESS

    @property
    def costly(self):
        raise AssertionError("The check ran a property")

    def node(self, state):
        return self.graph.invoke(state) or self.costly


@pytest.mark.parametrize(
    "node",
    [
        ENDLESS,
        ENDLESS.with_config(tags=["t"]),
        ENDLESS.with_retry(),
        RunnableLambda(idle) | ENDLESS,
        RunnableLambda(ENDLESS.invoke),
        metered(ENDLESS),
        calls_it,
        metered(calls_it),
        lambda state: calls_it(state),
        Holder().node,
        build("x>y>x").compile(checkpointer=False),
    ],
)
def test_it_looks_into_subgraphs(node):
    builder = build("sub", nodes={"sub": node})
    assert both(builder) == [("unbounded-loop", "sub/x", "sub/y")]
    assert check_graph(builder)[0].message.startswith("In the subgraph 'sub': ")


def test_nested_shared_and_self_naming_graphs():
    inner = build("one>two", nodes={"one": ENDLESS, "two": ENDLESS}).compile()
    outer = build("sub>again", nodes={"sub": inner, "again": lambda state: outer.invoke(state)}).compile()
    assert found(outer) == [("unbounded-loop", "sub/one/x", "sub/one/y")]


def test_the_functional_api_is_searched_for_graphs():
    @entrypoint()
    def flow(state):
        return ENDLESS.invoke(state)

    assert found(flow) == [("unbounded-loop", "flow/x", "flow/y")]


def test_a_subgraph_does_not_use_its_parents_cache(mode):
    inner = build("a", nodes={"a": {"cache_policy": CachePolicy()}}, a=bounded("a", END, on_exhausted=END))
    graph = build("sub", nodes={"sub": inner.compile()}).compile(cache=InMemoryCache())
    assert found(graph) == []
    assert report(mode.invoke(graph, {"messages": []})).attempts == 3


def test_a_metered_caller_lends_its_run_to_metered_nodes(mode):
    inner = build("a", MessagesState, {"a": metered(idle)}).compile()
    assert both(build("sub", nodes={"sub": inner})) == [("missing-state", "sub/a")]
    builder = build("sub", nodes={"sub": metered(inner)})
    assert both(builder) == []
    assert report(mode.invoke(builder.compile(), {"messages": []})).outcome == "completed"


def hand_over(state):
    return Command(goto="b", graph=Command.PARENT)


def team(node, **options):
    inner = build("inner", nodes={"inner": node}).compile()
    return build("a b>a", nodes={"a": {"action": inner, **options}})


def test_a_bounded_command_holds_its_parents_loop(mode):
    held = bounded_command(BUDGET, on_exhausted=END)(hand_over)
    assert both(team(held, destinations=("b",))) == []
    assert report(mode.invoke(team(held, destinations=("b",)).compile(), {"messages": []})).attempts == 3
    assert both(team(hand_over, destinations=("b",))) == [("unbounded-loop", "a", "b")]
    assert both(team(hand_over)) == both(team(held)) == [("unknown-routes", "a")]
    misspelt = bounded_command(BUDGET, on_exhausted="stp")(hand_over)
    assert both(team(misspelt, destinations=("b",))) == [("unknown-label", "a")]


def search(query: str) -> str:
    """Search."""
    return "nothing"


@after_agent(can_jump_to=["model"])
def review(state, runtime):
    return None


def others():
    return [
        ModelCallLimitMiddleware(run_limit=3),
        ToolCallLimitMiddleware(run_limit=3),
        HumanInTheLoopMiddleware({"search": True}),
        review,
    ]


@pytest.mark.parametrize("middleware", [list, others])
def test_agents(middleware):
    model = ScriptedModel(["Done."])
    plain = create_agent(model, [search], middleware=middleware())
    for graph in (plain, plain.builder, build("sub", nodes={"sub": plain})):
        [problem] = check_graph(graph)
        assert problem.code == "unbounded-loop"
        assert "BoundedMiddleware" in problem.message
    assert {"model", "tools"} <= set(check_graph(plain)[0].nodes)

    agent = create_agent(model, [search], middleware=[*middleware(), BoundedMiddleware(BUDGET)])
    assert check_graph(agent) == check_graph(agent.builder) == []
    assert both(build("a", nodes={"a": agent}, a=bounded("a", END, budget=Budget(tokens=9)))) == []
    assert both(build("a", nodes={"a": agent}, a=route("a", END))) == [("unbounded-loop", "a")]
    assert model.calls == 0


def test_an_agent_without_tools_has_no_loop():
    assert check_graph(create_agent(ScriptedModel(["Done."]))) == []


FAULTY = build("a>a b sub", nodes={"sub": ENDLESS}, b=lambda state: END)
OWN, ROUTES, INNER = ("unbounded-loop", "a"), ("unknown-routes", "b"), ("unbounded-loop", "sub/x", "sub/y")


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ((), [OWN, ROUTES, INNER]),
        ("unbounded-loop", [ROUTES]),
        ([" Unbounded_Loop "], [ROUTES]),
        (iter(["unbounded-loop", "unknown-routes"]), []),
        ({"unbounded-loop:a"}, [ROUTES, INNER]),
        (["unbounded-loop: sub/y"], [OWN, ROUTES]),
        (["unbounded-loop:sub"], [OWN, ROUTES]),
        (["unbounded-loop:su", "unknown-routes:a"], [OWN, ROUTES, INNER]),
    ],
)
def test_ignore(ignore, left):
    assert found(FAULTY, ignore=ignore) == left


@pytest.mark.parametrize(
    ("ignore", "error", "words"),
    [
        ("unbounded", ValueError, "unbounded-loop"),
        ("unnamed-exit:", ValueError, "name a node"),
        ([3], TypeError, "text"),
    ],
)
def test_a_bad_ignore_is_refused(ignore, error, words):
    with pytest.raises(error, match=words):
        check_graph(FAULTY, ignore=ignore)


def test_the_benchmark_runs(capsys):
    benchmark.main(sizes=(30, 60), repeats=1)
    assert capsys.readouterr().out.count("\n| ") == len(benchmark.SHAPES) + 1
