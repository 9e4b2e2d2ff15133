import asyncio
from datetime import timedelta
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph, add_messages
from langgraph.prebuilt import ToolNode
from langgraph.types import CachePolicy, Command, Send, interrupt

from langgraph_bounded import BoundedError, Budget, EvictingCache, cache_policy, cached, with_budget
from langgraph_bounded.testing import ScriptedModel

from .graphs import Chat, Question, answering, one_node, thread


def test_it_is_a_real_policy_that_works_with_every_cache(mode, cache):
    calls, policy = [], cache_policy("question", ttl=timedelta(minutes=1))
    graph = one_node(mode.node(answering(calls)), policy=policy, cache=cache)
    answers = [mode.invoke(graph, {"question": q, "user": n})["answer"] for n, q in enumerate([1, 1, 1.0])]
    assert answers == ["answer 1", "answer 1", "answer 2"]
    assert (type(policy), policy.ttl) == (CachePolicy, 60)


def test_it_expires(mode, advance):
    calls = []
    graph = one_node(mode.node(answering(calls)), policy=cache_policy(ttl=60), cache=EvictingCache())
    for seconds in (0, 40, 40):
        advance(seconds)
        mode.invoke(graph, {"question": "a"})
    assert len(calls) == 2


def test_a_missing_field_stops_the_run_before_the_node(mode):
    calls = []
    graph = one_node(mode.node(answering(calls)), policy=cache_policy("user"), cache=EvictingCache())
    with pytest.raises(BoundedError, match="'user'"):
        mode.invoke(graph, {"question": "a"})
    assert calls == []


def test_the_payload_of_a_send_may_be_anything(mode):
    calls = []
    builder = StateGraph(Question).add_node(
        "work", mode.node(lambda n: calls.append(n) or {}), cache_policy=cache_policy()
    )
    builder.add_conditional_edges(START, lambda state: [Send("work", state["question"])])
    graph = builder.compile(cache=EvictingCache())
    for question in (1, "1", 1):
        mode.invoke(graph, {"question": question})
    assert calls == [1, "1"]


@pytest.mark.parametrize(("fields", "expected"), [((), [1, 1, 2, 3]), (("language",), [1, 1, 1, 2])])
def test_it_keys_a_task(fields, expected):
    calls = []

    @task(cache_policy=cache_policy(*fields))
    def translate(text, *, language):
        calls.append(text)
        return len(calls)

    @entrypoint(cache=EvictingCache())
    def workflow(job):
        return translate(job[0], language=job[1]).result()

    assert [workflow.invoke(job) for job in [("a", "fr"), ("a", "fr"), ("b", "fr"), ("a", "de")]] == expected


@pytest.mark.parametrize("make", [cache_policy, cached])
@pytest.mark.parametrize("ttl", [0, -1, float("nan"), float("inf"), 10**400, timedelta(0), "60", True], ids=type)
def test_bad_ttl(make, ttl):
    with pytest.raises(TypeError if isinstance(ttl, str | bool) else ValueError, match="ttl"):
        make("question", ttl=ttl)


def test_tasks_with_one_key_beside_a_stock_policy(mode):
    calls = []
    builder = StateGraph(Question).add_node(
        "work", mode.node(lambda n: calls.append(n) or {}), cache_policy=cache_policy()
    )
    builder.add_node("stock", lambda n: calls.append("stock"), cache_policy=CachePolicy())
    builder.add_conditional_edges(START, lambda state: [Send("work", 1), Send("work", 1), Send("stock", 1)])
    graph = builder.compile(cache=EvictingCache())
    mode.invoke(graph, {}), mode.invoke(graph, {})
    assert sorted(calls, key=str) == [1, 1, 1, "stock"]  # LangGraph serves one of the tasks that have the same key.


def ask(state):
    return {"answer": interrupt("Approve?")}


