"""`repeats` and `progress`."""

import itertools
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

import numpy as np
import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.messages.content import create_text_block
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel

from langgraph_bounded import Budget, report
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import QUESTION, as_agent, as_graph, runaway, thread
from .shapes import spin

BUDGET = Budget(attempts=25, repeats=3)

both_forms = pytest.mark.parametrize("form", [as_graph, as_agent])


def cycling(*replies):
    script = itertools.cycle(replies)
    return ScriptedModel(lambda messages: next(script))


def ending(mode, graph, config=None):
    found = report(mode.invoke(graph, QUESTION, config))
    return found.reason, found.tool_calls


@both_forms
@pytest.mark.parametrize("length", range(1, 7))
def test_a_cycle_ends_after_three_times_or_six_rounds_of_nothing_new(mode, form, length):
    model = cycling(*(tool_call("weather", city=f"city {n}") for n in range(length)))
    assert ending(mode, form(mode, model, BUDGET)) == ("no_progress", min(3 * length, length + 6))


@both_forms
@pytest.mark.parametrize(
    ("results", "expected"), [(range(99), ("attempts", 24)), ([1, 1, 2, 2, *[3] * 9], ("no_progress", 7))]
)
def test_changing_results_are_progress(mode, form, results, expected):
    results = iter(results)
    poll = tool("weather", description="Polls.")(lambda city: next(results))
    assert ending(mode, form(mode, runaway(), BUDGET, [poll])) == expected


@both_forms
def test_the_order_of_parallel_calls_does_not_count(mode, form):
    a, b = (tool_call("weather", city=city).tool_calls for city in "ab")
    model = cycling(AIMessage("", tool_calls=a + b), AIMessage("", tool_calls=b + a))
    assert ending(mode, form(mode, model, BUDGET)) == ("no_progress", 6)


@both_forms
def test_an_earlier_turn_does_not_count(mode, form):
    graph, config = form(mode, runaway(), BUDGET, checkpointer=InMemorySaver()), thread()
    assert [ending(mode, graph, config) for _ in range(2)] == [("no_progress", 3)] * 2


@both_forms
def test_progress_replaces_what_is_watched(mode, form):
    numbers = itertools.count()
    model = ScriptedModel(lambda messages: tool_call("weather", city=f"Oslo, try {next(numbers)}"))

    def tools_asked(state):
        return [call["name"] for call in state["messages"][-1].tool_calls]

    assert ending(mode, form(mode, model, BUDGET, progress=tools_asked)) == ("no_progress", 2)


@pytest.mark.parametrize(
    "values",
    [
        [{"a": 1, "b": {2, 3}}, {"b": {3, 2}, "a": 1}],
        [ValueError("x"), ValueError("x")],
        [{(1, 2): 0, "a": 1}] * 2,
    ],
)
def test_equal_values_are_no_progress(mode, values):
    graph = spin(mode, Budget(repeats=2), progress=lambda state: values[len(state["trail"]) - 1]).compile()
    assert report(mode.invoke(graph, {})).reason == "no_progress"


@both_forms
@pytest.mark.parametrize("result", [lambda id: [create_text_block("unavailable")], lambda id: f"Rejected {id}"])
def test_a_new_id_in_a_result_is_not_progress(mode, form, result):
    @tool
    def weather(city: str, tool_call_id: Annotated[str, InjectedToolCallId]):
        """Look up the weather."""
        return result(tool_call_id)

    assert ending(mode, form(mode, runaway(), BUDGET, [weather])) == ("no_progress", 3)


def grid(n):
    array = np.zeros((40, 40))
    array[20, 20] = n
    return array


CHANGING = {
    "the middle of an array": grid,
    "an array in a dict": lambda n: {"weights": [grid(n)]},
    "a late decimal": lambda n: np.array([1 + n * 1e-12]),
    "a late decimal beside other numbers": lambda n: np.array([np.nan, -np.inf, 1e20, 1e-12 * n - 0.25]),
    "an image": lambda n: [HumanMessage([{"type": "image", "base64": f"AAA{n}", "mime_type": "image/png"}])],
    "an image's address": lambda n: [HumanMessage([{"type": "image_url", "image_url": {"url": f"data:,{n}"}}])],
    "a tool's screenshot": lambda n: ToolMessage([{"type": "image", "source": {"data": str(n)}}], tool_call_id="1"),
}


@pytest.mark.parametrize("value", CHANGING.values(), ids=CHANGING)
@pytest.mark.parametrize(("change", "reason"), [(1, "attempts"), (0, "no_progress")])
def test_a_change_that_text_does_not_show_is_progress(mode, value, change, reason):
    builder = spin(mode, Budget(attempts=5, repeats=2), progress=lambda state: value(change * len(state["trail"])))
    assert report(mode.invoke(builder.compile(), {})).reason == reason


@dataclass
class Point:
    x: int


class Draft(BaseModel):
    text: str


DIGESTS_OF_VERSION_0_1 = {
    "8c406736e6": {"b": [1, 2.5, None, True], "a": ("é", b"x"), "set": {3, 2}},
    "81b9f8f005": [Point(1), Draft(text="a"), datetime(2026, 1, 1, tzinfo=UTC), ValueError("x")],
    "0104dccaf6": [
        HumanMessage([{"type": "text", "text": "Hi."}]),
        AIMessage("", tool_calls=[{"name": "weather", "args": {"city": "Oslo"}, "id": "1"}]),
        ToolMessage("Dry.", tool_call_id="1"),
    ],
    "ea3e92749b": [np.arange(6).reshape(2, 3), np.array([0.5, 1.25]), np.int64(3)],
}


@pytest.mark.parametrize("digest", DIGESTS_OF_VERSION_0_1)
def test_the_stored_digests_stay_the_same(mode, digest):
    builder = spin(mode, Budget(repeats=2), progress=lambda state: DIGESTS_OF_VERSION_0_1[digest])
    assert mode.invoke(builder.compile(), {})["bounded_tally"]["loops"]["work"]["recent"] == [digest] * 2
