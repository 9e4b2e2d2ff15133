"""A hit must fit the conversation that it lands in."""

from typing import Annotated

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import InjectedState, ToolNode, ToolRuntime
from langgraph.types import Command

from langgraph_bounded import cached
from langgraph_bounded.testing import ScriptedModel, tool_call

from .graphs import Chat, one_node, thread


def history(tag):
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    calls = [{"name": "search", "args": {"n": n}, "id": f"{tag}-call-{n}"} for n in (1, 2)]
    request = AIMessage("", tool_calls=calls, id=f"{tag}-2", usage_metadata=usage, response_metadata={"by": tag})
    return [HumanMessage("Hi", id=f"{tag}-1"), request]


def twice(mode, cache, field, node, second=None):
    """The messages after a run for Bob that follows one for Ann, and how often the node ran."""
    calls = []
    counted = mode.node(lambda state: calls.append(1) or node(state))
    graph = one_node(cached(field, cache=cache, name="node")(counted), Chat)
    mode.invoke(graph, {"question": "a", "messages": history("ann")})
    return mode.invoke(graph, {"question": "a", "messages": second or history("bob")})["messages"], len(calls)


def test_a_hit_has_fresh_ids_and_no_usage(mode, cache):
    model = ScriptedModel([tool_call("search", query="a")])
    node = mode.node(lambda state: {"messages": [model.invoke(state["question"])]})
    graph = one_node(cached("question", cache=cache, name="llm")(node), Chat, checkpointer=InMemorySaver())
    for _ in range(3):
        replies = mode.invoke(graph, {"question": "a"}, thread("1"))["messages"]
    assert [reply.usage_metadata["total_tokens"] for reply in replies] == [100, 0, 0]
    assert len({reply.tool_calls[0]["id"] for reply in replies}) == 3
    assert [reply.tool_calls[0]["args"] for reply in replies] == [{"query": "a"}] * 3


def test_a_hit_is_streamed_as_a_message(mode):
    model = ScriptedModel(["Hello"])
    graph = one_node(cached("question")(mode.node(lambda state: {"messages": [model.invoke("Hi")]})), Chat)
    for _ in range(2):
        chunks = mode.stream(graph, {"question": "a"}, stream_mode="messages")
        assert [message.content for message, _ in chunks] == ["Hello"]
    assert model.calls == 1


def append(state):
    return {"messages": [*state["messages"], AIMessage("Done")]}


def test_history_that_is_passed_through_stays_this_threads_own(mode, cache):
    messages, calls = twice(mode, cache, "messages", append)
    assert (messages[:-1], messages[-1].content, calls) == (history("bob"), "Done", 1)


def test_history_outside_the_key_is_never_given_to_another_thread(mode, cache):
    other = [HumanMessage("Something else", id="bob-1")]
    messages, calls = twice(mode, cache, "question", append, other)
    assert ([message.content for message in messages], calls) == (["Something else", "Done"], 2)


def test_removals_and_edits_reach_this_threads_messages(mode, cache):
    def tidy(state):
        first, last = state["messages"]
        return {"messages": [RemoveMessage(last.id), HumanMessage("Edited", id=first.id)]}

    for field in ("messages", "question"):
        assert twice(mode, cache, field, tidy) == ([HumanMessage("Edited", id="bob-1")], 1)


def run_tools(state):
    calls = reversed(state["messages"][-1].tool_calls)
    return {"messages": [ToolMessage(str(call["args"]["n"]), tool_call_id=call["id"]) for call in calls]}


def test_tool_results_answer_this_threads_calls(mode, cache):
    for field in ("messages", "question"):
        messages, calls = twice(mode, cache, field, run_tools)
        assert [(m.content, m.tool_call_id) for m in messages[2:]] == [
            ("2", "bob-call-2"),
            ("1", "bob-call-1"),
        ]
        assert calls == 1


def test_tool_results_for_another_number_of_calls_are_a_miss(mode, cache):
    one_call = history("bob")
    one_call[-1].tool_calls.pop()
    messages, calls = twice(mode, cache, "question", run_tools, one_call)
    assert ([message.tool_call_id for message in messages[2:]], calls) == (["bob-call-1"], 2)


def test_a_worker_that_is_sent_a_tool_call_answers_that_call(mode):
    calls = []
    worker = cached("name", "args")(mode.node(lambda call: calls.append(1) or ToolMessage("", tool_call_id=call["id"])))
    answers = [mode.call(worker, history(tag)[-1].tool_calls[0]).tool_call_id for tag in ("ann", "bob")]
    assert (answers, len(calls)) == (["ann-call-1", "bob-call-1"], 1)


def test_whether_two_fields_are_one_list_does_not_move_the_ids():
    last = cached("a", "b", "c")(lambda a, b, c: c[-1])
    shared = history("ann")
    last(shared, shared, history("cat"))
    shared = history("bob")
    assert last(shared, history("dan"), shared).id == "bob-2"


def test_a_message_in_the_form_of_a_dict_keeps_its_id_if_it_came_from_the_input():
    @cached("messages")
    def node(state):
        return {"messages": [*state["messages"], {"role": "ai", "content": "Hello", "id": "new"}]}

    state = {"messages": [{"role": "user", "content": "Hi", "id": "old"}]}
    node(state)
    old, new = node(state)["messages"]
    assert (old["id"], new["id"] != "new") == ("old", True)


def test_a_call_that_is_handed_on_beside_its_message_keeps_matching_it(mode):
    model = ScriptedModel([tool_call("search", query="a")])

    def plan(question):
        reply = model.invoke(question)
        return {"messages": [reply], "call": reply.tool_calls[0], "call_id": reply.tool_calls[0]["id"]}

    function = cached("question")(mode.node(plan))
    first, hit = mode.call(function, "a"), mode.call(function, "a")
    assert hit["messages"][0].tool_calls[0]["id"] == hit["call"]["id"] == hit["call_id"] != first["call_id"]
    assert model.calls == 1


def by_injected_state(
    query: str, state: Annotated[dict, InjectedState], tool_call_id: Annotated[str, InjectedToolCallId]
):
    return Command(update={"messages": [*state["messages"], ToolMessage("Found", tool_call_id=tool_call_id)]})


def by_runtime(query: str, runtime: ToolRuntime):
    return by_injected_state(query, runtime.state, runtime.tool_call_id)


@pytest.mark.parametrize("function", [by_injected_state, by_runtime])
def test_a_tool_that_returns_the_history_never_gives_it_to_another_user(mode, function):
    search = tool("search", description="Search.")(cached("query")(mode.node(function)))
    graph = one_node(ToolNode([search]), Chat)
    for user in ("ann", "bob"):
        request = AIMessage("", tool_calls=[{"name": "search", "args": {"query": "a"}, "id": f"{user}-call"}])
        messages = mode.invoke(graph, {"messages": [HumanMessage(user), request]})["messages"]
        assert [message.content for message in messages] == [user, "", "Found"]


def test_each_result_of_a_hit_answers_its_own_call(mode, cache):
    def answer(state):
        calls = state["messages"][-1].tool_calls
        return {"messages": [ToolMessage(str(call["args"]["n"]), tool_call_id=call["id"]) for call in calls]}

    swapped = history("bob")
    swapped[-1].tool_calls.reverse()
    messages, calls = twice(mode, cache, "question", answer, swapped)
    assert ({m.tool_call_id: m.content for m in messages[2:]}, calls) == ({"bob-call-1": "1", "bob-call-2": "2"}, 1)