@pytest.mark.parametrize(
    ("where", "by_id", "bounded"),
    [
        ("node", False, False),
        ("node", True, True),
        ("subgraph", True, False),
        ("subgraph", False, True),
        ("called graph", False, False),
        ("task", False, False),
        ("task", True, True),
        ("cached task", True, False),
        ("cached task", False, True),
    ],
)
def test_a_result_that_used_a_resume_value_is_not_stored(mode, where, by_id, bounded):
    policy, cache = cache_policy("question"), EvictingCache()
    asking = task(ask, cache_policy=policy if where == "cached task" else None)

    async def awaiting(state):
        return await asking(state)

    node = {
        "node": mode.node(ask),
        "subgraph": one_node(one_node(mode.node(ask))),
        "called graph": mode.node(lambda state: one_node(ask).invoke(state)),
    }.get(where, awaiting if mode.is_async else lambda state: asking(state).result())
    graph = one_node(node, policy=None if where == "cached task" else policy, cache=cache, checkpointer=InMemorySaver())
    graph = with_budget(graph, Budget()) if bounded else graph
    for person, answer in [("ann", "yes"), ("bob", "no")]:
        [asked] = mode.invoke(graph, {"question": "a"}, thread(person))["__interrupt__"]
        resume = Command(resume={asked.id: answer} if by_id else answer)
        assert (mode.invoke(graph, resume, thread(person))["answer"], len(cache)) == (answer, 0)


def test_nor_one_whose_subgraph_took_the_value_a_step_after_a_breakpoint(mode):
    builder = StateGraph(Question).add_node("first", lambda state: None).add_edge(START, "first")
    builder.add_node("second", one_node(ask), cache_policy=cache_policy("question")).add_edge("first", "second")
    middle = builder.compile(cache=(cache := EvictingCache()), interrupt_before=["first"])
    graph = one_node(middle, checkpointer=InMemorySaver())
    mode.invoke(graph, {"question": "a"}, thread("ann"))
    assert (mode.invoke(graph, Command(resume="yes"), thread("ann"))["answer"], len(cache)) == ("yes", 0)


def test_the_work_of_a_resumed_run_that_asked_nobody_is_stored(mode):
    options = {"checkpointer": InMemorySaver(), "interrupt_before": ["node"], "cache": EvictingCache()}
    graph = one_node(mode.node(answering([])), policy=cache_policy("question"), **options)
    for person in ("ann", "bob"):
        mode.invoke(graph, {"question": "a"}, thread(person))
        assert graph.get_state(thread(person)).next == ("node",)
        assert mode.invoke(graph, None, thread(person))["answer"] == "answer 1"


class Narrow(MessagesState):
    question: str
    user: str


def test_a_subgraphs_hit_hands_back_this_callers_own_fields_and_messages(mode, cache):
    model = ScriptedModel(["Hello"])
    inner = one_node(mode.node(lambda state: {"messages": [model.invoke("Hi")]}), Narrow)
    graph = one_node(inner, Chat, policy=cache_policy("question"), cache=cache)
    for user in ("ann", "ann", "bob"):
        state = mode.invoke(graph, {"question": "a", "user": user, "approved": True, "messages": [("user", "Hi")]})
        assert (state["user"], [message.content for message in state["messages"]]) == (user, ["Hi", "Hello"])
    assert model.calls == 2


def test_a_task_that_returns_its_whole_argument_does_not_leak_the_other_fields():
    answer = task(cache_policy=cache_policy("question"))(lambda job: {**job, "answer": "yes"})
    graph = entrypoint(cache=EvictingCache())(lambda job: answer(job).result())
    assert [graph.invoke({"question": "a", "user": user})["user"] for user in ("ann", "bob")] == ["ann", "bob"]


def test_a_hit_replays_a_commands_route_and_sends(mode, cache):
    calls = []
    node = mode.node(lambda state: calls.append(1) or Command(goto=["approve", Send("work", {"n": 7})]))
    builder = StateGraph(Question).add_node("node", node, cache_policy=cache_policy("question"))
    builder.add_node("approve", lambda state: {"approved": True}).add_node("work", lambda job: {"answer": job["n"]})
    graph = builder.add_edge(START, "node").compile(cache=cache)
    states = [mode.invoke(graph, {"question": "a"}) for _ in range(2)]
    assert (states, calls) == ([{"question": "a", "approved": True, "answer": 7}] * 2, [1])


