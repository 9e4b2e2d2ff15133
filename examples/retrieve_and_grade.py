"""Retrieve in parallel, grade, and rewrite the query.

It has four exits: enough evidence, attempts used, deadline or tokens spent, and an error that no retry can mend.
"""

import operator
import os
from typing import Annotated, Literal

from langgraph.graph import START, StateGraph
from langgraph.types import Send

from langgraph_bounded import (
    BoundedState,
    Budget,
    bounded_router,
    failure_handler,
    report,
    retry_policy,
)
from langgraph_bounded.testing import ScriptedModel

SOURCES = {
    "wiki": ["Tides follow the moon."],
    "papers": ["The moon raises two tidal bulges."],
    "payroll": None,
}

model = ScriptedModel(lambda messages: "moon" if "tide" in messages[-1].text else "mermaids")
if {"OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"} <= os.environ.keys():
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=os.environ["OPENAI_MODEL"])


class State(BoundedState):
    query: str
    sources: list[str]
    tokens: int
    evidence: Annotated[set[str], operator.or_]
    answer: str


def fan_out(state: State):
    return [Send("retrieve", {"source": source, "query": state["query"]}) for source in state["sources"]]


def retrieve(job: dict):
    if SOURCES[job["source"]] is None:
        raise PermissionError(job["source"])
    return {"evidence": {text for text in SOURCES[job["source"]] if job["query"].lower() in text.lower()}}


def grade(state: State):
    return {"answer": " ".join(sorted(state["evidence"])) if len(state["evidence"]) >= 2 else ""}


def rewrite(state: State):
    return {"query": model.invoke(f"Give only a better search word than: {state['query']}").text.strip()}


def enough(state: State) -> Literal["rewrite", "__end__"]:
    return "__end__" if state["answer"] else "rewrite"


router = bounded_router(
    enough,
    lambda state: Budget(attempts=4, deadline=30, tokens=state["tokens"]),
    on_exhausted={"attempts": "not_found", "error": "failed", "default": "cut_short"},
)
builder = StateGraph(State)
builder.add_node(retrieve, retry_policy=retry_policy(), error_handler=failure_handler(goto="grade"))
builder.add_node(grade).add_node(rewrite)
builder.add_node("not_found", lambda state: {"answer": "Nothing was found."})
builder.add_node("cut_short", lambda state: {"answer": "The search ran out of time or tokens."})
builder.add_node("failed", lambda state: {"answer": "A source could not be read."})
builder.add_conditional_edges(START, fan_out, ["retrieve"])
builder.add_conditional_edges("rewrite", fan_out, ["retrieve"])
graph = builder.add_edge("retrieve", "grade").add_conditional_edges("grade", router).compile()

if __name__ == "__main__":
    for query, source, tokens in (
        ("tides", "papers", 5000),
        ("krakens", "papers", 5000),
        ("krakens", "papers", 150),
        ("tides", "payroll", 5000),
    ):
        result = graph.invoke({"query": query, "sources": ["wiki", source], "tokens": tokens})
        print(f"{result['answer']} [{report(result)}]")
