"""`@retrying` and `retry_policy` around `@idempotent`: the server counts what was sent."""

from contextlib import suppress

import pytest
import requests
import sqlalchemy

from langgraph_bounded import NotApplied, OutcomeUnknown, idempotent, open_ledger, retry_policy, retrying

from .corpus.databases import sqlite_file, with_orm
from .helpers import asks_to_wait, one_node, post
from .server import Server, hang_up, refusing, reply
from .test_classify import retry_everything


def guard(**options):
    return idempotent("pay", ledger=open_ledger("memory://"), key="url", scope="global", **options)


def test_a_rejected_single_request_is_repeated(mode, waits):
    pay = guard(single_request=True)(retrying(jitter=False)(mode.node(post)))
    with Server(asks_to_wait(5), reply(200)) as server:
        assert mode.call(pay, server.url) == mode.call(pay, server.url) == {"answer": "ok"}
    assert (waits, server.requests) == ([5], 2)


@pytest.mark.parametrize(("answer", "single_request"), [(reply(503), True), (hang_up, True), (reply(429), False)])
def test_what_may_have_landed_is_not_repeated_whatever_the_rules(mode, waits, logged, answer, single_request):
    pay = guard(single_request=single_request)(retrying(rules=[retry_everything])(mode.node(post)))
    with Server(answer, reply(200)) as server:
        with pytest.raises(requests.RequestException):
            mode.call(pay, server.url)
        with pytest.raises(OutcomeUnknown):
            mode.call(pay, server.url)
    assert server.requests == 1
    assert [record.bounded_limit for record in logged("retry_gave_up")] == ["may_have_applied"]


def test_running_out_of_refused_attempts_releases_the_record(mode, waits):
    pay = guard(single_request=True)(retrying(mode.node(post)))
    with refusing() as url:
        for _ in range(2):
            with pytest.raises(requests.ConnectionError):
                mode.call(pay, url)
    assert len(waits) == 4


def test_not_applied_from_a_transient_error_is_repeated(mode, waits):
    def vouch(url):
        try:
            return post(url)
        except requests.HTTPError as error:
            raise NotApplied from error

    with Server(reply(503), reply(200)) as server:
        assert mode.call(guard()(retrying(mode.node(vouch))), server.url) == {"answer": "ok"}
    assert server.requests == 2


@pytest.mark.parametrize(("status", "sent"), [(503, 1), (429, 2)])
def test_a_retry_policy_inside_a_guard_repeats_only_what_would_release(mode, status, sent):
    with Server(reply(status), reply(200)) as server:
        graph = one_node(lambda state: post(server.url), retry_policy=retry_policy(initial_interval=0.01, jitter=False))

        async def ainvoke(url):
            return await graph.ainvoke({})

        with suppress(requests.HTTPError):
            mode.call(
                guard(single_request=True)(ainvoke if mode.is_async else lambda url: graph.invoke({})), server.url
            )
    assert server.requests == sent


def test_a_retry_policy_that_is_given_more_attempts_later_repeats_no_write():
    policy = retry_policy(max_attempts=1, initial_interval=0.01, jitter=False)._replace(max_attempts=3)
    with Server(reply(503), reply(200)) as server, suppress(requests.HTTPError):
        graph = one_node(lambda state: post(server.url), retry_policy=policy)
        guard(single_request=True)(lambda url: graph.invoke({}))(server.url)
    assert server.requests == 1


def test_retries_around_a_guard_stop_at_its_refusal(mode, waits):
    pay = guard(single_request=True)(post)
    with Server(reply(503), reply(200)) as server:
        node = retrying(max_attempts=9)(mode.node(lambda state: pay(server.url)))
        with pytest.raises(OutcomeUnknown):
            mode.invoke(one_node(node, retry_policy=retry_policy()), {})
    assert (len(waits), server.requests) == (1, 1)


def test_a_failed_read_after_the_commit_does_not_release_the_record(mode, waits):
    orders = iter([2, 3])
    save = guard(single_request=True)(
        retrying(mode.node(lambda url: with_orm(lambda session, row: row.id, url, next(orders))))
    )
    with sqlite_file() as path:
        with pytest.raises(sqlalchemy.exc.TimeoutError):
            mode.call(save, path)
        with pytest.raises(OutcomeUnknown):
            mode.call(save, path)
    assert list(orders) == [3]
