"""Unfinished replies, growing prompts and abandoned turns under `with_budget`."""

import operator
from typing import Annotated

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from pydantic import BaseModel
from typing_extensions import TypedDict

from langgraph_bounded import Budget, report, watch_calls, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, HALF_PARSED, QUESTION, is_valid, model_node, thread, verdict, weather
from .support import assert_closed, plain_tool_loop, react_agent


def by_own_node(mode, model, tools):
    def act(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage(tools[0].func(**call["args"]), tool_call_id=call["id"]) for call in calls]}

    builder = StateGraph(MessagesState).add_node("llm", model_node(mode, model)).add_node("tools", mode.node(act))
    return (
        builder.add_edge(START, "llm").add_edge("tools", "llm").add_conditional_edges("llm", tools_condition).compile()
    )


@pytest.fixture(
    params=[
        lambda mode, model, tools: create_agent(model, tools),
        lambda mode, model, tools: react_agent(model, tools),
        plain_tool_loop,
        by_own_node,
    ],
    ids=["agent", "react", "tool node", "own node"],
)
def run(request, mode):
    def run(script, tools=(weather,), budget=None, **options):
        graph = request.param(mode, ScriptedModel(script), list(tools))
        return mode.invoke(with_budget(graph, budget or Budget(), **options), QUESTION)

    return run


def ending_on(reason, reply=None):
    return (reply or AIMessage("")).model_copy(update={"response_metadata": {"finish_reason": reason}})


def test_no_call_of_a_cut_off_reply_runs(run):
    paid = []

    @tool
    def refund(amount: int) -> str:
        """Refund."""
        paid.append(amount)
        return "Paid."

    result = run(
        [ending_on("length", tool_call("refund", amount=12)), tool_call("refund", amount=1250), "Done."], [refund]
    )
    assert (paid, verdict(result), report(result).tool_calls) == ([1250], ("completed", None), 1)
    assert is_valid(result["messages"])
    assert "cut off" in result["messages"][2].text


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (ending_on("content_filter"), ("failed", "no_answer", "filtered: content_filter")),
        (ending_on("length"), ("failed", "no_answer", "length")),
        (
            AIMessage("", invalid_tool_calls=HALF_PARSED.invalid_tool_calls),
            ("failed", "no_answer", "malformed: invalid_tool_calls"),
        ),
        (ending_on("length", AIMessage("It will")), ("limit_reached", "length", None)),
        (ending_on("stop"), ("completed", None, None)),
    ],
)
def test_the_ending_is_honest(run, reply, expected):
    result = run([ASK, reply])
    found = report(result)
    assert ((found.outcome, found.reason, found.detail), is_valid(result["messages"])) == (expected, True)


def test_a_call_that_did_not_parse_is_answered_beside_the_others(mode):
    graph = with_budget(plain_tool_loop(mode, ScriptedModel([HALF_PARSED, "Rain."])), Budget())
    result = mode.invoke(graph, QUESTION)
    assert (verdict(result), is_valid(result["messages"])) == (("completed", None), True)


def test_a_huge_result_is_not_sent(run):
    dump = tool("weather", description="Dumps.")(lambda city: "x" * 1_600_000)
    result = run([ASK, "Read."], [dump], Budget(tokens=20_000))
    assert (report(result).tokens, report(result).detail) == (100, "prompt")
    assert_closed(result["messages"], "tokens")


def test_a_poll_is_passed_over(run):
    script, budget = [*[ASK] * 5, "Done."], Budget(repeats=3)
    assert verdict(run(script, budget=budget))[1] == "no_progress"
    assert verdict(run(script, budget=budget, progress=watch_calls(ignore_tools="weather"))) == ("completed", None)


class City(BaseModel):
    name: str


def test_an_agent_without_what_was_asked_for_has_no_answer(mode):
    direct = weather.model_copy(update={"return_direct": True})
    for bare, detail in (
        (
            create_agent(ScriptedModel(["Oslo."]), [weather], response_format=ToolStrategy(City)),
            "no structured response",
        ),
        (create_agent(ScriptedModel([tool_call("weather")]), [direct]), "error in weather"),
    ):
        found = report(mode.invoke(with_budget(bare, Budget()), QUESTION))
        assert (found.outcome, found.reason, found.detail) == ("failed", "no_answer", detail)


class Appending(TypedDict):
    messages: Annotated[list, operator.add]


@pytest.mark.parametrize("state", [MessagesState, Appending])
def test_the_calls_of_an_abandoned_turn_are_answered(mode, state):
    prompts, config = [], thread()
    model = ScriptedModel(lambda messages: prompts.append(messages) or (ASK if len(prompts) == 1 else "Fine."))
    graph = with_budget(plain_tool_loop(mode, model, checkpointer=InMemorySaver(), state=state), Budget())
    mode.invoke(graph, {"messages": [HumanMessage("One.")]}, config, interrupt_before=["tools"])
    result = mode.invoke(graph, {"messages": [HumanMessage("Two.")]}, config)
    assert [message.type for message in result["messages"]] == ["human", "ai", "tool", "human", "ai"]
    assert is_valid(prompts[1])
    assert result["messages"][2].text.startswith("Result unknown")
