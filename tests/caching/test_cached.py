import copy
import functools
import inspect
import json
import threading
import typing
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.runtime import Runtime
from langgraph.store.base import BaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, RetryPolicy, Send, StreamWriter, interrupt
from mcp.types import CallToolResult
from pydantic import BaseModel

from langgraph_bounded import BoundedError, EvictingCache, cached

from .graphs import Chat, Question, answering, one_node, thread


def test_computed_then_served_then_expired(mode, advance, events):
    calls, answers = [], []
    graph = one_node(cached("question", ttl=60)(mode.node(answering(calls))))
    for seconds in (0, 40, 40):
        advance(seconds)
        answers.append(mode.invoke(graph, {"question": "private", "user": seconds})["answer"])
    assert answers == ["answer 1", "answer 1", "answer 2"]
    [hit] = events("cache_hit")
    assert (hit.bounded_name, hit.bounded_age >= 40) == ("answer", True)
    assert "private" not in str(vars(hit))


def test_only_equal_values_hit(mode):
    calls = []
    graph = one_node(cached("question")(mode.node(answering(calls))))
    for question in [1, 1.0, True, "1", " 1", None] * 2:
        mode.invoke(graph, {"question": question})
    assert len(calls) == 6


@pytest.mark.parametrize("result", [None, 0, "", [], {}, False])
def test_an_empty_result_is_cached(mode, result):
    calls = []
    function = cached("x")(mode.node(lambda x: calls.append(x) or result))
    assert ([mode.call(function, 1), mode.call(function, x=1)], calls) == ([result, result], [1])


def test_changing_a_result_does_not_change_the_next_hit(mode, cache):
    function = cached("x", cache=cache, name="rows")(mode.node(lambda x: {"rows": [[x]]}))
    for _ in range(3):
        result = mode.call(function, 1)
        assert result == {"rows": [[1]]}
        result["rows"][0].append("changed")


def test_the_key_is_taken_before_the_function_changes_its_argument(mode):
    function = cached("stack")(mode.node(lambda stack: stack.pop()))
    assert [mode.call(function, stack) for stack in ([1, 2], [1], [1, 2])] == [2, 1, 2]


class PydanticState(BaseModel):
    question: str
    answer: str | None = None
    bounded_example: dict | None = None


@dataclass
class DataclassState:
    question: str
    answer: str | None = None
    bounded_example: dict | None = None


@pytest.mark.parametrize("schema", [PydanticState, DataclassState])
@pytest.mark.parametrize("field", ["question", "state"])
def test_models_and_dataclasses_as_state_and_result(mode, schema, field):
    calls = []

    @cached(field)
    @mode.node
    def node(state):
        calls.append(1)
        return schema(question=state.question, answer="yes", bounded_example={"tokens": 100})

    graph = one_node(node, schema)
    mode.invoke(graph, {"question": "a", "bounded_example": {"tokens": 1}})
    hit = mode.invoke(graph, {"question": "a"})
    assert (hit["answer"], hit.get("bounded_example"), len(calls)) == ("yes", None, 1)


@pytest.mark.parametrize(
    "shape",
    [
        dict,
        lambda u: Command(update=u),
        lambda u: [Command(update=u)],
        lambda u: Command(update=[*u.items()]),
    ],
)
def test_the_librarys_own_keys_are_not_replayed(mode, shape):
    node = cached("question")(mode.node(lambda state: shape({"answer": "a", "bounded_example": {"n": 1}})))
    graph = one_node(node, DataclassState)
    states = [mode.invoke(graph, {"question": "a"}) for _ in range(2)]
    assert [(s["answer"], s.get("bounded_example")) for s in states] == [("a", {"n": 1}), ("a", None)]


