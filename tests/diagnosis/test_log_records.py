"""`docs/logging.md` against the source and against real records, none of which holds a planted secret."""

import ast
import logging
import re
import threading
from contextlib import suppress
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langgraph.cache.memory import InMemoryCache
from langgraph.graph import END, MessagesState, StateGraph

import langgraph_bounded
from langgraph_bounded import (
    Budget,
    Quota,
    cached,
    classify,
    explain,
    failure_handler,
    idempotent,
    open_ledger,
    retry_policy,
    retrying,
    stop_node,
)
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call, virtual_clock

from .graphs import bounded, build

SECRET = "hunter2-swordfish"
PAGE = (Path(__file__).parents[2] / "docs" / "logging.md").read_text(encoding="utf-8")
EVENTS = {
    event: (level, set(re.findall(r"`(\w+)`", fields)))
    for event, level, fields in re.findall(r"^\| `(\w+)` \| ([A-Z]+) \|.*\| (.*) \|$", PAGE, re.M)
}


def logging_calls():
    """Each call in the source that is given a level and an event, with its keywords."""
    for path in Path(langgraph_bounded.__file__).parent.rglob("*.py"):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            match call:
                case ast.Call(args=[ast.Attribute(ast.Name("logging"), level), ast.Constant(event), *_]):
                    yield event, level, {keyword.arg for keyword in call.keywords} - {None}
                case ast.Call(func=ast.Attribute(attr="log_failure"), args=[ast.Constant(event), *_]):
                    yield event, "WARNING", set()  # A lease logs these. The last test checks their level and fields.


def test_the_page_has_every_event_of_the_source_and_explains_every_field():
    calls = list(logging_calls())
    assert {event: level for event, level, _ in calls} == {event: row[0] for event, row in EVENTS.items()}
    for event, _, keywords in calls:
        assert keywords <= EVENTS[event][1]
    explained = re.findall(r"^\| (`.*?) \|", PAGE.partition("## Fields")[2], re.M)
    assert set(re.findall(r"\w+", " ".join(explained))) == set().union(*(row[1] for row in EVENTS.values()))


def fail(*args, **kwargs):
    raise ConnectionResetError(SECRET)


def stops_and_retries(mode):
    def search(query: str) -> str:
        """Search."""
        return SECRET

    question = {"messages": [("user", SECRET)]}
    nodes = {
        "a": lambda state: {"messages": [AIMessage(SECRET)]},
        "b": {"action": fail, "retry_policy": retry_policy(), "error_handler": failure_handler(goto="stop")},
        "stop": stop_node(model=ScriptedModel([ValueError(SECRET)])),
    }
    graph = build("a b stop", nodes=nodes, a=bounded("a", END, on_exhausted="b")).compile()
    model = ScriptedModel([ConnectionResetError(SECRET), tool_call("search", query=SECRET)])
    agent = create_agent(model, [search], middleware=[BoundedMiddleware(Budget(repeats=2)), TransientRetryMiddleware()])
    for each in (graph, agent):
        assert SECRET not in explain(mode.invoke(each, question))
    stuck = create_agent(ScriptedModel([tool_call("search", query=SECRET)]), [search])
    calls_it = StateGraph(MessagesState).add_node("a", lambda state: fail(stuck.invoke(state))).set_entry_point("a")
    mode.invoke(langgraph_bounded.with_budget(calls_it.compile(), Budget(attempts=2)), question)
    with suppress(ConnectionResetError):
        mode.call(retrying()(mode.node(fail)), SECRET)
    classify(ValueError(SECRET), [fail])


def caching(mode):
    broken = InMemoryCache()
    broken.get = broken.aget = fail
    for options in ({}, {"cache": broken, "name": "shared"}):
        echo = cached("text", **options)(mode.node(lambda text: text))
        assert mode.call(echo, SECRET) == mode.call(echo, SECRET)


def writes(mode, caplog):
    def twice(body, **options):
        with open_ledger("memory://") as ledger:
            guard = idempotent("w", ledger=ledger, key="key", scope="global", **options)
            write = guard(mode.node(lambda key: body(ledger)))
            for _ in range(2):
                with suppress(ConnectionResetError, langgraph_bounded.BoundedError):
                    mode.call(write, SECRET)

    def outlive_the_lease(ledger):
        with virtual_clock() as clock:
            clock.advance(3600)
            ledger.release(*ledger.unknown())

    def lose_the_ledger(ledger):
        noticed = threading.Event()
        caplog.handler.addFilter(lambda record: noticed.set() or True)
        ledger.replace = fail
        assert noticed.wait(30)
        fail()

    twice(lambda ledger: SECRET)
    twice(lambda ledger: (SECRET for _ in ()).__next__)
    twice(fail, on_unknown="retry")
    twice(fail, reconcile=lambda key: SECRET)
    twice(outlive_the_lease)
    twice(lose_the_ledger, lease=0.3)


def quotas(mode):
    tried = langgraph_bounded.with_budget(
        create_agent(ScriptedModel([SECRET], model_name="rare")), Budget(cost=1, enforce=False)
    )
    mode.invoke(tried, {"messages": [("user", SECRET)]})
    with open_ledger("memory://") as ledger:
        budget = Budget(quotas=[Quota("daily", ledger=ledger, scope="global", tokens=1000)])
        model = ScriptedModel(lambda messages: ledger.close() or SECRET)
        mode.invoke(create_agent(model, middleware=[BoundedMiddleware(budget)]), {"messages": [("user", SECRET)]})


@pytest.fixture
def records(mode, caplog):
    caplog.set_level(logging.DEBUG, "langgraph_bounded")
    with virtual_clock():
        stops_and_retries(mode)
    caching(mode)
    quotas(mode)
    writes(mode, caplog)
    caplog.handler.filters.clear()
    return [record for record in caplog.records if record.name.startswith("langgraph_bounded")]


def test_real_records_have_the_documented_fields_and_no_secret(records):
    # These two need a Redis server and a store under load. Their fields are keywords, which the test above reads.
    assert {record.bounded_event for record in records} == EVENTS.keys() - {"ledger_unsafe", "leases_behind"}
    for record in records:
        fields = {name.removeprefix("bounded_") for name in vars(record) if name.startswith("bounded_")}
        assert (record.levelname, fields - {"event"}) == EVENTS[record.bounded_event]
        assert SECRET not in f"{logging.Formatter().format(record)} {vars(record)}"
