"""A researcher never thinks that it has enough. The budget stops it, and the report is written from what it found.

The graph is plain LangGraph. `on_exhausted` names the node that sums up, at any depth, and the one that reports.
"""

import itertools
import logging
import os

from langchain_core.tools import tool
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from langgraph_bounded import Budget, report, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

searcher = ScriptedModel([tool_call("search", query="tides")])
writer = ScriptedModel(lambda messages: " ".join(each.text for each in messages if each.text.startswith("Fact")))
if {"OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"} <= os.environ.keys():
    from langchain_openai import ChatOpenAI

    searcher = writer = ChatOpenAI(model=os.environ["OPENAI_MODEL"], max_tokens=200)

numbers = itertools.count(1)


@tool
def search(query: str) -> str:
    """Search the web. There is always more to find."""
    return f"Fact {next(numbers)} about {query}."


def think(state: MessagesState):
    return {"messages": [searcher.bind_tools([search]).invoke(state["messages"])]}


def summarise(state: MessagesState):
    return {"messages": [writer.invoke([*state["messages"], ("user", "List what you have found.")])]}


inner = StateGraph(MessagesState).add_node(think).add_node(ToolNode([search])).add_node(summarise)
inner.add_edge(START, "think").add_edge("tools", "think")
researcher = inner.add_conditional_edges("think", tools_condition, {"tools": "tools", END: "summarise"}).compile()


def research(state: MessagesState):
    return {"messages": researcher.invoke(state)["messages"][-1:]}


def write_report(state: MessagesState):
    return {"messages": [writer.invoke([*state["messages"], ("user", "Write a short report.")])]}


builder = StateGraph(MessagesState).add_sequence([research, write_report]).add_edge(START, "research")

# The searching stops at 600 tokens. The other 400 are for the summary and the report.
graph = with_budget(builder.compile(), Budget(tokens=1000, reserve=0.4), on_exhausted=["summarise", "write_report"])

if __name__ == "__main__":
    logging.disable(logging.WARNING)  # The stop is also logged.
    result = graph.invoke({"messages": [("user", "Find out all there is to know about tides.")]})
    print(f"{result['messages'][-1].text}\n\n{report(result)}")