@pytest.mark.parametrize("in_place", [False, True])
def test_a_node_that_returns_its_whole_state_does_not_leak_the_other_fields(mode, cache, in_place):
    calls = []

    @cached("question", cache=cache, name="whole")
    @mode.node
    def node(state):
        calls.append(1)
        result = state if in_place else dict(state)
        result["answer"] = "yes"
        return result

    for user in ("ann", "ann", "bob"):
        state = mode.invoke(one_node(node), {"question": "a", "user": user})
        assert state == {"question": "a", "user": user, "answer": "yes"}
    assert len(calls) == 2


def test_a_state_that_is_sent_on_is_this_calls_own(mode, cache):
    calls = []

    @cached("question", cache=cache, name="send")
    @mode.node
    def node(state):
        calls.append(1)
        return Command(goto=[Send("worker", {**state})])

    for user, spent in [("ann", 1), ("ann", 2), ("bob", 3)]:
        state = {"question": "a", "user": user, "bounded_example": {"tokens": spent}}
        assert mode.call(node, state).goto == [Send("worker", state)]
    assert len(calls) == 2


class Account(BaseModel):
    owner: str


class Visit(BaseModel):
    question: str
    accounts: list[Account]
    answers: list[str] = []


@pytest.mark.parametrize(
    "answered",
    [
        lambda state: {**state.model_dump(), "answers": ["new"]},
        lambda state: {**copy.deepcopy(dict(state)), "answers": ["new"]},
        lambda state: state.model_copy(update={"answers": ["new"]}, deep=True),
    ],
)
def test_a_copy_of_the_state_does_not_reach_another_caller(mode, answered):
    calls = []
    node = cached("question")(mode.node(lambda state: calls.append(1) or answered(state)))
    for owner, old in [("ann", []), ("ann", ["old"]), ("bob", [])]:
        visit = Visit(question="a", accounts=[Account(owner=owner)], answers=old)
        assert Visit(**dict(mode.call(node, visit))).accounts == visit.accounts
    assert len(calls) == 2


def test_an_update_that_equals_the_old_value_is_still_replayed(mode):
    calls = []
    graph = one_node(cached("question")(mode.node(lambda state: calls.append(1) or {"approved": False})))
    assert [mode.invoke(graph, {"question": 1, "approved": old})["approved"] for old in (False, True)] == [False] * 2
    assert len(calls) == 1


def test_a_failure_is_not_cached_but_the_retry_after_it_is(mode):
    calls = []

    @cached("question")
    @mode.node
    def flaky(state):
        calls.append(1)
        if len(calls) < 3:
            raise ConnectionError
        return {"answer": "yes"}

    graph = one_node(flaky, retry=RetryPolicy(max_attempts=2, initial_interval=0, jitter=False))
    with pytest.raises(ConnectionError):
        mode.invoke(graph, {"question": "a"})
    calls.pop()
    assert [mode.invoke(graph, {"question": "a"})["answer"] for _ in range(2)] == ["yes", "yes"]
    assert len(calls) == 3


@pytest.mark.parametrize("error", [StopIteration(), KeyboardInterrupt(), GeneratorExit()])
def test_the_caller_sees_its_own_exception(error):
    @cached("x")
    def function(x):
        raise error

    for _ in range(2):
        with pytest.raises(type(error)) as caught:
            function(1)
        assert caught.value is error


def test_an_error_message_for_the_model_is_not_cached(mode):
    statuses = iter(["error", "success"])
    function = cached("x")(mode.node(lambda x: ToolMessage("", tool_call_id="a", status=next(statuses))))
    assert [mode.call(function, 1).status for _ in range(3)] == ["error", "success", "success"]


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize("where", ["node", "subgraph", "task"])
def test_neither_an_interrupt_nor_its_answer_is_cached(mode, where, by_id):
    def ask(state):
        return {"answer": interrupt("Approve?")}

    inner = {
        "node": lambda state: ask(state),
        "subgraph": lambda state: one_node(ask).invoke(state),
        "task": lambda state: task(ask)(state).result(),
    }[where]

    async def in_task(state):
        return await task(ask)(state)

    node = in_task if mode.is_async and where == "task" else mode.node(inner)
    graph = one_node(cached("question")(node), checkpointer=InMemorySaver())
    for person, answer in [("ann", "yes"), ("bob", "no")]:
        [asked] = mode.invoke(graph, {"question": "a"}, thread(person))["__interrupt__"]
        resume = Command(resume={asked.id: answer} if by_id else answer)
        assert mode.invoke(graph, resume, thread(person))["answer"] == answer


