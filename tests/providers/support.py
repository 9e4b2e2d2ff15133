"""The ways in which a graph can be run, which decide how its model's replies arrive."""

import asyncio

import pytest

from langgraph_bounded import with_budget

from ..any_graph.support import plain_tool_loop
from ..support.loops import as_agent, as_graph, weather


def as_wrapped(mode, model, budget, tools=(weather,), checkpointer=None):
    """The same loop with nothing of the library in it, under `with_budget`."""
    return with_budget(plain_tool_loop(mode, model.bind_tools(tools), tools, checkpointer), budget)


FORMS = {"graph": as_graph, "agent": as_agent, "wrapped": as_wrapped}
all_forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
# `with_budget` has no `wrap_up` and no `ask`.
both_forms = pytest.mark.parametrize("form", [as_graph, as_agent], ids=["graph", "agent"])
# A reply comes whole, as chunks that LangChain adds up, or as the events of its newer protocol.
DELIVERIES = ["whole", "chunks", "events"]


def run(mode, delivery, graph, *args):
    """The last state of one run."""
    if delivery == "whole":
        return mode.invoke(graph, *args)
    if delivery == "chunks":
        parts = mode.stream(graph, *args, stream_mode=["messages", "values"])
        return [part for kind, part in parts if kind == "values"][-1]
    if not mode.is_async:
        return graph.stream_events(*args, version="v3").output

    async def output():
        return await (await graph.astream_events(*args, version="v3")).output()

    return asyncio.run(output())


# LangGraph has deprecated the way to its newer protocol, and Google's SDK subclasses what aiohttp asks it not to.
known_warnings = pytest.mark.filterwarnings(
    'ignore:`a?stream_events\\(version="v3"\\)` is deprecated',
    "ignore:Inheritance class AiohttpClientSession",
    # Bedrock's client says so when it sends a wrap-up's tool calls as text.
    "ignore:Tool messages were passed without toolConfig",
)
