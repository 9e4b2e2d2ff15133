from datetime import timedelta

import pytest
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import CachePolicy, Send

from langgraph_bounded import BoundedError, EvictingCache, cache_policy, cached

from .graphs import Question, answering, one_node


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