def test_a_hit_does_not_skip_a_breakpoint_in_a_subgraph(mode):
    calls = []
    subgraph = one_node(answering(calls), interrupt_before=["node"])
    node = cached("question")(mode.node(lambda state: subgraph.invoke(state)))
    graph = one_node(node, checkpointer=InMemorySaver())
    for person in ("ann", "bob"):
        assert "answer" not in mode.invoke(graph, {"question": "a"}, thread(person))
        assert mode.invoke(graph, None, thread(person))["answer"] == f"answer {len(calls)}"


def test_a_node_after_a_breakpoint_is_cached(mode):
    calls = []
    node = cached("question")(mode.node(answering(calls)))
    graph = one_node(node, checkpointer=InMemorySaver(), interrupt_before=["node"])
    for person in ("ann", "bob"):
        mode.invoke(graph, {"question": "a"}, thread(person))
        assert mode.invoke(graph, None, thread(person))["answer"] == "answer 1"


def test_work_before_and_after_an_interrupt_is_cached(mode):
    calls = []
    draft = cached("text")(lambda text: calls.append(text))

    def approve(state):
        draft("before")
        return {"approved": interrupt("Approve?")}

    builder = StateGraph(Question).add_edge(START, "approve")
    builder.add_sequence([approve, ("after", cached("question")(mode.node(answering(calls))))])
    graph = one_node(builder.compile(), checkpointer=InMemorySaver())
    for person in ("ann", "bob"):
        mode.invoke(graph, {"question": "after"}, thread(person))
        mode.invoke(graph, Command(resume=True), thread(person))
    assert calls == ["before", "after"]


def test_thread_scope(mode):
    calls = []
    graph = one_node(cached("question", scope="thread")(mode.node(answering(calls))))
    answers = [mode.invoke(graph, {"question": "a"}, thread(name))["answer"] for name in "aba"]
    assert answers == ["answer 1", "answer 2", "answer 1"]
    with pytest.raises(BoundedError, match="thread_id"):
        mode.invoke(graph, {"question": "a"})


@pytest.mark.parametrize(("state", "why"), [({}, "neither"), ({"user": threading.Lock()}, "lock")])
def test_a_bad_field_is_named_before_the_node_runs(mode, state, why):
    calls = []
    graph = one_node(cached("question", "user")(mode.node(answering(calls))))
    with pytest.raises(BoundedError, match=f"'user'.*{why}"):
        mode.invoke(graph, {"question": "a", **state})
    assert calls == []


def test_a_result_that_cannot_be_copied_is_returned_with_a_warning(mode, events):
    function = cached("x", name="locks")(mode.node(lambda x: threading.Lock()))
    assert mode.call(function, 1) is not mode.call(function, 1)
    assert [(r.bounded_name, r.bounded_action) for r in events("cache_error")] == [("locks", "store")] * 2


def test_each_instance_has_its_own_results(mode):
    calls = []

    @dataclass(slots=True)
    class Shop:
        price: int

        @cached("item")
        @mode.node
        def quote(self, item):
            calls.append(item)
            return self.price

    assert [mode.call(Shop(price).quote, "tea") for price in range(5)] == list(range(5))
    shop = Shop(9)
    assert (mode.call(shop.quote, "tea"), mode.call(shop.quote, item="tea"), len(calls)) == (9, 9, 6)


def test_partials_and_callable_objects(mode):
    calls = []

    class Node:
        @mode.node
        def __call__(self, state):
            return answering(calls)(state)

    partial = functools.partial(mode.node(lambda state, seen: answering(seen)(state)), seen=calls)
    for function in (Node(), partial):
        graph = one_node(cached("question")(function))
        assert mode.invoke(graph, {"question": "a"}) == mode.invoke(graph, {"question": "a"})
    assert len(calls) == 2


