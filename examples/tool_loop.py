"""A tool loop whose tools fail about 60% of the time: once with a conditional edge, once with `Command`."""

import os
import random
from typing import Literal

from langchain_core.messages import AIMessage
from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import tools_condition
from langgraph.types import Command

from langgraph_bounded import (
    BoundedState,
    Budget,
    bounded_command,
    bounded_router,
    report,
    stop_node,
    tool_node,
)
from langgraph_bounded.testing import ScriptedModel, tool_call

luck = {"weather": random.Random(), "news": random.Random()}


@tool
def weather(city: str) -> str:
    """Look up the weather in a city."""
    return "Error: try again" if luck["weather"].random() < 0.6 else "4 °C and rain"


@tool
def news(city: str) -> str:
    """Look up the news of a city."""
    return "Error: try again" if luck["news"].random() < 0.6 else "The new bridge is open"


def stubborn(messages):
    """What the scripted model does: it asks again for whatever has not worked yet."""
    known = {m.name: m.text for m in messages if m.type == "tool" and not m.text.startswith("Error")}
    calls = [tool_call(name, city="Oslo").tool_calls[0] for name in luck if name not in known]
    return AIMessage("", tool_calls=calls) if calls else "; ".join(known.values())


model = ScriptedModel(stubborn)
if {"OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"} <= os.environ.keys():
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=os.environ["OPENAI_MODEL"]).bind_tools([weather, news])


class State(MessagesState, BoundedState): ...


budget = Budget(attempts=4, tokens=20_000, deadline=60)


def llm(state: State):
    return {"messages": [model.invoke(state["messages"])]}


@bounded_command(budget, on_exhausted="stop")
def llm_that_routes(state: State) -> Command[Literal["tools", "__end__"]]:
    reply = model.invoke(state["messages"])
    return Command(update={"messages": [reply]}, goto="tools" if reply.tool_calls else END)


def loop_around(node):
    builder = StateGraph(State)
    builder.add_node("llm", node)
    builder.add_node("tools", tool_node([weather, news]))
    builder.add_node("stop", stop_node())
    return builder.add_edge(START, "llm").add_edge("tools", "llm")


router = bounded_router(tools_condition, budget, on_exhausted="stop")
graph = loop_around(llm).add_conditional_edges("llm", router).compile()
command_graph = loop_around(llm_that_routes).compile()

if __name__ == "__main__":
    for title, loop, seed in (
        ("A bad day, with an edge", graph, 4),
        ("A good day, with Command", command_graph, 0),
    ):
        for offset, dice in enumerate(luck.values()):
            dice.seed(seed + offset)
        print(f"\n{title}")
        result = loop.invoke({"messages": [("user", "What are the weather and the news in Oslo?")]})
        for message in result["messages"]:
            calls = ", ".join(f"{call['name']}()" for call in getattr(message, "tool_calls", ()))
            print(f"  {message.name or message.type:8} {calls or message.text}")
        print(report(result))