def test_the_result_of_a_stopped_graph_is_not_stored_by_a_graph_without_a_budget(mode):
    builder = StateGraph(Question).add_node("node", answering(calls := [])).add_edge(START, "node")
    inner = with_budget(builder.add_edge("node", "node").compile(), Budget(attempts=2))
    node = mode.node(lambda state: {"answer": inner.invoke(state)["answer"]})
    graph = one_node(node, policy=cache_policy("question"), cache=EvictingCache())
    mode.invoke(graph, {"question": "a"}), mode.invoke(graph, {"question": "a"})
    assert len(calls) == 4


@pytest.mark.parametrize("form", ["policy", "decorator", "budget"])
@pytest.mark.parametrize("returned", ["message", "text"])
def test_text_that_was_cut_at_the_length_limit_is_not_stored(mode, form, returned):
    replies = [AIMessage("Within 3", response_metadata={"finish_reason": "length"}), AIMessage("Within 30 days.")]
    model = ScriptedModel(replies)
    node = mode.node(lambda state: {"answer": model.invoke("When?").text if returned == "text" else replies.pop(0)})
    if form == "policy":
        graph = one_node(node, policy=cache_policy("question"), cache=EvictingCache())
    else:
        graph = one_node(cached("question")(node))
    graph = with_budget(graph, Budget()) if form == "budget" else graph
    answers = [mode.stream(graph, {"question": "a"}, stream_mode=["messages", "values"])[-1][1] for _ in range(3)]
    texts = [getattr(state["answer"], "content", state["answer"]) for state in answers]
    assert (texts, model.calls) == (["Within 3", "Within 30 days.", "Within 30 days."], 2 * (returned == "text"))


def test_a_node_with_a_timeout_is_cached_under_astream_events():
    async def node(state):
        return answer(state)

    async def run():
        return [event async for event in graph.astream_events({"question": "a"})][-1]["data"]["output"]["answer"]

    answer = answering([])
    builder = StateGraph(Question).add_node(node, cache_policy=cache_policy("question"), timeout=30)
    graph = builder.add_edge(START, "node").compile(cache=EvictingCache())
    assert [asyncio.run(run()) for _ in range(2)] == ["answer 1"] * 2


class History(Question):
    history: Annotated[list, add_messages]
    messages: Annotated[list, add_messages]


@pytest.mark.parametrize(("key", "more"), [("history", {}), ("messages", {"id": "reply"})])
def test_a_message_that_is_a_dict_is_added_at_each_hit(mode, key, more):
    node = mode.node(lambda state: calls.append(1) or {key: [{"role": "ai", "content": "Hello", **more}]})
    graph = one_node(
        node, History, policy=cache_policy("question"), cache=EvictingCache(), checkpointer=InMemorySaver()
    )
    calls = []
    assert ([len(mode.invoke(graph, {"question": "a"}, thread("1"))[key]) for _ in range(3)], calls) == ([1, 2, 3], [1])


def test_a_hit_of_a_tool_node_answers_the_current_call(mode):
    calls = []
    search = tool("search", description="Search.")(lambda query: calls.append(query))
    graph = one_node(ToolNode([search]), Chat, policy=cache_policy("messages"), cache=EvictingCache())
    for call_id in ("first", "second"):
        request = AIMessage("", tool_calls=[{"name": "search", "args": {"query": "a"}, "id": call_id}])
        assert mode.invoke(graph, {"messages": [request]})["messages"][-1].tool_call_id == call_id
    assert calls == ["a"]


def test_the_graph_can_be_drawn():
    graph = one_node(answering([]), policy=cache_policy("question"), cache=EvictingCache())
    assert list(graph.get_graph().nodes) == [START, "node", END]
