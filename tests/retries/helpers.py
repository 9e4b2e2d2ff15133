import requests
from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

from .corpus.case import error_from
from .server import reply, serving


class State(TypedDict, total=False):
    answer: str


def one_node(node, *, state=State, checkpointer=None, store=None, **options):
    builder = StateGraph(state).add_node("work", node, **options).add_edge(START, "work")
    return builder.compile(checkpointer=checkpointer, store=store)


def post(url):
    requests.post(url, timeout=30).raise_for_status()
    return {"answer": "ok"}


def http_error(status, headers=None, body=None):
    with serving(reply(status, body, headers)) as url:
        return error_from(post, url)


def asks_to_wait(seconds):
    return reply(429, None, {"Retry-After": seconds})


class Failing:
    """`run` raises each error in turn, and then returns."""

    def __init__(self, *errors):
        self.errors, self.calls = errors, 0

    def run(self, state=None):
        self.calls += 1
        if self.calls <= len(self.errors):
            raise self.errors[self.calls - 1]
        return {"answer": "ok"}


def caused(error, cause):
    error.__cause__ = cause
    return error
