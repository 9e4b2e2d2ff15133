"""Draft, validate, then accept, retry or reject.

`attempts=1` never retries. Fail at once when another draft could not be better (the input is at fault), when a
caller is waiting and can ask again, or when a retry would repeat a side effect.
"""

import os
from typing import Literal

from langgraph.graph import END, START, StateGraph

from langgraph_bounded import BoundedState, Budget, bounded_router, report
from langgraph_bounded.testing import ScriptedModel

model = ScriptedModel(lambda messages: "Tea, but faster" if "Fix" in messages[-1].text else "Tea " * 20)
if {"OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"} <= os.environ.keys():
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=os.environ["OPENAI_MODEL"])


class State(BoundedState):
    product: str
    attempts: int
    slogan: str
    error: str | None


def draft(state: State):
    feedback = f" Fix this: {state['error']}." if state.get("error") else ""
    return {"slogan": model.invoke(f"Write only a slogan for {state['product']}.{feedback}").text}


def validate(state: State):
    if "tobacco" in state["product"]:
        return {"error": "forbidden"}
    return {"error": "longer than 30 characters" if len(state["slogan"]) > 30 else None}


def judge(state: State) -> Literal["accept", "retry", "reject"]:
    return {None: "accept", "forbidden": "reject"}.get(state["error"], "retry")


router = bounded_router(
    judge,
    lambda state: Budget(attempts=state["attempts"], repeats=3),
    done="accept",
    failed="reject",
    on_exhausted="give_up",
    path_map={"accept": END, "retry": "draft", "reject": END, "give_up": END},
    progress=lambda state: state["error"],  # The same error three times is no progress.
)
builder = StateGraph(State).add_sequence([draft, validate]).add_edge(START, "draft")
graph = builder.add_conditional_edges("validate", router).compile()

if __name__ == "__main__":
    for product, attempts in (("a kettle", 5), ("a kettle", 1), ("tobacco", 5)):
        result = graph.invoke({"product": product, "attempts": attempts})
        print(f"{product}, attempts={attempts}: {result['error'] or result['slogan']} [{report(result)}]")
