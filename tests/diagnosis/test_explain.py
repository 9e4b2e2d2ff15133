"""`explain`, on real runs that hit `GraphRecursionError`. None of these graphs uses the library's budgets."""

import asyncio
import json
import operator
from dataclasses import dataclass
from typing import Annotated

import anthropic
import openai
import pytest
from langchain.agents import create_agent
from langchain_core.messages import (
    AIMessage,
    HumanMessage,
    ToolMessage,
    convert_to_openai_messages,
    messages_to_dict,
)
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, MessagesState
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send, interrupt
from pydantic import BaseModel
from typing_extensions import TypedDict

from langgraph_bounded import Budget, UsageError, explain
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from .graphs import build, route

SECRET = "hunter2-swordfish"
ASKED_AGAIN, NEVER_CAME_BACK, RE_RAN = CAUSES = (
    "the model asked again after a result",
    "a result never came back",
    "the graph re-ran nodes with no new request",
)
THREAD = {"configurable": {"thread_id": "1"}}
QUESTION = {"messages": [("user", SECRET)]}
ASK = tool_call("search", query=SECRET)


def search(query: str) -> str:
    """Search."""
    return f"Nothing on {SECRET}"


def causes(text):
    """Those that the text names. Whatever it explains, it ends with a finding and holds no secret."""
    assert SECRET not in text
    assert text.splitlines()[-1].startswith("Finding: ")
    assert " Next: " in text.splitlines()[-1]
    return [cause for cause in CAUSES if cause in text]


def tool_loop(script, tools=None, edges="llm tools>llm", state=MessagesState, **routers):
    model = ScriptedModel(script)
    nodes = {
        "llm": lambda state: {"messages": [model.invoke(state["messages"])]},
        "tools": tools or ToolNode([search]),
    }
    return build(edges, state, nodes, **(routers or {"llm": tools_condition}))


def went_round(mode, builder, limit=12, given=QUESTION, **options):
    graph = builder.compile(checkpointer=InMemorySaver())
    with pytest.raises(GraphRecursionError):
        mode.invoke(graph, given, THREAD | {"recursion_limit": limit}, **options)
    return graph


def wrong_id(state):
    return {"messages": [ToolMessage(SECRET, tool_call_id="other")]}


def first_call(state):
    return next(message for message in state["messages"] if message.type == "ai").tool_calls[0]


def answer_first(state):
    return {"messages": [ToolMessage(SECRET, tool_call_id=first_call(state)["id"])]}


def answer_one_of_two(state):
    return {"messages": [ToolMessage(SECRET, tool_call_id=state["messages"][-1].tool_calls[0]["id"])]}


TWO_CALLS = AIMessage("", tool_calls=ASK.tool_calls + tool_call("fetch").tool_calls)
ONE_ID = AIMessage(SECRET, tool_calls=[{"name": "search", "args": {"query": SECRET}, "id": "call_0"}])
UNPARSED = AIMessage("", invalid_tool_calls=[{"name": "search", "args": SECRET, "id": "bad", "error": SECRET}])

RUNS = {
    "the model keeps asking": (lambda: tool_loop([ASK]), ASKED_AGAIN, "requests were the same"),
    "with one id for all calls": (lambda: tool_loop([ONE_ID]), ASKED_AGAIN, "search (id call_0): answered\n"),
    "after an error": (lambda: tool_loop([tool_call("search", q=SECRET)]), ASKED_AGAIN, "status error"),
    "the tools return nothing": (lambda: tool_loop([ASK], lambda s: {}), NEVER_CAME_BACK, "runs search"),
    "they answer another id": (lambda: tool_loop([ASK], wrong_id), NEVER_CAME_BACK, "tool_call_id"),
    "they answer one call of two": (
        lambda: tool_loop([TWO_CALLS], answer_one_of_two),
        NEVER_CAME_BACK,
        "for fetch",
    ),
    "they answer as the user": (
        lambda: tool_loop([ASK], lambda s: {"messages": [HumanMessage(SECRET)]}),
        NEVER_CAME_BACK,
        "not answered",
    ),
    "they are never reached": (
        lambda: tool_loop([ASK], llm=route("llm")),
        NEVER_CAME_BACK,
        "the router leads",
    ),
    "they spin": (
        lambda: tool_loop([ASK], lambda s: {}, "llm tools>tools"),
        NEVER_CAME_BACK,
        "not answered",
    ),
    "the call is not parsed": (
        lambda: tool_loop([UNPARSED], llm=route("tools")),
        NEVER_CAME_BACK,
        "tool_node()",
    ),
    "a static edge": (lambda: tool_loop([ASK, SECRET], edges="llm>tools>llm"), RE_RAN, "check_graph"),
    "one call is answered for ever": (
        lambda: tool_loop([ASK], answer_first, "llm tools>tools"),
        RE_RAN,
        " times",
    ),
}


