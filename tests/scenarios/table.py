"""One scenario, run under every front end. A documented difference between them is a column of its row."""

from collections.abc import Callable
from dataclasses import astuple, dataclass, field
from itertools import cycle, islice
from typing import NamedTuple

import pytest
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from langgraph_bounded import Budget, bounded_router, report, stop_node, tool_node, with_budget
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import QUESTION, State, is_valid, model_node, thread


def routed(make_tool_node):
    def build(mode, model, tools, budget, **options):
        builder = StateGraph(State).add_node("model", model_node(mode, model)).add_node("stop", stop_node())
        builder.add_node("tools", make_tool_node(tools)).add_edge(START, "model").add_edge("tools", "model")
        router = bounded_router(tools_condition, budget, on_exhausted="stop", **options)
        return builder.add_conditional_edges("model", router).compile(InMemorySaver())

    return build


def middleware(mode, model, tools, budget, **options):
    return create_agent(model, tools, middleware=[BoundedMiddleware(budget, **options)], checkpointer=InMemorySaver())


def wrapped(mode, model, tools, budget, **options):
    return with_budget(create_agent(model, tools, checkpointer=InMemorySaver()), budget, **options)


FRONT_ENDS = {
    "router": routed(tool_node),
    "stock_router": routed(ToolNode),
    "middleware": middleware,
    "wrapped": wrapped,
}


class Ends(NamedTuple):
    """How a run ended, and what really happened in it."""

    reason: str | None
    model_calls: int
    tools_run: int


class World:
    """What a scenario's tools can use. `ran` has the name of each one that really ran."""

    def __init__(self, mode, advance):
        self.mode, self.advance, self.ran = mode, advance, []

    def tool(self, function, name="weather", **options):
        """A tool of `function(city)`, that notes each of its runs."""

        def run(city: str = ""):
            self.ran.append(name)
            return function(city)

        return StructuredTool.from_function(run, name=name, description="Look it up.", **options)


@dataclass
class Row:
    """`ends` holds for each front end that is not in `but`. There, an exception's class says that the run raises it."""

    name: str
    budget: Budget
    script: list | Callable
    ends: Ends
    tools: Callable = lambda world: [world.tool(lambda city: "unavailable")]
    but: dict = field(default_factory=dict)
    detail: str | None = None
    counted: int | None = None
    """The report's `tool_calls`, where that is not the number of tools that ran."""
    options: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)
    model: Callable = ScriptedModel
    by_tool: dict | None = None
    """The report's `tools`: each one's calls, errors and refused calls."""


def every(rows):
    """Parametrizes a test with each row under each front end."""
    cases = [pytest.param(row, name, id=f"{row.name}-{name}") for row in rows for name in FRONT_ENDS]
    return pytest.mark.parametrize(("row", "front_end"), cases)


def every_in_turn(rows):
    """As `every`, but a row is sync under half of the front ends and async under the others."""
    cases = [
        pytest.param(row, name, mode, id=f"{row.name}-{name}-{mode}")
        for number, row in enumerate(rows)
        for name, mode in zip(FRONT_ENDS, islice(cycle(["sync", "async", "async", "sync"]), number, None), strict=False)
    ]
    return pytest.mark.parametrize(("row", "front_end", "mode"), cases, indirect=["mode"])


def check(row, front_end, mode, advance):
    world, model = World(mode, advance), row.model(row.script)
    expected = row.but.get(front_end, row.ends)

    def run():
        graph = FRONT_ENDS[front_end](mode, model, row.tools(world), row.budget, **row.options)
        return mode.invoke(graph, QUESTION, thread(**row.config))

    if isinstance(expected, type):
        with pytest.raises(expected):
            run()
        return None
    ended = report(result := run())
    assert Ends(ended.reason, model.calls, len(world.ran)) == expected
    assert ended.tool_calls == (len(world.ran) if row.counted is None else row.counted)
    assert ended.tokens >= model.tokens_served
    assert row.detail is None or row.detail in ended.detail
    assert row.by_tool in (None, {name: astuple(tool) for name, tool in ended.tools.items()})
    assert is_valid(result["messages"])
    return result
