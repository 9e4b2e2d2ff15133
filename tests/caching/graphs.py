"""Small graphs for the caching tests."""

from typing import Any

from langgraph.graph import START, MessagesState, StateGraph
from typing_extensions import TypedDict


class Question(TypedDict, total=False):
    question: Any
    answer: Any
    user: Any
    approved: bool


class Chat(MessagesState, Question): ...


def one_node(node, state=Question, *, policy=None, retry=None, **options):
    builder = StateGraph(state).add_node("node", node, cache_policy=policy, retry_policy=retry)
    return builder.add_edge(START, "node").compile(**options)


def thread(thread_id, **more):
    return {"configurable": {"thread_id": thread_id, **more}}


def answering(calls):
    """A node that notes each question in `calls`, and gives a new answer each time."""

    def answer(state):
        calls.append(state["question"])
        return {"answer": f"answer {len(calls)}"}

    return answer