@pytest.mark.parametrize("limit", [11, 12])
@pytest.mark.parametrize("case", RUNS)
def test_the_three_causes_are_told_apart(case, limit, mode):
    make, cause, words = RUNS[case]
    graph = went_round(mode, make(), limit)
    snapshot = graph.get_state(THREAD)
    for text in (explain(graph, THREAD), explain(snapshot), explain(snapshot.values["messages"])):
        assert causes(text) == [cause]
        assert words in text


def test_it_lists_steps_tools_and_ids(mode):
    graph = went_round(mode, tool_loop([ASK]), limit=3)
    first, last = (m.tool_calls[0]["id"] for m in graph.get_state(THREAD).values["messages"] if m.type == "ai")
    assert explain(graph, THREAD).partition("\n\n")[0].splitlines() == [
        "Steps:",
        "  step 0: input",
        "      human message",
        "  step 1: llm",
        f"      model asks for search (id {first}): answered",
        "  step 2: tools",
        f"      result for search (id {first})",
        "  step 3: llm",
        f"      model asks for search (id {last}): not answered",
        "  tools was next",
    ]


class Count(TypedDict):
    count: int


@pytest.mark.parametrize(
    ("builder", "cycle"),
    [
        (build("load>plan>act>check>plan", Count), "plan -> act -> check -> plan."),
        (build("a>a", Count), "a -> a."),
        (build("a>b>d>a a>c>d", Count), "a -> b + c -> d -> a."),
        (build("a b>a", Count, a=lambda state: [Send("b", state)] * 3), "a -> b -> a."),
    ],
)
@pytest.mark.parametrize("limit", [10, 11, 150])
def test_it_names_the_cycle_of_a_graph_without_messages(builder, cycle, limit, mode):
    text = explain(went_round(mode, builder, limit, {"count": 0}), THREAD)
    assert causes(text) == [RE_RAN]
    assert f"in the cycle {cycle}" in text
    assert len(text.splitlines()) < 70


def test_a_cycle_longer_than_what_is_usually_read(mode):
    names = [f"n{number}" for number in range(70)]
    graph = went_round(mode, build(">".join([*names, "n0"]), Count), 160, {"count": 0})
    assert " -> ".join([*names, "n0"]) in explain(graph, THREAD)


class Overwritten(TypedDict):
    messages: list


class Appended(TypedDict):
    messages: Annotated[list, operator.add]


def test_it_says_whether_the_result_reached_the_model(mode):
    text = explain(went_round(mode, tool_loop([ASK], state=Appended)), THREAD)
    assert "whether the result reached the model's input" in text
    assert "It was in the state when llm ran" in text
    assert "did not grow between the last two requests (80 then 80 tokens)" in text

    builder = tool_loop([ASK], edges="llm tools>trim>llm", state=Overwritten)
    builder.nodes.pop("trim")
    builder.add_node("trim", lambda state: QUESTION)
    text = explain(went_round(mode, builder), THREAD)
    assert causes(text) == [ASKED_AGAIN]
    assert "It was not in the state when llm ran" in text


def test_an_input_that_grows_is_not_blamed(mode):
    def reply(messages):
        usage = {"input_tokens": len(messages), "output_tokens": 1, "total_tokens": len(messages) + 1}
        return tool_call("search", query=str(len(messages))).model_copy(update={"usage_metadata": usage})

    text = explain(went_round(mode, tool_loop(reply)), THREAD)
    assert causes(text) == [ASKED_AGAIN]
    assert "did not grow" not in text
    assert "were the same" not in text


