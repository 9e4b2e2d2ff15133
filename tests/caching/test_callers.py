"""Without a scope, only callers that are alike share a result."""

import functools
import sqlite3
import threading
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated
from uuid import uuid4

import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolArg, InjectedToolCallId, tool
from langgraph.cache.memory import InMemoryCache
from langgraph.cache.sqlite import SqliteCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_config
from langgraph.func import entrypoint, task
from langgraph.prebuilt import InjectedState, InjectedStore, ToolNode, ToolRuntime
from langgraph.runtime import Runtime, get_runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from pydantic import BaseModel, SecretStr

from langgraph_bounded import Budget, EvictingCache, cache_policy, cached, with_budget

from .graphs import Chat, answering, one_node, thread

TENANTS = ["acme", "globex", "acme"]


@dataclass(frozen=True)
class Context:
    tenant: object
    request_id: int = 0


class Secret(BaseModel):
    key: SecretStr


def user(identity, *permissions):
    """Like the server's, it has more on it than can be keyed."""
    return SimpleNamespace(identity=identity, permissions=permissions, session=threading.Lock())


# From a tenant and the call's number: the values under `configurable`, and the context.
WAYS = {
    "configurable": lambda tenant, n: ({"tenant": tenant, "run_id": n, "langgraph_request_id": n}, None),
    "secret": lambda tenant, n: ({"__key": tenant}, None),
    "dataclass": lambda tenant, n: ({}, Context(tenant, request_id=n)),
    "model": lambda tenant, n: ({}, Secret(key=tenant)),
    "dict": lambda tenant, n: ({}, {"tenant": tenant, "thread_id": n}),
    "identity": lambda tenant, n: ({"langgraph_auth_user": user(tenant, *("ab", "ba")[n > 0])}, None),
    "permissions": lambda tenant, n: (
        {"langgraph_auth_user": {"identity": "a", "permissions": [tenant], "n": n}},
        None,
    ),
}


def by_decorator(node, **options):
    return one_node(cached("question")(node), **options)


def by_policy(node, **options):
    return one_node(node, policy=cache_policy("question"), cache=InMemoryCache(), **options)


def in_a_bounded_subgraph(node, **options):
    return with_budget(one_node(by_policy(node), **options), Budget())


@pytest.mark.parametrize(
    ("way", "graph_of"),
    [(way, graph_of) for way in WAYS for graph_of in (by_decorator, by_policy)] + [("dict", in_a_bounded_subgraph)],
)
def test_another_tenant_misses_and_a_new_thread_hits(mode, way, graph_of):
    graph, answers = graph_of(mode.node(answering([])), checkpointer=InMemorySaver()), []
    for number, tenant in enumerate(TENANTS):
        values, context = WAYS[way](tenant, number)
        answers.append(mode.invoke(graph, {"question": "a"}, thread(str(number), **values), context=context)["answer"])
    assert answers == ["answer 1", "answer 2", "answer 1"]


def from_config(query: str, config: RunnableConfig):
    return config["configurable"]["tenant"]


def from_get_config(query: str):
    return get_config()["configurable"]["tenant"]


def from_runtime(query: str, runtime: ToolRuntime[Context | None]):
    return runtime.context.tenant


def from_get_runtime(
    query: str,
    call: Annotated[str, InjectedToolCallId],
    state: Annotated[dict, InjectedState],
    kept: Annotated[BaseStore, InjectedStore()],
):
    return get_runtime().context.tenant


@pytest.mark.parametrize("read", [from_config, from_get_config, from_runtime, from_get_runtime])
def test_a_tool_in_a_graph(mode, read, events):
    search = tool(cached("query", ttl=60)(mode.node(read)), description="Search.")
    graph = one_node(ToolNode([search]), Chat, checkpointer=InMemorySaver(), store=InMemoryStore())
    for number, tenant in enumerate(TENANTS):
        request = AIMessage(str(number), tool_calls=[{"name": search.name, "args": {"query": "a"}, "id": str(number)}])
        config, context = (thread(str(number)), Context(tenant))
        if "config" in read.__name__:
            config, context = thread(str(number), tenant=tenant), None
        assert mode.invoke(graph, {"messages": [request]}, config, context=context)["messages"][-1].content == tenant
    assert len(events("cache_hit")) == 1


def hidden(query, who: Annotated[dict, InjectedToolArg]): ...


def hidden_namesake(query, writer: Annotated[str, InjectedToolArg]): ...


def configured(query, config: RunnableConfig): ...


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (lambda query, tenant="acme": None, lambda tenant: ("a", tenant)),
        (lambda who, query: None, lambda tenant: ({"tenant": tenant}, "a")),
        (lambda query, *more: None, lambda tenant: ("a", tenant)),
        (lambda query, thread_id: None, lambda tenant: ("a", tenant)),
        (lambda query, runtime: None, lambda tenant: ("a", Runtime(context=tenant))),
        (hidden, lambda tenant: ("a", {"metadata": tenant})),
        (hidden_namesake, lambda tenant: ("a", tenant)),
        (configured, lambda tenant: ("a", thread(uuid4(), tenant=tenant))),
        (configured, lambda tenant: ("a", {"configurable": {}, "tenant": tenant})),
    ],
)
def test_a_parameter_that_is_not_named(mode, function, arguments):
    calls = []
    counting = functools.wraps(function)(lambda *args: calls.append(1) or len(calls))
    function = cached("query")(mode.node(counting))
    assert [mode.call(function, *arguments(tenant)) for tenant in TENANTS] == [1, 2, 1]


