"""`stop_node`, `start_node` and `failure_handler` leave a history that a provider accepts."""

import operator
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode

from langgraph_bounded import (
    BoundedState,
    Budget,
    UsageError,
    bounded_router,
    failure_handler,
    metered,
    report,
    start_node,
    stop_node,
)
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import QUESTION, State, is_valid, looping, model_node, runaway, verdict

ONCE = Budget(attempts=1)


def asking(*ids, invalid=()):
    return AIMessage(
        "",
        tool_calls=[{"name": "weather", "args": {"city": "Oslo"}, "id": id} for id in ids],
        invalid_tool_calls=[{"name": "weather", "args": "{", "id": id, "error": None} for id in invalid],
    )


def answer(id):
    return ToolMessage("sunny", tool_call_id=id)


def outline(messages):
    return [f"{m.tool_call_id}: {m.text.split(':')[0]}" if m.type == "tool" else m.type for m in messages]


def test_each_pending_call_is_answered_once_and_the_last_message_says_why(mode):
    model = ScriptedModel([asking("a", "b", "b", invalid=["c"])])
    messages = mode.invoke(looping(mode, model, ONCE), QUESTION)["messages"]
    assert outline(messages) == ["human", "ai", "a: Not run", "b: Not run", "c: Not run", "ai"]
    assert {message.status for message in messages[2:5]} == {"error"}
    assert len(messages[1].tool_calls) == 3
    assert messages[-1].response_metadata["bounded"] == {"outcome": "limit_reached", "reason": "attempts"}


@pytest.mark.parametrize("message", ["Out after 1.", lambda spent: f"Out after {spent.attempts}."])
def test_a_notice_of_ones_own(mode, message):
    graph = looping(mode, runaway(), ONCE, stop=stop_node(message=message))
    assert mode.invoke(graph, QUESTION)["messages"][-1].text == "Out after 1."


@pytest.mark.parametrize(
    ("reply", "text", "tokens"),
    [
        ("Probably rain.", "Probably rain.", 200),
        (asking("z").model_copy(update={"content": "Rain."}), "Rain.", 200),
        (asking("z"), "Sorry.", 200),
        (ConnectionError(), "Sorry.", 100),
    ],
)
def test_a_last_answer_is_metered_and_never_leaves_a_call_open(mode, reply, text, tokens):
    prompts = []
    writer = ScriptedModel(lambda messages: prompts.append(messages) or reply)
    result = mode.invoke(looping(mode, runaway(), ONCE, stop=stop_node(model=writer, message="Sorry.")), QUESTION)
    last = result["messages"][-1]
    assert (last.text, last.response_metadata["bounded"]["reason"]) == (text, "attempts")
    assert (report(result).tokens, len(prompts)) == (tokens, 1)
    assert is_valid(prompts[0])
    assert is_valid(result["messages"])


def test_a_history_under_another_key(mode):
    class Chat(BoundedState):
        chat: Annotated[list, add_messages]

    builder = StateGraph(Chat).add_node("llm", mode.node(lambda state: {"chat": [asking("a", "b")]}))
    builder.add_node("stop", stop_node()).add_edge(START, "llm")
    builder.add_conditional_edges("llm", bounded_router(lambda s: "llm", Budget(tool_calls=1), on_exhausted="stop"))
    result = mode.invoke(builder.compile(), {})
    assert (outline(result["chat"]), report(result).reason) == (
        ["ai", "a: Not run", "b: Not run", "ai"],
        "tool_calls",
    )


