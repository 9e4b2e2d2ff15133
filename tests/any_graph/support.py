"""Graphs that know nothing of the library, and what must be true of each after a stop."""

import operator
import warnings
from typing import Annotated

from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, create_react_agent, tools_condition
from typing_extensions import TypedDict

from ..support.loops import QUESTION, is_valid, model_node, weather


class Log(TypedDict):
    log: Annotated[list, operator.add]


def logs(mode, name):
    return mode.node(lambda state: {"log": [name]})


def react_agent(*args, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "create_react_agent has been moved")
        return create_react_agent(*args, **options)


def plain_tool_loop(mode, model, tools=(weather,), checkpointer=None, state=MessagesState):
    builder = StateGraph(state).add_node("llm", model_node(mode, model)).add_node("tools", ToolNode(tools))
    builder.add_edge(START, "llm").add_edge("tools", "llm").add_conditional_edges("llm", tools_condition)
    return builder.compile(checkpointer)


def calling(graph, name="research", config=lambda: None):
    """A tool that asks the agent which `graph()` gives."""

    def run(topic: str):
        return graph().invoke(QUESTION, config())["messages"][-1].text

    async def arun(topic: str):
        return (await graph().ainvoke(QUESTION, config()))["messages"][-1].text

    return StructuredTool.from_function(run, arun, name, "Ask a sub-agent.")


def notices(messages):
    return [message for message in messages if "bounded" in message.response_metadata]


def assert_closed(messages, reason):
    assert is_valid(messages)
    assert notices(messages) == messages[-1:]
    assert isinstance(messages[-1], AIMessage)
    assert messages[-1].response_metadata["bounded"] == {"outcome": "limit_reached", "reason": reason}


def without_tally(value):
    if isinstance(value, dict):
        return {key: without_tally(part) for key, part in value.items() if key != "bounded_tally"}
    return type(value)(map(without_tally, value)) if type(value) in (list, tuple) else value


def around(node, state=MessagesState, checkpointer=None, **options):
    return StateGraph(state).add_node("inner", node, **options).add_edge(START, "inner").compile(checkpointer)