@pytest.mark.parametrize("limit", range(12, 17))
def test_a_round_that_visits_one_node_twice_is_still_the_models(limit, mode):
    def onward(state):
        return "tools" if state["messages"][-1].type == "ai" else "llm"

    graph = went_round(mode, tool_loop([ASK], edges="llm>hub tools>hub", hub=onward), limit)
    assert causes(explain(graph, THREAD)) == [ASKED_AGAIN]


def test_it_follows_the_run_into_a_subgraph(mode):
    agent = create_agent(ScriptedModel([ASK]), [search])
    inner = build("agent", MessagesState, {"agent": agent}).compile()
    text = explain(went_round(mode, build("first>team", MessagesState, {"team": inner})), THREAD)
    assert causes(text) == [ASKED_AGAIN]
    assert text.startswith("The run ended inside the subgraph team/agent.")


def test_a_loop_around_a_subgraph_is_the_parents(mode):
    inner = build("x>y", MessagesState).compile()
    text = explain(went_round(mode, build("a>sub>a", MessagesState, {"sub": inner}), limit=11), THREAD)
    assert "in the cycle a -> sub -> a." in text


def test_only_the_latest_run_is_judged(mode):
    graph = went_round(mode, tool_loop([ASK, ASK, ASK, ASK, SECRET]), limit=5)
    mode.invoke(graph, QUESTION, THREAD)
    assert causes(explain(graph, THREAD)) == causes(explain(graph.get_state(THREAD))) == []


def test_a_run_that_kept_only_its_last_checkpoint(mode):
    assert causes(explain(went_round(mode, tool_loop([ASK]), durability="exit"), THREAD)) == [ASKED_AGAIN]


def test_a_long_run_is_cut_short_and_counted_in_full(mode):
    graph = went_round(mode, tool_loop([ASK]), limit=160)
    for text in (explain(graph, THREAD), explain(graph.get_state(THREAD))):
        assert f"{ASKED_AGAIN}, 79 times" in text
        assert len(text.splitlines()) < 130


def test_runs_that_did_not_go_round(mode):
    def fail(state):
        raise ValueError(SECRET)

    graph = tool_loop([ASK], fail).compile(checkpointer=InMemorySaver())
    with pytest.raises(ValueError, match=SECRET):
        mode.invoke(graph, QUESTION, THREAD)
    assert causes(explain(graph, THREAD)) == [NEVER_CAME_BACK]
    assert "tools raised an error" in explain(graph, THREAD)

    graph = tool_loop([ASK], lambda state: interrupt(SECRET)).compile(checkpointer=InMemorySaver())
    mode.invoke(graph, QUESTION, THREAD)
    assert causes(explain(graph, THREAD)) == []
    assert "waiting at an interrupt" in explain(graph, THREAD)

    text = explain(went_round(mode, build("a>b>c>d>e", MessagesState), limit=3), THREAD)
    assert causes(text) == []
    assert "recursion_limit is lower" in text


def test_a_run_that_a_budget_stopped(mode):
    middleware = [BoundedMiddleware(Budget(attempts=3), message=SECRET)]
    agent = create_agent(ScriptedModel([ASK]), [search], middleware=middleware, checkpointer=InMemorySaver())
    result = mode.invoke(agent, QUESTION, THREAD)
    for text in (explain(result), explain(agent, THREAD)):
        assert causes(text) == [ASKED_AGAIN]
        assert "Report: limit_reached: attempts, after 3 attempts" in text


class Model(BaseModel):
    history: list


@dataclass
class Data:
    messages: list


def as_json(messages):
    return json.loads(json.dumps([message.model_dump() for message in messages]))


@pytest.mark.parametrize(
    "saved",
    [
        tuple,
        as_json,
        messages_to_dict,
        convert_to_openai_messages,
        Data,
        lambda messages: Model(history=messages),
        lambda messages: {"notes": ["a"], "chat": as_json(messages)},
        lambda messages: {"values": {"messages": as_json(messages)}, "next": ["llm"]},
        lambda messages: [("user", SECRET), *messages[1:]],
    ],
)
@pytest.mark.parametrize("case", ["the model keeps asking", "they answer another id"])
def test_a_history_in_any_form_gives_the_same_text(saved, case, mode):
    messages = went_round(mode, RUNS[case][0]()).get_state(THREAD).values["messages"]
    listing = explain(messages).partition("\n\n")[0]
    assert explain(saved(messages)).partition("\n\n")[0] == listing
    assert causes(explain(saved(messages))) == [RUNS[case][1]]