def test_langgraph_still_reads_and_injects_everything(mode):
    @cached("question")
    @mode.node
    def look_up(
        state: Question, config: RunnableConfig, runtime: Runtime, store: BaseStore, writer: StreamWriter
    ) -> Command[Literal["next"]]:
        """Look it up."""
        writer("working")
        return Command(update={"answer": (config["configurable"]["thread_id"], runtime.store is store)}, goto="next")

    assert (look_up.__doc__, inspect.iscoroutinefunction(look_up)) == ("Look it up.", mode.is_async)
    assert typing.get_type_hints(look_up)["state"] is Question
    builder = StateGraph(Question).add_node(look_up).add_node("next", lambda state: {"approved": True})
    graph = builder.add_edge(START, "look_up").compile(store=InMemoryStore())
    assert ("look_up", "next") in {(edge.source, edge.target) for edge in graph.get_graph().edges}
    assert mode.stream(graph, {"question": "a"}, thread("1"), stream_mode="custom") == ["working"]
    hit = mode.invoke(graph, {"question": "a"}, thread("2"))
    assert hit == {"question": "a", "answer": ("1", True), "approved": True}


def test_a_subgraph_is_still_found_under_two_decorators(mode):
    subgraph = one_node(answering([]))
    node = cached("question")(mode.node(lambda state: subgraph.invoke(state)))
    assert [found for _, found in one_node(node).get_subgraphs()] == [subgraph]


def use_tool(mode, the_tool, call_id, state=None, **args):
    request = AIMessage("", tool_calls=[{"name": the_tool.name, "args": args, "id": call_id}])
    graph = one_node(ToolNode([the_tool]), Chat)
    return mode.invoke(graph, {"messages": [request], **(state or {})})["messages"][-1]


def test_a_tool_with_defaults_and_an_artifact(mode, cache):
    calls = []

    @tool(response_format="content_and_artifact")
    @cached("query", "limit", cache=cache, name="search")
    @mode.node
    def search(query: str, limit: int = 5):
        """Search."""
        calls.append(query)
        return "found", {"limit": limit}

    assert set(search.args) == {"query", "limit"}
    use_tool(mode, search, "first", query="a")
    hit = use_tool(mode, search, "second", query="a", limit=5)
    assert (hit.content, hit.artifact, hit.tool_call_id, calls) == ("found", {"limit": 5}, "second", ["a"])


def test_a_tools_command_answers_the_current_call(mode, cache):
    calls = []

    @tool
    @cached("query", cache=cache, name="search")
    @mode.node
    def search(query: str, call: Annotated[str, InjectedToolCallId], state: Annotated[dict, InjectedState]):
        """Search."""
        calls.append(query)
        return Command(update={"messages": [ToolMessage("found", tool_call_id=call)]})

    results = [use_tool(mode, search, call_id, query="a") for call_id in ("first", "second")]
    assert ([result.tool_call_id for result in results], calls) == (["first", "second"], ["a"])


def generator(x):
    yield x


def word(text: str):
    """A tool."""


@pytest.mark.parametrize(
    ("make", "error", "fix"),
    [
        (lambda: cached(word), TypeError, r'@cached\("question"'),
        (lambda: cached("x", cache=EvictingCache()), ValueError, "name="),
        (lambda: cached("x", cache={}, name="a"), TypeError, "BaseCache"),
        (lambda: cached("x", name=" "), ValueError, "name"),
        (lambda: cached("x", name=1), TypeError, "name"),
        (lambda: cached("x", scope="user"), ValueError, "thread"),
        (lambda: cached("x")(generator), TypeError, "Return a list"),
        (lambda: cached("text")(tool(word)), TypeError, "under @tool"),
        (lambda: cached("txet")(word), ValueError, "Use one of: text"),
    ],
)
def test_bad_arguments(make, error, fix):
    with pytest.raises(error, match=fix):
        make()


