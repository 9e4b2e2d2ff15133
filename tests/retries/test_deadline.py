"""`@retrying` under a run's deadline."""

import pytest
import requests
from langgraph.graph import END, START, StateGraph

from langgraph_bounded import BoundedState, Budget, bounded, failure_handler, report, retrying

from .helpers import Failing, asks_to_wait, http_error, one_node, post
from .server import Server, reply


class State(BoundedState):
    answer: str


within_a_minute = bounded(Budget(deadline=60))


def test_a_wait_that_fits_is_waited_and_counted(mode, waits):
    with Server(asks_to_wait(40), reply(200)) as server:
        node = within_a_minute(retrying(jitter=False)(mode.node(lambda state: post(server.url))))
        result = mode.invoke(one_node(node, state=State), {})
    assert (result["answer"], waits) == ("ok", [40])
    assert report(result).seconds >= 40


@pytest.mark.parametrize(("asked", "waited"), [(90, []), (40, [40])])
def test_it_gives_up_at_once_on_a_wait_past_the_deadline(mode, waits, logged, asked, waited):
    with Server(asks_to_wait(asked)) as server:
        node = within_a_minute(retrying(max_attempts=9, jitter=False)(mode.node(lambda state: post(server.url))))
        with pytest.raises(requests.HTTPError, match="429"):
            mode.invoke(one_node(node, state=State), {})
    assert (waits, server.requests) == (waited, len(waited) + 1)
    assert [record.bounded_limit for record in logged("retry_gave_up")] == ["deadline"]


def test_backoff_in_a_helper_is_held_to_what_earlier_nodes_left(mode, waits):
    first, second = Failing(TimeoutError()), Failing(TimeoutError())
    retry = retrying(initial_interval=40, jitter=False)
    builder = StateGraph(State).add_edge(START, "first").add_edge("first", "second")
    builder.add_node("first", within_a_minute(retry(mode.node(first.run))))
    builder.add_node(
        "second",
        within_a_minute(mode.node(lambda state: retry(second.run)())),
        error_handler=failure_handler(goto=END),
    )

    assert report(mode.invoke(builder.compile(), {})).outcome == "failed"
    assert (first.calls, second.calls, waits) == (2, 1, [40])


def test_jitter_never_pushes_a_wait_past_the_deadline(mode, waits):
    error = http_error(429, {"Retry-After": "3300"})
    for _ in range(10):
        node = bounded(Budget(deadline=3400))(retrying(max_retry_after=9999)(mode.node(Failing(error).run)))
        assert mode.invoke(one_node(node, state=State), {})["answer"] == "ok"
    assert 3300 <= min(waits) < max(waits) < 3400
