"""After a stop, each provider accepts what its real client sends: for the wrap-up, and on the next turns."""

import functools
import itertools
import operator
from typing import Annotated

import pytest
from langchain.agents import AgentState, create_agent
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage
from langchain_core.tools import tool
from langchain_openai import custom_tool
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphRecursionError
from langgraph.graph import START, StateGraph, add_messages
from langgraph.prebuilt import tools_condition
from langgraph.types import Command

from langgraph_bounded import BoundedState, Budget, bounded_router, metered, report, start_node, stop_node, tool_node
from langgraph_bounded.middleware import BoundedMiddleware

from ..support.loops import QUESTION, as_agent, figures, model_node, thread, verdict, weather
from ..support.pairs import in_pairs
from ..support.provider import CLIENTS
from .support import DELIVERIES, FORMS, all_forms, both_forms, known_warnings, run

pytestmark = known_warnings

CALL = ("weather", '{"city": "Oslo"}')
ASKING = {"thinking": True, "calls": [CALL, CALL]}
HELLO = {"messages": [("user", "Hello?")]}
ONCE, TWICE = Budget(attempts=1), Budget(attempts=2)
# LangChain's standard blocks are what `output_version="v1"` asks for, and what its event protocol always gives.
shapes = pytest.mark.parametrize(
    ("delivery", "fields"),
    [*((delivery, {}) for delivery in DELIVERIES), ("whole", {"output_version": "v1"})],
    ids=[*DELIVERIES, "v1"],
)


def takes_more_turns(mode, delivery, provider, graph, config):
    """Two, since the first one's thinking is signed for the history as it was mended."""
    provider.script({"thinking": True, "text": "Welcome back."})
    for _ in range(2):
        result = run(mode, delivery, graph, HELLO, config)
        assert (result["messages"][-1].text.strip(), verdict(result)) == ("Welcome back.", ("completed", None))
    assert provider.faults == []
    return result["messages"]


@in_pairs
@both_forms
@shapes
@pytest.mark.parametrize("client", CLIENTS)
def test_a_wrap_up_after_thinking(mode, form, provider, client, delivery, fields):
    provider.script(ASKING, ASKING, {"thinking": True, "text": "Rain?"})
    graph = form(mode, getattr(provider, client)(**fields), TWICE, wrap_up=True, checkpointer=InMemorySaver())
    config = thread()
    result = run(mode, delivery, graph, QUESTION, config)
    assert (result["messages"][-1].text.strip(), verdict(result)) == ("Rain?", ("limit_reached", "attempts"))
    takes_more_turns(mode, delivery, provider, graph, config)
    assert "Rain?" in str(provider.requests[-1])


def test_a_wrap_up_leaves_the_stored_thinking_alone(mode, provider):
    provider.script(ASKING, {"text": "Rain?"})
    agent = create_agent(provider.anthropic(), [weather], middleware=[BoundedMiddleware(ONCE, wrap_up=True)])
    assert mode.invoke(agent, QUESTION)["messages"][1].content[0]["type"] == "thinking"


@both_forms
def test_a_filtered_wrap_up_gives_way_to_the_notice(mode, form, provider):
    provider.script(ASKING, {"text": "First, take", "finish": "content_filter"})
    result = mode.invoke(form(mode, provider.openai(), ONCE, wrap_up=True, message="Sorry."), QUESTION)
    assert result["messages"][-1].text == "Sorry."


STOPS = {
    "attempts": TWICE,
    "tokens": Budget(tokens=250),
    "tool_calls": Budget(tool_calls=3),
    "no_progress": Budget(repeats=2),
    "deadline": Budget(deadline=900),
    "abandoned": ONCE,
    "crash": TWICE,
}


def forms_with_stops(*stops, not_wrapped="abandoned"):
    """Each form with each stop, but for one that `with_budget` lacks. A turn is abandoned at its `ask`."""
    pairs = [(name, stop) for name in FORMS for stop in stops if (name, stop) != ("wrapped", not_wrapped)]
    return pytest.mark.parametrize(
        ("form", "stop"), [pytest.param(FORMS[name], stop, id=f"{name}-{stop}") for name, stop in pairs]
    )


