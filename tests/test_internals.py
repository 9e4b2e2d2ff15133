"""With a LangGraph whose internals have moved, the library names the versions, and no loop goes on unbounded."""

import inspect
import subprocess
import sys
from functools import partial
from importlib.metadata import version

import pytest
from langchain.agents import create_agent, factory
from langchain.agents.middleware import ModelCallLimitMiddleware
from langchain_core.tools import tool
from langgraph._internal import _constants
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.graph._branch import BranchSpec
from langgraph.pregel import _algo, _loop
from langgraph.types import CachePolicy, Command, interrupt

from langgraph_bounded import Budget, UsageError, cached, remaining, report
from langgraph_bounded._langgraph import private
from langgraph_bounded.middleware import BoundedMiddleware
from langgraph_bounded.testing import ScriptedModel

from .caching.graphs import one_node
from .support.loops import QUESTION, State, as_agent, as_graph, as_wrapped, runaway, thread, verdict, weather

every_form = pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])
VERSIONS = f"langgraph-bounded {version('langgraph-bounded')} cannot work with langgraph {version('langgraph')},"


WITH_A_MOVED_NAME = """
import contextlib, sys
import langgraph.graph, langgraph.pregel._io as io, langgraph._internal._constants as constants
del io.map_output_values, constants.NO_WRITES, constants.CONFIG_KEY_READ, constants.NS_SEP
sys.modules["langgraph._internal._typing"] = sys.modules["langgraph.pregel._loop"] = None

from langgraph_bounded import BoundedState, classify, idempotent, open_ledger
from langgraph_bounded._cli import main
with open_ledger(sys.argv[1]) as ledger:
    write = idempotent("w", ledger=ledger, key="id", scope="global")(lambda id: 1 / 0)
    with contextlib.suppress(ZeroDivisionError):
        write("1")
    main(["ledger", "resolve", sys.argv[1], ledger.unknown()[0].id, "--text", "written"])
    print(classify(TimeoutError()).transient, write("1"))
langgraph.graph.StateGraph(BoundedState).add_node("n", lambda state: None).set_entry_point("n").compile().invoke({})
"""