@pytest.mark.parametrize("caller", ["ToolNode", "a node", "no graph"])
def test_data_is_kept_whole_whatever_its_keys_are_called(mode, cache, caller):
    calls = []

    @cached("city", cache=cache, name="rivers")
    @mode.node
    def rivers(city: str):
        """Look it up."""
        calls.append(city)
        return {"bounded_by": "Elbe"}

    ask = {
        "ToolNode": lambda: json.loads(use_tool(mode, tool(rivers), "call", city="Hamburg").content),
        "a node": lambda: one_node(lambda state: {"answer": mode.call(rivers, "Hamburg")}).invoke({})["answer"],
        "no graph": lambda: mode.call(rivers, "Hamburg"),
    }[caller]
    assert ([ask(), ask()], calls) == ([{"bounded_by": "Elbe"}] * 2, ["Hamburg"])


@pytest.mark.parametrize("field", ["state", "name"])
def test_such_a_key_in_a_tools_argument_does_not_reach_another_caller(mode, field):
    calls = []

    @tool
    @cached(field)
    @mode.node
    def describe(state: dict):
        """Describe it."""
        calls.append(1)
        return {**state, "country": "Germany"}

    for river in ("Elbe", "Elbe", "Rhine"):
        request = {"name": "describe", "args": {"state": {"name": "Hesse", "bounded_by": river}}, "id": "call"}
        state = mode.invoke(one_node(ToolNode([describe]), Chat), {"messages": [AIMessage("", tool_calls=[request])]})
        assert json.loads(state["messages"][-1].content)["bounded_by"] == river
    assert len(calls) == 2


def test_a_partial_of_an_object_hits(mode):
    calls = []

    class Search:
        @mode.node
        def __call__(self, query, limit):
            calls.append(query)
            return [query] * limit

    search = cached("query")(functools.partial(Search(), limit=2))
    assert ([mode.call(search, "a") for _ in range(2)], calls) == ([["a", "a"]] * 2, ["a"])
    assert search.__name__ == "Search"


@pytest.mark.parametrize(
    "unfinished",
    [
        AIMessage("", response_metadata={"finish_reason": "MALFORMED_FUNCTION_CALL"}),
        AIMessage("", response_metadata={"finish_reason": "length"}),
        AIMessage("", response_metadata={"finish_reason": "content_filter"}),
        AIMessage("Searching", response_metadata={"stop_reason": "pause_turn"}),
        AIMessage("", invalid_tool_calls=[{"name": "pay", "args": "{", "id": "a", "error": None}]),
    ],
)
@pytest.mark.parametrize("shape", [lambda m: m, lambda m: {"messages": [m]}, lambda m: Command(update={"messages": m})])
def test_an_unfinished_reply_is_not_cached(mode, unfinished, shape):
    replies = [unfinished, AIMessage("Done"), AIMessage("Never asked for")]
    function = cached("x")(mode.node(lambda x: shape(replies.pop(0))))
    for _ in range(3):
        mode.call(function, 1)
    assert len(replies) == 1


def test_an_unfinished_reply_that_was_made_good_does_not_prevent_caching(mode):
    calls = []
    replies = [AIMessage("", response_metadata={"finish_reason": "length"}), AIMessage("Done")]
    function = cached("x")(mode.node(lambda x: calls.append(x) or {"messages": replies}))
    assert ([mode.call(function, 1)["messages"][-1].content for _ in range(2)], calls) == (["Done"] * 2, [1])


@pytest.mark.parametrize(("is_error", "runs"), [(True, 2), (False, 1)])
def test_an_mcp_clients_error_result_is_not_stored(mode, is_error, runs):
    calls = []
    search = cached("query")(mode.node(lambda query: calls.append(1) or CallToolResult(content=[], isError=is_error)))
    for _ in range(2):
        mode.call(search, "a")
    assert len(calls) == runs