def stopped(mode, form, provider, model, stop, delivery="whole", tools=(weather,)):
    """A graph, and a thread of it whose first turn has ended in that way."""
    if stop == "crash":
        tools = [tools[0].model_copy(update={"func": lambda *args, **kwargs: 1 / 0})]
    options = {"ask": True} if stop == "abandoned" else {}
    graph = form(mode, model, STOPS[stop], tools, checkpointer=InMemorySaver(), **options)
    config = thread()
    if stop == "crash":
        with pytest.raises(ZeroDivisionError):
            run(mode, delivery, graph, QUESTION, config)
    else:
        result = run(mode, delivery, graph, QUESTION, config)
        assert graph.get_state(config).interrupts if stop == "abandoned" else report(result).reason == stop
    return graph, config


@in_pairs
@all_forms
@pytest.mark.parametrize("stop", STOPS)
@pytest.mark.parametrize("delivery", DELIVERIES)
@pytest.mark.parametrize("client", CLIENTS)
def test_the_turns_after_each_kind_of_stop(mode, form, provider, client, delivery, stop, advance):
    if form is FORMS["wrapped"] and stop == "abandoned":  # It has no `ask` to abandon a turn at.
        form = as_agent
    provider.reply = lambda request: advance(600 * (stop == "deadline")) or ASKING
    provider.stream_usage = "once"
    graph, config = stopped(mode, form, provider, getattr(provider, client)(), stop, delivery)
    takes_more_turns(mode, delivery, provider, graph, config)


@custom_tool
def run_code(code: str) -> str:
    """Run Python."""
    return "27"


# Under `with_budget` the last round is whole, so that stop leaves no call to answer.
@in_pairs
@forms_with_stops("attempts", "crash", not_wrapped="attempts")
# LangChain's event protocol loses the call of a custom tool.
@pytest.mark.parametrize(("delivery", "fields"), [("whole", {}), ("chunks", {}), ("whole", {"output_version": "v1"})])
def test_a_call_of_a_custom_tool_gets_an_answer_of_its_kind(mode, form, provider, stop, delivery, fields):
    provider.script({"thinking": True, "calls": [("run_code", "print(3**3)")]})
    graph, config = stopped(mode, form, provider, provider.responses(**fields), stop, delivery, [run_code])
    answer = [
        message for message in takes_more_turns(mode, delivery, provider, graph, config) if message.type == "tool"
    ]
    sent = [item["output"] for item in provider.requests[-1]["input"] if item["type"] == "custom_tool_call_output"]
    assert sent[-1] == answer[-1].text
    assert sent[-1].startswith(("Not run", "Result unknown"))


def search(id):
    return {"type": "server_tool_use", "id": id, "name": "web_search", "input": {"query": "Oslo"}}


def found(id):
    return {"type": "web_search_tool_result", "tool_use_id": id, "content": []}


@in_pairs
@forms_with_stops("attempts", "abandoned", "crash")
@shapes
@pytest.mark.parametrize("from_code", [False, True])
def test_a_server_call_beside_a_tool_call_is_not_left_open(mode, form, provider, stop, delivery, fields, from_code):
    # The server runs a search that stands beside a tool call only when that call's result comes back.
    use = {"caller": {"type": "code_execution_20250825", "tool_id": "srvtoolu_2"}} if from_code else {}
    replies = [ASKING | {"blocks": [found("srvtoolu_1"), search("srvtoolu_2")], "use": use}]
    replies[:0] = [ASKING | {"blocks": [search("srvtoolu_1")]}]
    provider.script(*replies)
    graph, config = stopped(mode, form, provider, provider.anthropic(**fields), stop, delivery)
    takes_more_turns(mode, delivery, provider, graph, config)
    sent = str(provider.requests[-1])
    assert ("srvtoolu_1" in sent, "srvtoolu_2" in sent) == (stop == "attempts", False)