def test_a_name_that_is_gone_fails_only_what_needs_it(tmp_path):
    command = [sys.executable, "-c", WITH_A_MOVED_NAME, f"sqlite:///{tmp_path}/writes.db"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.stdout.splitlines() == ["Resolved w for 1. Later calls get this result.", "True written"], ran.stderr
    assert f"UsageError: {VERSIONS}" in ran.stderr


def writes_are_applied_elsewhere(monkeypatch):
    function = _algo.apply_writes
    monkeypatch.setattr(
        _loop,
        "apply_writes",
        type(function)(function.__code__.replace(co_name="apply"), vars(_algo), argdefs=function.__defaults__),
    )


def channels_are_opened_elsewhere(monkeypatch):
    for name in ("channels_from_checkpoint", "achannels_from_checkpoint"):
        function = getattr(_loop, name)
        monkeypatch.setattr(function, "__code__", function.__code__.replace(co_name="open_channels"))


def the_read_hook_has_another_shape(monkeypatch):
    partial = _algo.partial

    def by_closure(function, *args, **kwargs):
        bound = partial(function, *args, **kwargs)
        return (lambda *more, **named: bound(*more, **named)) if function is _algo.local_read else bound

    monkeypatch.setattr(_algo, "partial", by_closure)


@every_form
@pytest.mark.parametrize(
    "change", [writes_are_applied_elsewhere, channels_are_opened_elsewhere, the_read_hook_has_another_shape]
)
def test_a_changed_langgraph_fails_before_the_model_is_called(mode, form, change, monkeypatch):
    model = runaway()
    graph = form(mode, model, Budget(attempts=3))
    change(monkeypatch)
    with pytest.raises(UsageError) as raised:
        mode.invoke(graph, QUESTION, {"recursion_limit": 20})
    assert (VERSIONS in str(raised.value), model.calls) == (True, 0)


@pytest.mark.parametrize("name", ["CONFIG_KEY_SCRATCHPAD", "CONFIG_KEY_RESUMING"])
@pytest.mark.parametrize("where", ["node", "subgraph"])
def test_with_a_config_key_renamed_no_approval_is_cached(mode, name, where, monkeypatch):
    key = getattr(private, name)
    monkeypatch.delattr(private, name)  # It is looked up again, as in a new process.
    for module in [module for path, module in sys.modules.items() if path.startswith("langgraph.")]:
        if vars(module).get(name) == key:
            monkeypatch.setattr(module, name, "__pregel_renamed")

    def ask(state):
        return {"answer": interrupt("Approve?")}

    node = ask if where == "node" else lambda state: one_node(ask).invoke(state)
    graph = one_node(cached("question")(mode.node(node)), checkpointer=InMemorySaver())
    for answer in ("yes", "no"):
        [asked] = mode.invoke(graph, {"question": "a"}, config := thread())["__interrupt__"]
        assert mode.invoke(graph, Command(resume={asked.id: answer}), config)["answer"] == answer


@every_form
def test_with_cache_keys_read_before_the_tasks_run_no_stop_is_replayed(mode, form, monkeypatch):
    keys = {}

    def reads_keys(*args, **kwargs):
        tasks = _algo.prepare_next_tasks(*args, **kwargs)
        keys.update((task.id, task.cache_key) for task in tasks.values())
        return tasks

    def with_those_keys(put_writes):
        def put(loop, task_id, *args, **kwargs):
            if task_id in keys:
                object.__setattr__(loop.tasks[task_id], "cache_key", keys[task_id])
            put_writes(loop, task_id, *args, **kwargs)

        return put

    monkeypatch.setattr(_loop, "prepare_next_tasks", reads_keys)
    for kind in (_loop.SyncPregelLoop, _loop.AsyncPregelLoop):
        monkeypatch.setattr(kind, "put_writes", with_those_keys(kind.put_writes))
    inner, policy = form(mode, model := runaway(), Budget(attempts=2)), CachePolicy(key_func=lambda state: "same")
    builder = StateGraph(State).add_node("inner", inner, cache_policy=policy).add_edge(START, "inner")
    graph = builder.compile(cache=InMemoryCache())
    endings = [verdict(mode.invoke(graph, QUESTION)) for _ in range(2)]
    assert (endings, model.calls) == ([("limit_reached", "attempts")] * 2, 4)


@every_form
@pytest.mark.parametrize("is_in_memory", [False, True], ids=["dropped", "kept in memory only"])
def test_with_writes_of_unknown_tasks_not_saved_an_interrupt_raises(mode, form, is_in_memory, monkeypatch):
    put_writes = _loop.PregelLoop.put_writes

    def of_known_tasks(loop, task_id, writes, **options):
        if task_id == _constants.NULL_TASK_ID or task_id in loop.tasks:
            put_writes(loop, task_id, writes, **options)
        elif is_in_memory:
            loop.checkpoint_pending_writes.extend((task_id, *write) for write in writes)

    monkeypatch.setattr(_loop.PregelLoop, "put_writes", of_known_tasks)
    model = runaway()
    spends_then_asks = tool("weather", description="Ask.")(lambda city: interrupt(model.invoke(city).text))
    graph = form(mode, model, Budget(), [spends_then_asks], checkpointer=InMemorySaver())
    with pytest.raises(UsageError, match=VERSIONS):
        mode.invoke(graph, QUESTION, thread())


def seconds_left_with_branches_wrapped(mode, wrap, monkeypatch):
    run, seen = BranchSpec.run, []

    def wrapping(*args, **kwargs):
        writer = run(*args, **kwargs)
        writer.func, writer.afunc = wrap(writer.func), wrap(writer.afunc)
        return writer

    monkeypatch.setattr(BranchSpec, "run", wrapping)
    model = ScriptedModel(lambda messages: seen.append(remaining().seconds) or "Dry.")
    mode.invoke(as_graph(mode, model, Budget(deadline=1000)), QUESTION)
    return seen[0]


def test_with_a_branch_in_a_partial_the_deadline_is_still_seen(mode, monkeypatch):
    assert 900 < seconds_left_with_branches_wrapped(mode, partial, monkeypatch) <= 1000


def test_with_a_branch_in_a_closure_it_raises(mode, monkeypatch):
    def in_closure(function):
        return lambda *args, **kwargs: function(*args, **kwargs)

    with pytest.raises(UsageError, match=VERSIONS):
        seconds_left_with_branches_wrapped(mode, in_closure, monkeypatch)


def test_with_hook_nodes_named_otherwise_it_raises(mode):
    edited = dict(vars(factory))
    exec(inspect.getsource(factory).replace(".name}.", ".name}_"), edited)
    middleware = [BoundedMiddleware(Budget(attempts=None)), ModelCallLimitMiddleware(run_limit=99)]
    as_it_is = create_agent(runaway(), [weather], middleware=middleware)
    assert report(mode.invoke(as_it_is, QUESTION, {"recursion_limit": 20})).reason == "steps"
    with pytest.raises(UsageError, match=VERSIONS):
        mode.invoke(edited["create_agent"](runaway(), [weather], middleware=middleware), QUESTION)