HUMAN = "Hello?"


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([HUMAN, asking("a"), answer("a"), HUMAN], ["human", "ai", "a: sunny", "human"]),
        ([HUMAN, asking("a")], ["human", "ai", "a: Result unknown"]),
        ([asking("a", "b"), answer("b"), HUMAN], ["ai", "b: sunny", "a: Result unknown", "human"]),
        ([asking("a"), HUMAN, answer("a")], ["ai", "a: sunny", "human"]),
        ([asking(invalid=["a"]), HUMAN], ["ai", "a: Not run", "human"]),
        (
            [asking("a"), HUMAN, asking("a"), answer("a"), asking("b"), HUMAN],
            ["ai", "a: Result unknown", "human", "ai", "a: sunny", "ai", "b: Result unknown", "human"],
        ),
    ],
)
def test_start_node_answers_open_calls_in_their_place(mode, history, expected):
    graph = StateGraph(State).add_node("start", start_node()).add_edge(START, "start").compile()
    given = [HumanMessage(m) if isinstance(m, str) else m.model_copy() for m in history]
    messages = mode.invoke(graph, {"messages": given})["messages"]
    assert outline(messages) == expected
    assert mode.invoke(graph, {"messages": messages})["messages"] == messages


def failing_tools(mode, error, goto="stop"):
    @tool
    def weather(city: str) -> str:
        """Fails."""
        raise error

    builder = StateGraph(State).add_node("llm", metered(model_node(mode, runaway()))).add_node("stop", stop_node())
    builder.add_node("tools", ToolNode([weather]), error_handler=failure_handler(goto=goto))
    builder.add_conditional_edges("llm", bounded_router(lambda state: "tools", Budget(), on_exhausted="stop"))
    return builder.add_edge(START, "llm").add_edge("tools", "llm").compile()


def test_a_failure_is_recorded_without_its_text_and_its_calls_are_unknown(mode):
    result = mode.invoke(failing_tools(mode, KeyError("hunter2")), QUESTION)
    assert (verdict(result), report(result).detail) == (("failed", "error"), "KeyError in tools")
    assert result["messages"][-2].text.startswith("Result unknown")
    assert result["messages"][-1].response_metadata["bounded"] == {"outcome": "failed", "reason": "error"}
    assert "hunter2" not in str(result)


def test_a_handler_that_leads_back_into_the_loop_ends_at_its_router(mode):
    assert report(mode.invoke(failing_tools(mode, KeyError(), "llm"), QUESTION)).attempts == 2


@pytest.mark.parametrize(("error", "goto"), [(UsageError("stpo"), END), (KeyError(), "stpo")])
def test_a_handler_does_not_hide_a_wiring_mistake(mode, error, goto):
    with pytest.raises(UsageError, match="stpo"):
        mode.invoke(failing_tools(mode, error, goto), QUESTION)


def test_a_handler_that_leads_back_to_the_failing_node_is_loud(mode):
    with pytest.raises(UsageError, match="retry_policy"):
        mode.invoke(failing_tools(mode, KeyError(), "tools"), QUESTION)


def test_a_second_history_beside_messages(mode):
    class Two(State):
        research: Annotated[list, add_messages]

    builder = StateGraph(Two).add_node("llm", mode.node(lambda state: {"research": [asking("a", "b")]}))
    builder.add_node("stop", stop_node()).add_edge(START, "llm")
    builder.add_conditional_edges("llm", bounded_router(lambda s: "llm", Budget(tool_calls=1), on_exhausted="stop"))
    result = mode.invoke(builder.compile(), QUESTION)
    assert (outline(result["research"]), len(result["messages"])) == (
        ["ai", "a: Not run", "b: Not run", "ai"],
        1,
    )


@pytest.mark.parametrize("kind", [list, Annotated[list, operator.add]])
def test_a_history_with_another_reducer_or_none(mode, kind):
    class Plain(BoundedState):
        messages: kind

    builder = StateGraph(Plain).add_sequence([("start", start_node()), ("stop", stop_node())])
    result = mode.invoke(builder.add_edge(START, "start").compile(), {"messages": [asking("a"), HumanMessage(HUMAN)]})
    assert outline(result["messages"]) == ["ai", "a: Result unknown", "human", "ai"]


def test_a_node_may_fail_twice_where_its_handler_leads_away(mode):
    builder = StateGraph(State).add_node("detour", lambda state: None)
    builder.add_node("fails", mode.node(lambda state: 1 / 0), error_handler=failure_handler(goto=END))
    graph = builder.add_edge(START, "fails").add_edge(START, "detour").add_edge("detour", "fails").compile()
    assert verdict(mode.invoke(graph, QUESTION)) == ("failed", "error")