@both_forms
def test_a_server_call_stays_when_the_run_is_continued(mode, form, provider):
    provider.script(ASKING | {"blocks": [search("srvtoolu_1")]}, {"blocks": [found("srvtoolu_1")], "text": "Rain."})
    graph, config = stopped(mode, form, provider, provider.anthropic(), "abandoned")
    assert verdict(mode.invoke(graph, Command(resume=True), config)) == ("completed", None)
    takes_more_turns(mode, "whole", provider, graph, config)


@in_pairs
@all_forms
@pytest.mark.parametrize("call_id", ["same", ""])
def test_calls_that_share_an_id_count_as_calls(mode, form, provider, call_id):
    ran = itertools.count()
    counting = tool("weather", description="Counts.")(lambda city: next(ran))
    provider.script({"calls": [CALL] * 5, "call_id": call_id})
    graph, config = (
        form(mode, provider.openai(), Budget(tool_calls=4), [counting], checkpointer=InMemorySaver()),
        thread(),
    )
    assert (figures(mode.invoke(graph, QUESTION, config))[:2], next(ran)) == (("limit_reached", "tool_calls"), 0)
    takes_more_turns(mode, "whole", provider, graph, config)


@all_forms
def test_calls_that_ran_under_one_id_get_their_own_on_a_host_that_rejects_its_own_ids(mode, form, provider):
    provider.script({"calls": [CALL] * 3, "call_id": "same"})
    graph, config = form(mode, provider.openai(), TWICE, checkpointer=InMemorySaver()), thread()
    with pytest.raises(Exception, match="answers no open call"):
        mode.invoke(graph, QUESTION, config)
    provider.faults.clear()
    messages = takes_more_turns(mode, "whole", provider, graph, config)
    assert [(m.tool_call_id, m.text) for m in messages[2:5]] == [
        (id, "unavailable") for id in ("same", "same_2", "same_3")
    ]


@both_forms
def test_the_error_of_a_custom_tool_is_an_answer_of_its_kind(mode, form, provider):
    @custom_tool
    def run_code(code: str) -> str:
        """Run Python."""
        raise GraphRecursionError

    provider.script({"calls": [("run_code", "print(3**3)")]}, {"text": "It failed."})
    assert verdict(mode.invoke(form(mode, provider.responses(), TWICE, [run_code]), QUESTION)) == ("completed", None)
    assert provider.requests[1]["input"][-1]["output"].startswith("Error")


def test_a_warning_waits_until_no_server_call_is_open(mode, provider):
    searching, searched = (ASKING | {"blocks": [block("srvtoolu_1")]} for block in (search, found))
    provider.script(searching, searched, {"text": "Rain."})
    agent = as_agent(mode, provider.anthropic(), Budget(attempts=10), warn_at=0.1)
    assert verdict(mode.invoke(agent, QUESTION)) == ("completed", None)
    assert ["Budget notice" in str(request) for request in provider.requests] == [False, False, True]


def extend_in_place(old, new):
    old.extend(new)
    return old


def only_new_ids(old, new):
    return [*old, *(message for message in new if message.id is None or message.id not in {m.id for m in old})]


def rejecting_removals(old, new):
    if any(isinstance(message, RemoveMessage) for message in new):
        raise ValueError("The history is append-only.")
    return old + new


REDUCERS = {
    "add_messages": add_messages,
    "wrapped": lambda old, new: add_messages(old, new)[-100:],
    "operator.add": operator.add,
    "appending": lambda old, new: [*old, *new],
    "only_new_ids": only_new_ids,
    "rejecting_removals": rejecting_removals,
    "delta": DeltaChannel(lambda old, writes: [*old, *itertools.chain(*writes)]),
    "delta_by_id": DeltaChannel(lambda old, writes: functools.reduce(add_messages, writes, old)),
}


