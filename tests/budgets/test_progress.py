"""`repeats` and `progress`."""

import itertools
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage
from langchain_core.messages.content import create_text_block
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver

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
def test_cycles_of_up_to_five_rounds(mode, form, length):
    model = cycling(*(tool_call("weather", city=f"city {n}") for n in range(length)))
    assert ending(mode, form(mode, model, BUDGET)) == (("no_progress", 3 * length) if length <= 5 else ("attempts", 24))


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
