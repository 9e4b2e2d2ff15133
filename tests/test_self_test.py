"""On a LangChain that is newer than those tested, a budget is put on nothing until limits are seen to hold."""

import asyncio
import inspect
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import langchain
import langchain_core
import pytest
from blockbuster import blockbuster_ctx
from langchain.agents import factory
from langchain_core import globals as settings
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, manager
from langchain_core.tools import tool
from langchain_core.tracers import context

from langgraph_bounded import Budget, UsageError, _self_test, bounded, bounded_router, with_budget
from langgraph_bounded._engine.meter import Meter
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel

from .caching.graphs import one_node
from .support.loops import ASK, QUESTION, as_agent, figures
from .support.provider import Provider

FRONT_ENDS = [
    lambda: with_budget(one_node(lambda state: None), Budget()),
    lambda: BoundedMiddleware(Budget()),
    lambda: bounded_router(lambda state: "next", Budget()),
    lambda: bounded(Budget()),
]


@pytest.fixture
def probed(monkeypatch):
    """Makes both packages look new. It lists the calls of scripted models, which the probes make."""
    monkeypatch.setattr(langchain_core, "__version__", "1.99.0rc1")
    monkeypatch.setattr(langchain, "__version__", "1.98.2")
    monkeypatch.setattr(_self_test, "_errors", {})
    calls, serve = [], ScriptedModel._serve
    monkeypatch.setattr(ScriptedModel, "_serve", lambda *args: calls.append(None) or serve(*args))
    return calls


def test_it_runs_once_for_callers_that_come_together_and_never_again(probed):
    BoundedMiddleware(Budget())
    once = len(probed)
    _self_test._errors.clear()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda build: build(), FRONT_ENDS * 2))
    assert len(probed) == 2 * once > 0


@pytest.mark.parametrize(
    ("core", "agents", "runs"), [("1.9.99", "1.7.99", False), ("1.10.0", "1.7.0", True), ("1.9.0", "1.8.0a1", True)]
)
def test_it_runs_only_on_an_untested_minor_version(probed, core, agents, runs):
    langchain_core.__version__, langchain.__version__ = core, agents
    BoundedMiddleware(Budget())
    assert bool(probed) == runs


def test_agents_are_probed_once_the_program_can_have_one(probed, monkeypatch):
    in_the_factory("m.__class__.wrap_model_call is not", "m.__class__.wrap_model_call is")(monkeypatch)
    with monkeypatch.context() as without_agents:
        without_agents.delitem(sys.modules, "langchain.agents")
        bounded(Budget())
        assert probed and "langchain.agents" not in sys.modules
    with pytest.raises(UsageError):
        bounded(Budget())


def test_inside_a_run_it_spends_nothing_of_that_run(probed, mode):
    @tool("weather", description="Look it up.")
    def builds_an_agent(city: str):
        _self_test._errors.clear()
        return BoundedMiddleware(Budget()).name

    agent = as_agent(mode, ScriptedModel([ASK, "Rain."]), Budget(tokens=250, tool_calls=1), [builds_an_agent])
    probed.clear()
    assert figures(mode.invoke(agent, QUESTION)) == ("completed", None, 2, 200, 1)
    assert len(probed) > 2


def test_it_runs_on_an_event_loop_that_forbids_blocking_calls(probed):
    async def build():
        with blockbuster_ctx():
            BoundedMiddleware(Budget())

    BoundedMiddleware(Budget())  # This imports what it needs.
    _self_test._errors.clear()
    probed.clear()
    asyncio.run(build())
    assert probed


def test_no_handler_log_or_cache_of_the_program_sees_it(probed, monkeypatch, caplog, capsys):
    heard, init, cache = [], BaseCallbackManager.__init__, InMemoryCache()

    class Tracer(BaseCallbackHandler):
        def on_chain_start(self, *args, **kwargs):
            heard.append(None)

    def instrumented(self, *args, **kwargs):
        init(self, *args, **kwargs)
        self.add_handler(Tracer())

    monkeypatch.setattr(BaseCallbackManager, "__init__", instrumented)
    monkeypatch.setattr(settings, "_debug", True)
    monkeypatch.setattr(settings, "_llm_cache", cache)
    caplog.set_level(logging.DEBUG)
    graph = FRONT_ENDS[0]()
    assert probed
    assert (heard, caplog.records, cache._cache, capsys.readouterr()) == ([], [], {}, ("", ""))
    graph.invoke({})
    assert heard and capsys.readouterr().out


TRACED = """
import langchain_core, langsmith
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.langchain import wait_for_all_tracers
from langgraph_bounded import Budget
from langgraph_bounded.middleware import BoundedMiddleware

langchain_core.__version__ = "1.99.0"
langsmith.Client.create_run = lambda self, name, **run: print(name)
langsmith.Client.update_run = lambda *args, **run: None
RunnableLambda(lambda _: BoundedMiddleware(Budget()).name, name="the program's own").invoke(None)
wait_for_all_tracers()
"""


def test_langsmith_gets_no_trace_of_it():
    with Provider() as server:
        tracing = {"LANGSMITH_TRACING": "true", "LANGCHAIN_TRACING": "true", "LANGSMITH_ENDPOINT": server.url}
        ran = subprocess.run([sys.executable, "-c", TRACED], env=os.environ | tracing, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (0, "the program's own\n"), ran.stderr


def unheard(event, dispatcher):
    def change(monkeypatch):
        dispatch = getattr(manager, dispatcher)

        def without(handlers, name, *args, **kwargs):
            return dispatch([] if name == event else handlers, name, *args, **kwargs)

        monkeypatch.setattr(manager, dispatcher, without)

    return change


def in_the_factory(old, new):
    def change(monkeypatch):
        source, edited = inspect.getsource(factory), dict(vars(factory))
        assert old in source
        exec(source.replace(old, new), edited)
        monkeypatch.setattr(langchain.agents, "create_agent", edited["create_agent"])

    return change


EVENTS = ["on_chat_model_start", "on_llm_end", "on_llm_new_token", "on_tool_start"]
CHANGES = {
    **{f"sync {event}": unheard(event, "handle_event") for event in EVENTS},
    **{f"async {event}": unheard(event, "ahandle_event") for event in EVENTS},
    "a handler's errors are swallowed": lambda monkeypatch: monkeypatch.setattr(Meter, "raise_error", False),
    "no hook is asked": lambda monkeypatch: monkeypatch.setattr(context, "_configure_hooks", []),
    "hooks' nodes have other names": in_the_factory(".name}.", ".name}_"),
    "the tools' node has another name": in_the_factory('"tools"', '"actions"'),
    "model calls are not wrapped": in_the_factory("if middleware_w_awrap_model_call:", "if False:"),
    "tool calls are not wrapped": in_the_factory("if middleware_w_wrap_tool_call:", "if False:"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_langchain_fails_closed_and_names_the_versions(probed, change, monkeypatch):
    change(monkeypatch)
    for build in FRONT_ENDS:
        with pytest.raises(UsageError, match=r"langgraph [\d.]+, langchain-core 1.99.0rc1 and langchain 1.98.2,"):
            build()