def graph_with(mode, model, reducer, tools):
    class Own(BoundedState):
        messages: Annotated[list, reducer]

    builder = StateGraph(Own).add_node("start", start_node()).add_node("tools", tool_node(tools))
    builder.add_node("llm", metered(model_node(mode, model.bind_tools(tools)))).add_node("stop", stop_node())
    builder.add_conditional_edges("llm", bounded_router(tools_condition, TWICE, on_exhausted="stop"))
    return builder.add_edge(START, "start").add_edge("start", "llm").add_edge("tools", "llm").compile(InMemorySaver())


def agent_with(mode, model, reducer, tools):
    class Own(AgentState):
        messages: Annotated[list, reducer]

    middleware = [BoundedMiddleware(TWICE)]
    return create_agent(model, tools, middleware=middleware, state_schema=Own, checkpointer=InMemorySaver())


@in_pairs
@pytest.mark.parametrize("form", [graph_with, agent_with])
@pytest.mark.parametrize("reducer", REDUCERS)
def test_any_reducer_after_an_abandoned_turn_and_after_a_stop(mode, form, provider, reducer):
    ran = itertools.count()
    crashing = tool("weather", description="Fails once.")(lambda city: 1 / next(ran))
    graph, config = form(mode, provider.anthropic(), REDUCERS[reducer], [crashing]), thread()
    asking = {"thinking": True, "calls": [CALL]}
    provider.script(asking, asking, asking | {"blocks": [search("srvtoolu_1")]}, {"text": "Welcome back."})
    with pytest.raises(ZeroDivisionError):
        mode.invoke(graph, {"messages": [HumanMessage("Weather?")]}, config)
    assert report(mode.invoke(graph, {"messages": [HumanMessage("And now?")]}, config)).reason == "attempts"
    assert verdict(mode.invoke(graph, {"messages": [HumanMessage("Hello?")]}, config)) == ("completed", None)
    stored = graph.get_state(config).values["messages"]
    assert " ".join(message.type for message in stored) == "human ai tool human ai tool ai tool ai human ai"
    assert stored[2].text.startswith("Result unknown")


@in_pairs
@pytest.mark.parametrize("reducer", [lambda old, new: new, extend_in_place, lambda old, new: [*old, *new][-3:]])
@pytest.mark.parametrize("is_abandoned", [False, True])
def test_a_reducer_that_replaces_mutates_or_trims(mode, reducer, is_abandoned):
    class Own(BoundedState):
        messages: Annotated[list, reducer]

    asking = AIMessage("", tool_calls=[{"name": "weather", "args": {}, "id": "a"}])
    history = [asking, HumanMessage("Hello?")] if is_abandoned else [HumanMessage("Hello?"), asking]
    graph = StateGraph(Own).add_node("start", start_node()).add_edge(START, "start").compile()
    kinds = [message.type for message in mode.invoke(graph, {"messages": history})["messages"]]
    assert kinds == (["ai", "tool", "human"] if is_abandoned else ["human", "ai", "tool"])


def test_a_result_that_a_plain_list_holds_as_a_dict_is_an_answer(mode):
    class Own(BoundedState):
        messages: Annotated[list, operator.add]

    asking = AIMessage("", tool_calls=[{"name": "weather", "args": {}, "id": "a"}])
    history = [asking, {"role": "tool", "content": "Sunny.", "tool_call_id": "a"}, ("user", "Thanks.")]
    graph = StateGraph(Own).add_node("start", start_node()).add_edge(START, "start").compile()
    assert mode.invoke(graph, {"messages": history})["messages"] == history


@pytest.mark.parametrize("client", CLIENTS)
def test_each_provider_does_reject_an_open_call(provider, client):
    asking = AIMessage("", tool_calls=[{"name": "weather", "args": {}, "id": "a"}])
    with pytest.raises(Exception, match=r"400|tool results do not match"):
        getattr(provider, client)().bind_tools([weather]).invoke([("user", "Hi"), asking, ("user", "Hello?")])
    assert provider.faults