def test_the_result_of_version_two():
    result = tool_loop([ASK, ASK, "Done."]).compile().invoke(QUESTION, version="v2")
    assert causes(explain(result)) == [ASKED_AGAIN]


def test_names_and_ids_stay_text():
    text = explain([AIMessage("", tool_calls=[{"name": "a\x1b[2J\nb", "args": {}, "id": "\r\u202e" + "x" * 999}])])
    assert r"a\x1b[2J\nb (id \r\u202exxx" in text
    assert all(line.isprintable() and len(line) < 600 for line in text.split("\n"))


def test_nothing_to_go_on():
    for state in ([], {}, {"count": 3}, QUESTION):
        assert "explain(graph, config)" in explain(state)


def test_bad_arguments_name_the_fix():
    builder = build("a", MessagesState, a=route(END))
    saving = builder.compile(checkpointer=InMemorySaver())
    for arguments, error, words in [
        ((SECRET,), TypeError, "list of messages"),
        (([{"content": SECRET}],), TypeError, "Item 1"),
        (({"messages": 3},), TypeError, "Item 1"),
        ((builder, THREAD), TypeError, "compiled graph"),
        ((saving,), TypeError, "thread_id"),
        ((saving, {}), ValueError, "names no thread"),
        ((saving, THREAD), ValueError, "Check its thread_id"),
        ((builder.compile(), THREAD), ValueError, "InMemorySaver"),
    ]:
        with pytest.raises(error, match=words) as raised:
            explain(*arguments)
        assert SECRET not in f"{raised.value} {raised.value.__context__}"


def test_an_async_checkpointer():
    async def run():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as saver:
            graph = tool_loop([ASK]).compile(checkpointer=saver)
            with pytest.raises(GraphRecursionError):
                await graph.ainvoke(QUESTION, THREAD | {"recursion_limit": 8})
            with pytest.raises(UsageError, match="to_thread"):
                explain(graph, THREAD)
            return await asyncio.to_thread(explain, graph, THREAD)

    assert causes(asyncio.run(run())) == [ASKED_AGAIN]


def test_one_message_and_a_state_that_looks_like_a_snapshot_are_read():
    request = AIMessage("", tool_calls=[{"name": "search", "args": {}, "id": "1"}])
    assert explain(request) == explain({"messages": [request], "values": [], "next": "a"}) == explain([request])


def test_a_call_in_openai_form_whose_arguments_are_not_json():
    call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": "{hunter2"}}
    text = explain([{"role": "assistant", "content": None, "tool_calls": [call]}])
    assert "search (id 1): could not be parsed" in text
    assert "hunter2" not in text


def openai_round(id):
    call = {"id": id, "type": "function", "function": {"name": "search", "arguments": json.dumps({"query": SECRET})}}
    reply = openai.types.chat.ChatCompletionMessage(role="assistant", tool_calls=[call])
    return [reply, {"role": "tool", "tool_call_id": id, "content": SECRET}]


def anthropic_round(id, block=dict):
    call = block(type="tool_use", id=id, name="search", input={"query": SECRET})
    result = {"type": "tool_result", "tool_use_id": id, "content": SECRET}
    return [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


@pytest.mark.parametrize(
    "one_round", [openai_round, anthropic_round, lambda id: anthropic_round(id, anthropic.types.ToolUseBlock)]
)
def test_a_history_in_a_providers_own_form(one_round):
    history = [{"role": "user", "content": SECRET}, *one_round("call_1"), *one_round("call_2"), *one_round("call_3")]
    assert causes(explain(history)) == [ASKED_AGAIN]
    assert "search (id call_3): answered" in explain(history)


def test_a_budget_warning_is_no_new_turn(mode):
    middleware = BoundedMiddleware(Budget(attempts=5), warn_at=0.5)
    text = explain(mode.invoke(create_agent(ScriptedModel([ASK]), [search], middleware=[middleware]), QUESTION))
    assert (text.count("budget warning"), text.count("human message")) == (1, 1)
    assert f"{ASKED_AGAIN}, 4 times" in text
