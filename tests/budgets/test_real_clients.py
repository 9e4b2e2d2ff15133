"""Metering and prices with the real clients, against a loopback provider."""

import pytest
from langgraph.graph import END, START, StateGraph
from pydantic import BaseModel

from langgraph_bounded import Budget, UsageError, bounded, failure_handler, metered, report, set_price

from ..support.loops import QUESTION, State, looping, model_node, runaway

# The list price of gpt-4o is 2.50 for input, 1.25 for cached input and 10 for output.
GPT_4O_CALL = (80 * 2.5 + 20 * 10) / 1e6


def graph_of(node):
    builder = StateGraph(State).add_node("llm", node, error_handler=failure_handler(goto=END))
    return builder.add_edge(START, "llm").compile()


def test_invoke(mode, provider):
    found = report(mode.invoke(graph_of(metered(model_node(mode, provider.openai()))), QUESTION))
    assert (found.tokens, found.estimated, found.cost) == (100, False, pytest.approx(GPT_4O_CALL))


@pytest.mark.parametrize(("asked", "sent"), [(True, None), (True, "running"), (False, "running"), (False, None)])
def test_streaming(mode, provider, asked, sent):
    provider.stream_usage = sent
    graph = graph_of(metered(model_node(mode, provider.openai(stream_usage=asked))))
    found = report(mode.stream(graph, QUESTION, stream_mode=["messages", "values"])[-1][1])
    assert provider.requests[0]["stream"]
    if asked or sent:
        assert (found.tokens, found.estimated) == (100, False)
    else:
        assert found.estimated
        assert 10 < found.tokens < 30


def test_a_stream_that_the_node_abandons(provider):
    provider.stream_usage = "running"
    model = provider.openai()
    found = report(graph_of(metered(lambda state: next(model.stream("x")) and None)).invoke(QUESTION))
    assert found.tokens == 85


class City(BaseModel):
    name: str


@pytest.mark.parametrize(
    ("method", "reply", "outcome"),
    [
        ("json_schema", {"text": '{"name": "Oslo"}'}, "completed"),
        ("json_schema", {"text": '{"name": 5}'}, "failed"),
        ("json_schema", {"text": '{"na', "finish": "length"}, "failed"),
        ("function_calling", {"calls": [("City", '{"name": "Oslo"}')]}, "completed"),
        ("function_calling", {"calls": [("City", "{}")]}, "failed"),
    ],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_structured_output_also_when_it_fails(mode, provider, method, reply, outcome):
    provider.reply = lambda request: reply
    model = provider.openai().with_structured_output(City, method=method) | (lambda city: {})
    found = report(mode.invoke(graph_of(metered((lambda state: "x") | model)), QUESTION))
    assert (found.outcome, found.tokens, found.estimated) == (outcome, 100, False)


@pytest.mark.parametrize(
    ("client", "cost"),
    [("openai", 20 * 2.5 + 60 * 1.25 + 20 * 10), ("anthropic", 20 * 3 + 60 * 0.3 + 20 * 15)],
)
def test_cached_input_is_counted_once_and_priced_as_such(mode, provider, client, cost):
    provider.reply = lambda request: {"text": "Fine.", "cached": 60}
    found = report(mode.invoke(graph_of(metered(model_node(mode, getattr(provider, client)()))), QUESTION))
    assert (found.tokens, found.cost) == (100, pytest.approx(cost / 1e6))


def test_a_price_of_ones_own(mode):
    set_price(" Our-Model ", input=1000, output=1000)
    found = report(mode.invoke(looping(mode, runaway(model_name="our-model"), Budget(cost=0.35)), QUESTION))
    assert (found.reason, found.attempts, found.cost, found.unpriced) == ("cost", 3, pytest.approx(0.3), [])


def test_a_model_without_a_price(mode):
    model = runaway(model_name="no-such-model")
    assert report(mode.invoke(looping(mode, model, Budget(attempts=1)), QUESTION)).unpriced == ["no-such-model"]
    for graph in (
        looping(mode, model, Budget(cost=1)),
        graph_of(bounded(Budget(cost=1))(model_node(mode, model))),
    ):
        model.calls = 0
        with pytest.raises(UsageError, match=r"set_price\('no-such-model'"):
            mode.invoke(graph, QUESTION)
        assert model.calls == 1
