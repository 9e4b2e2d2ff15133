"""Each fault of LangGraph's node cache, shown first as it is and then with what this library offers."""

import operator
from typing import Annotated

import pytest
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import END, START, StateGraph
from langgraph.types import CachePolicy

from langgraph_bounded import EvictingCache, cache_key, cache_policy, cached
from langgraph_bounded.testing import ScriptedModel

from .graphs import Chat, Question, answering, one_node, thread
from .values import Point


class Counted(Question):
    rounds: Annotated[int, operator.add]


def test_a_hit_replays_a_stale_route_but_not_with_ours(mode):
    def loop(node, policy=None):
        builder = StateGraph(Counted).add_node("node", node, cache_policy=policy).add_edge(START, "node")
        builder.add_node("count", lambda state: {"rounds": 1}).add_edge("count", "node")
        builder.add_conditional_edges("node", lambda state: END if state["rounds"] == 3 else "count")
        return mode.invoke(builder.compile(cache=InMemoryCache()), {"question": "a"}, {"recursion_limit": 30})

    with pytest.raises(GraphRecursionError):
        loop(mode.node(answering([])), CachePolicy(key_func=lambda state: state["question"]))
    assert loop(mode.node(answering([])), cache_policy("question"))["rounds"] == 3
    calls = []
    assert loop(cached("question")(mode.node(answering(calls))))["rounds"] == 3
    assert len(calls) == 1


@pytest.mark.parametrize(("policy", "expected"), [(CachePolicy(), 5), (cache_policy(), 1)])
def test_message_ids_make_the_default_key_miss(mode, policy, expected):
    model = ScriptedModel(["Hello"])
    node = mode.node(lambda state: {"messages": [model.invoke(state["messages"])]})
    graph = one_node(node, Chat, policy=policy, cache=InMemoryCache(), checkpointer=InMemorySaver())
    for number in range(5):
        mode.invoke(graph, {"messages": [("user", "Hi")]}, thread(str(number)))
    assert model.calls == expected


@pytest.mark.parametrize(("policy", "expected"), [(CachePolicy(), 3), (cache_policy("question"), 1)])
def test_counters_and_dict_order_make_the_default_key_miss(mode, policy, expected):
    calls = []
    graph = one_node(mode.node(answering(calls)), Counted, policy=policy, cache=InMemoryCache())
    for question, rounds in [({"a": 1, "b": 2}, 0), ({"a": 1, "b": 2}, 1), ({"b": 2, "a": 1}, 0)]:
        mode.invoke(graph, {"question": Point(question), "rounds": rounds})
    assert len(calls) == expected


@pytest.mark.parametrize(("scoped", "expected"), [(False, ["ann", "ann", "ann"]), (True, ["ann", "bob", "ann"])])
def test_one_user_gets_anothers_result_but_not_with_a_scope(mode, scoped, expected):
    calls = []

    @mode.node
    def node(state, config):
        calls.append(1)
        return {"answer": config["configurable"]["user"]}

    if scoped:
        graph = one_node(cached("question", scope=lambda config: config["configurable"]["user"])(node))
    else:
        graph = one_node(node, policy=CachePolicy(), cache=InMemoryCache())
    configs = [{"configurable": {"user": user}} for user in ("ann", "bob", "ann")]
    assert [mode.invoke(graph, {"question": "a"}, config)["answer"] for config in configs] == expected
    assert len(calls) == len(set(expected))


@pytest.mark.parametrize(("fix", "replies"), [(None, 1), ("policy", 2), ("cached", 2)])
def test_a_hit_overwrites_the_earlier_reply_but_not_with_ours(mode, fix, replies):
    model = ScriptedModel(["Hello"])
    node = mode.node(lambda state: {"messages": [model.invoke(state["question"])]})
    policy = cache_policy("question") if fix else CachePolicy(key_func=lambda state: state["question"])
    node, policy = (cached("question")(node), None) if fix == "cached" else (node, policy)
    graph = one_node(node, Chat, policy=policy, cache=InMemoryCache(), checkpointer=InMemorySaver())
    for _ in range(2):
        state = mode.invoke(graph, {"question": "Hi"}, thread("1"))
    assert ([message.content for message in state["messages"]], model.calls) == (["Hello"] * replies, 1)


@pytest.mark.parametrize(("fix", "expected"), [(None, "aa"), ("version", "ab"), ("cached", "ab")])
def test_closures_from_one_factory_share_entries_unless_kept_apart(mode, fix, expected):
    cache = InMemoryCache()

    def graph_for(answer):
        node = mode.node(lambda state: {"answer": answer})
        if fix == "cached":
            return one_node(cached("question")(node), cache=cache)
        return one_node(node, policy=cache_policy(version=answer) if fix else CachePolicy(), cache=cache)

    assert "".join(mode.invoke(graph_for(answer), {"question": 1})["answer"] for answer in "ab") == expected


@pytest.mark.parametrize(("make", "kept"), [(InMemoryCache, 50), (lambda: EvictingCache(maxsize=10), 10)])
def test_the_stock_cache_never_evicts(make, kept):
    cache, keys = make(), [(("node",), str(number)) for number in range(50)]
    cache.set(dict.fromkeys(keys, ("value", None)))
    assert list(cache.get(keys)) == keys[-kept:]


def test_the_key_stays_small_where_the_default_grows_with_the_input():
    state = {"question": "a" * 100_000}
    assert len(cache_key()(state)) == 64 < 100_000 < len(CachePolicy().key_func(state))
