"""A refusal reaches its owner at once, whatever else is listening or retrying."""

import logging
import threading
from contextvars import copy_context

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.output_parsers import StrOutputParser
from langgraph.graph import START, StateGraph

from langgraph_bounded import Budget, bounded, remaining, report, with_budget
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import QUESTION, State, as_agent, as_enforced, as_graph, as_wrapped, runaway, verdict


class Listener(BaseCallbackHandler):
    run_inline = raise_error = True

    def __init__(self):
        self.retries = 0

    def on_chain_start(self, serialized, inputs, *, tags=(), **details):
        self.retries += any(tag.startswith("retry:") for tag in tags or ())

    def on_llm_error(self, error, **details):
        raise ValueError("The tracer is down.")


def twice(mode, runnable, config=None):
    def work(state):
        for _ in range(2):
            runnable.invoke("Go.", config)

    async def awork(state):
        for _ in range(2):
            await runnable.ainvoke("Go.", config)

    return awork if mode.is_async else work


def held(way, node, budget):
    builder = StateGraph(State).add_edge(START, "work")
    if way == "with_budget":
        return with_budget(builder.add_node("work", node).compile(), budget)
    return builder.add_node("work", bounded(budget, when_spent="skip")(node)).compile()


@pytest.mark.parametrize("way", ["with_budget", "bounded"])
def test_with_retry_does_not_retry_a_refusal_but_retries_other_errors(mode, way):
    model, listener = ScriptedModel([TimeoutError(), "Fine."]), Listener()
    listener.raise_error = False
    chain = (model | StrOutputParser()).with_retry(wait_exponential_jitter=False)
    result = mode.invoke(held(way, twice(mode, chain), Budget(tokens=100)), QUESTION, {"callbacks": [listener]})
    assert (verdict(result), model.calls, listener.retries) == (("limit_reached", "tokens"), 2, 1)


@pytest.mark.parametrize("way", ["with_budget", "bounded"])
@pytest.mark.parametrize("where", ["graph", "call"])
def test_another_handlers_error_does_not_replace_a_refusal(mode, way, where):
    config = {"callbacks": [Listener()]}
    node = twice(mode, ScriptedModel(["Fine."]), config if where == "call" else None)
    result = mode.invoke(held(way, node, Budget(tokens=100)), QUESTION, config if where == "graph" else None)
    assert (verdict(result), report(result).tokens) == (("limit_reached", "tokens"), 100)


@pytest.mark.parametrize("form", [as_graph, as_enforced, as_agent, as_wrapped])
def test_no_record_is_logged_under_the_runs_lock(mode, form, caplog):
    """A handler that waits for another thread of the run would wait in vain."""
    seen = []

    class Waiting(logging.Handler):
        def emit(self, record):
            thread = threading.Thread(target=copy_context().run, args=(remaining,), daemon=True)
            thread.start()
            thread.join(5)
            seen.append((record.bounded_event, thread.is_alive()))

    caplog.set_level(logging.INFO, "langgraph_bounded")
    logging.getLogger("langgraph_bounded").addHandler(handler := Waiting())
    try:
        mode.invoke(form(mode, runaway(), Budget(tokens=250)), QUESTION)
    finally:
        logging.getLogger("langgraph_bounded").removeHandler(handler)
    assert set(seen) == {("model_call", False), ("stop", False), ("run_end", False)}