def test_a_config_that_is_passed_does_not_hide_the_runs(mode):
    helper = cached("query")(lambda query, config: from_get_config(query))
    graph = one_node(mode.node(lambda state: {"answer": helper("a", {"configurable": {"model": "small"}})}))
    assert [mode.invoke(graph, {}, thread("1", tenant=tenant))["answer"] for tenant in TENANTS] == TENANTS


def test_a_task(mode):
    calls = []
    search = task(cache_policy=cache_policy())(mode.node(lambda query: calls.append(1) or from_get_config(query)))

    async def awaiting(query):
        return await search(query)

    graph = entrypoint(cache=EvictingCache())(awaiting if mode.is_async else lambda query: search(query).result())
    assert ([mode.invoke(graph, "a", thread("1", tenant=tenant)) for tenant in TENANTS], len(calls)) == (TENANTS, 2)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_tasks_argument_that_is_not_named(by_keyword):
    calls = []
    search = task(cache_policy=cache_policy("query"))(lambda job, tenant: calls.append(1) or tenant)

    @entrypoint(cache=EvictingCache())
    def graph(tenant):
        job = {"query": "a", "number": len(calls)}
        return (search(job, tenant=tenant) if by_keyword else search(job, tenant)).result()

    assert ([graph.invoke(tenant) for tenant in TENANTS], len(calls)) == (TENANTS, 2)


def test_a_tools_argument_is_no_state(mode, events):
    def search(request: dict):
        return request["tenant"]

    search = tool(cached("query")(mode.node(search)), description="Search.")
    assert [mode.invoke(search, {"request": {"query": "a", "tenant": tenant}}) for tenant in TENANTS] == TENANTS
    assert len(events("cache_hit")) == 1


def test_instances_and_partials_that_share_a_cache_and_a_name(mode, events):
    shared = cached("query", cache=EvictingCache(), name="search")

    @dataclass
    class Index:
        tenant: str
        search = shared(mode.node(lambda self, query: self.tenant))

    bound = [shared(functools.partial(mode.node(lambda query, of: of[0]), of=[tenant])) for tenant in TENANTS]
    assert [mode.call(Index(tenant).search, "a") for tenant in TENANTS] == TENANTS
    assert ([mode.call(function, "a") for function in bound], len(events("cache_hit"))) == (TENANTS, 2)


@pytest.mark.parametrize("graph_of", [by_decorator, by_policy])
@pytest.mark.parametrize("where", ["configurable['db']", "context"])
def test_what_cannot_be_keyed_is_not_cached_and_is_named_once(mode, events, graph_of, where):
    graph, lock = graph_of(mode.node(answering([]))), threading.Lock()
    options = {"context": Context(["private", lock])} if where == "context" else {"config": thread("1", db=lock)}
    assert [mode.invoke(graph, {"question": "a"}, **options)["answer"] for _ in range(2)] == ["answer 1", "answer 2"]
    [warning] = [record.getMessage() for record in events("cache_error")]
    assert (where in warning, "scope=" in warning, "private" in warning) == (True, True, False)


def test_a_store_that_is_passed_by_hand_cannot_be_keyed(mode, events):
    recall, stores = cached("query")(mode.node(lambda query, store: id(store))), [InMemoryStore(), InMemoryStore()]
    assert [mode.call(recall, "a", store) for store in stores] == list(map(id, stores))
    assert ["store" in record.getMessage() for record in events("cache_error")] == [True]


def test_the_global_scope_shares_with_everyone(mode, events):
    graph = one_node(cached("question", scope="global")(mode.node(answering([]))))
    configs = [thread("1", tenant=tenant, db=threading.Lock()) for tenant in TENANTS]
    assert {mode.invoke(graph, {"question": "a"}, config)["answer"] for config in configs} == {"answer 1"}
    assert events("cache_error") == []


@pytest.mark.parametrize("scope", [None, "global"])
@pytest.mark.parametrize("stored", ["1", "2"])
def test_an_entry_of_an_earlier_format_is_a_quiet_miss(tmp_path, events, stored, scope):
    with closing(sqlite3.connect(tmp_path / "cache.db")) as connection:
        connection.executescript((Path(__file__).parent / f"formats/{stored}.sqlite.sql").read_text())
    cache = SqliteCache(path=str(tmp_path / "cache.db"))
    function = cached("x", cache=cache, name="count", scope=scope)(lambda x: "new")
    one_node(answering(calls := []), policy=cache_policy("question"), cache=cache).invoke({"question": "a"})
    assert (function(1), calls, events("cache_error")) == ("new", ["a"], [])
