import asyncio

import pytest
import requests
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware
from langgraph.types import RetryPolicy

from langgraph_bounded import Failure, OutcomeUnknown, is_transient, retry_policy

from .corpus.clients import chat_openai
from .corpus.providers import NO_QUOTA, openai
from .helpers import Failing, one_node, post
from .server import Server, reply

NO_WAIT = {"initial_interval": 0, "jitter": False}


def test_it_is_a_real_policy_with_langgraphs_defaults():
    policy = retry_policy(max_attempts=7)
    assert type(policy) is RetryPolicy
    assert policy == RetryPolicy(max_attempts=7, retry_on=policy.retry_on)


def test_a_simulated_http_error_runs_three_times(mode):
    node = Failing(*[requests.HTTPError("simulated")] * 9)
    graph = one_node(mode.node(node.run), retry_policy=retry_policy(max_attempts=3, **NO_WAIT))

    with pytest.raises(requests.HTTPError, match="simulated"):
        mode.invoke(graph, {})
    assert node.calls == 3


def test_a_401_runs_once(mode):
    with Server(reply(401)) as server:
        node = mode.node(lambda state: post(server.url))
        with pytest.raises(requests.HTTPError, match="401"):
            mode.invoke(one_node(node, retry_policy=retry_policy(max_attempts=3)), {})
    assert server.requests == 1


def test_a_flaky_server_is_outlasted(mode):
    with Server(reply(503), reply(429), reply(200)) as server:
        graph = one_node(mode.node(lambda state: post(server.url)), retry_policy=retry_policy(**NO_WAIT))
        assert mode.invoke(graph, {}) == {"answer": "ok"}
    assert server.requests == 3


@pytest.mark.parametrize(
    ("answer", "policy", "client_retries", "sent"),
    [
        (NO_QUOTA, retry_policy, 0, 1),
        (NO_QUOTA, RetryPolicy, 0, 3),
        (openai(429, "rate_limit_exceeded"), retry_policy, 0, 3),
        (openai(503, None, headers={"retry-after-ms": "1"}), retry_policy, 2, 9),
    ],
)
def test_what_a_failing_model_costs_in_requests(mode, answer, policy, client_retries, sent):
    with Server(answer) as server:
        model = chat_openai(server.url, max_retries=client_retries)
        graph = one_node((lambda state: "hi") | model, retry_policy=policy(**NO_WAIT))
        with pytest.raises(Exception, match="Error code"):
            mode.invoke(graph, {})
    assert server.requests == sent


def test_is_transient_fits_langchains_middleware():
    middleware = ModelRetryMiddleware(retry_on=is_transient, initial_delay=0, on_failure="error")
    with Server(openai(503, None), NO_QUOTA) as server, pytest.raises(Exception, match="current quota"):
        create_agent(chat_openai(server.url), middleware=[middleware]).invoke({"messages": "hi"})
    assert server.requests == 2


def test_a_node_timeout_is_retried():
    attempts = []

    async def slow_once(state):
        attempts.append(state)
        if len(attempts) == 1:
            await asyncio.Event().wait()
        return {"answer": "ok"}

    graph = one_node(slow_once, timeout=0.1, retry_policy=retry_policy(**NO_WAIT))
    assert asyncio.run(graph.ainvoke({})) == {"answer": "ok"}
    assert len(attempts) == 2


def test_rules_decide_for_all_but_refusals(mode):
    node = Failing(KeyError(), OutcomeUnknown())
    policy = retry_policy(rules=iter([lambda error: Failure(transient=True)]), **NO_WAIT)

    with pytest.raises(OutcomeUnknown):
        mode.invoke(one_node(mode.node(node.run), retry_policy=policy), {})
    assert node.calls == 2


def test_each_retry_is_logged_without_content(mode, logged):
    node = Failing(*[TimeoutError("secret")] * 3)
    with pytest.raises(TimeoutError):
        mode.invoke(one_node(mode.node(node.run), retry_policy=retry_policy(**NO_WAIT)), {})

    retries = [(r.bounded_name, r.bounded_attempt, r.bounded_reason) for r in logged("retry")]
    assert retries == [("work", 1, "timeout"), ("work", 2, "timeout")]
    assert [r.bounded_limit for r in logged("retry_gave_up")] == ["max_attempts"]
    assert "secret" not in str([vars(r) for r in logged("retry") + logged("retry_gave_up")])


@pytest.mark.parametrize(
    ("arguments", "kind", "fix"),
    [
        ({"retry_on": ValueError}, TypeError, "rules="),
        ({"rules": is_transient}, TypeError, r"rules=\[my_rule\]"),
        ({"rules": [ValueError]}, TypeError, "not a rule"),
        ({"max_attempts": 0}, ValueError, "max_attempts"),
        ({"max_retries": 2}, TypeError, "max_retries"),
    ],
)
def test_bad_arguments(arguments, kind, fix):
    with pytest.raises(kind, match=fix):
        retry_policy(**arguments)
