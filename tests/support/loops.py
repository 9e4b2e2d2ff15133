"""The tool loop that most tests of budgets run, as a graph and as a prebuilt agent."""

from uuid import uuid4

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool, tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition

from langgraph_bounded import (
    BoundedState,
    bounded,
    bounded_router,
    continue_node,
    metered,
    report,
    start_node,
    stop_node,
    tool_node,
    with_budget,
)
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

QUESTION = {"messages": [("user", "What is the weather in Oslo?")]}
ASK = tool_call("weather", city="Oslo")
PAIR = AIMessage("", tool_calls=ASK.tool_calls + tool_call("weather", city="Rome").tool_calls)
HALF_PARSED = AIMessage(
    "",
    tool_calls=ASK.tool_calls,
    invalid_tool_calls=[{"name": "weather", "args": "{", "id": "bad", "error": None}],
)


class State(MessagesState, BoundedState):
    pass


@tool
def weather(city: str) -> str:
    """Look up the weather."""
    return "unavailable"


def runaway(**fields):
    """A model that asks for the weather for ever, at 100 tokens a call."""
    return ScriptedModel([tool_call("weather", city="Oslo")], **fields)


def thread(**config):
    return {"configurable": {"thread_id": uuid4().hex}, **config}


def verdict(state):
    found = report(state)
    return found.outcome, found.reason


def figures(state):
    found = report(state)
    return found.outcome, found.reason, found.attempts, found.tokens, found.tool_calls


def is_valid(messages):
    # Here, so that a worker process need not import an SDK.
    from langchain_openai.chat_models.base import _convert_message_to_dict

    from .provider import openai_fault

    return openai_fault([_convert_message_to_dict(message) for message in messages]) is None


def model_node(mode, model):
    def llm(state):
        return {"messages": [model.invoke(state["messages"])]}

    async def allm(state):
        return {"messages": [await model.ainvoke(state["messages"])]}

    return allm if mode.is_async else llm


def tool_loop(mode, model, budget, tools=(weather,), *, ask=False, stop=None, meter=metered, llm=None, **routing):
    """A builder. `llm` holds options for the model's `add_node`."""
    builder = StateGraph(State)
    builder.add_node("llm", meter(model_node(mode, model)), **(llm or {}))
    builder.add_node("tools", tool_node(tools))
    builder.add_node("stop", stop or stop_node())
    if ask:
        builder.add_node("ask", continue_node(goto="tools", otherwise="stop"))
    routing = {"on_exhausted": "ask" if ask else "stop"} | routing
    builder.add_conditional_edges("llm", bounded_router(tools_condition, budget, **routing))
    return builder.add_edge("tools", "llm")


def looping(*args, checkpointer=None, **kwargs):
    return tool_loop(*args, **kwargs).add_edge(START, "llm").compile(checkpointer)


def as_graph(mode, model, budget, tools=(weather,), *, checkpointer=None, wrap_up=False, message=None, **options):
    stop = stop_node(message=message, model=model.bind_tools(tools) if wrap_up else None)
    builder = tool_loop(mode, model.bind_tools(tools), budget, tools, stop=stop, **options)
    return (
        builder.add_node("start", start_node()).add_edge(START, "start").add_edge("start", "llm").compile(checkpointer)
    )


def as_agent(mode, model, budget, tools=(weather,), *, checkpointer=None, **options):
    return create_agent(model, tools, middleware=[BoundedMiddleware(budget, **options)], checkpointer=checkpointer)


def as_wrapped(mode, model, budget, tools=(weather,), *, checkpointer=None, **options):
    return with_budget(create_agent(model, tools, checkpointer=checkpointer), budget, **options)


def as_enforced(mode, model, budget, tools=(weather,), **options):
    """The graph, with its model calls admitted as an agent's are."""
    return as_graph(mode, model, budget, tools, meter=bounded(budget, when_spent="skip"), **options)


def tool_that_runs(graph, name="research", config=None):
    """A tool that hands a question to `graph`, sync or async."""

    def ask():
        return graph.invoke(QUESTION, config)["messages"][-1].text

    async def aask():
        return (await graph.ainvoke(QUESTION, config))["messages"][-1].text

    return StructuredTool.from_function(ask, aask, name, "Delegate.")
