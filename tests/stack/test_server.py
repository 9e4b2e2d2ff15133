"""The refund examples and two async graphs under `langgraph dev`, driven by `langgraph_sdk`."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import product
from uuid import uuid4

import httpx
import pytest
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command
from langgraph_sdk import get_sync_client

from langgraph_bounded import Budget, Quota, open_ledger, report, with_budget
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import State, as_agent, as_graph, as_wrapped, figures
from ..support.servers import Server
from .environments import ROOT, run, samples, variables

OFFLINE = {
    "LANGGRAPH_CLI_NO_ANALYTICS": "1",
    "LANGGRAPH_NO_VERSION_CHECK": "true",
    "LANGSMITH_TRACING": "false",
    "OTEL_ENABLED": "false",
}
QUESTION = {"messages": [{"role": "user", "content": "Please refund order A-17."}]}
APPROVALS = {"refund_agent": {"decisions": [{"type": "approve"}]}, "refund_graph": True}
STOPPED = ("limit_reached", "no_progress", 4, 400, 3)

pytestmark = pytest.mark.timeout(600)


class DevServer(Server):
    """Serves examples/langgraph.json, with the graphs of served.py added."""

    def __init__(self, programs):
        self.programs = programs

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def ledger_url(self):
        return f"sqlite:///{self.directory}/writes.db"

    @property
    def log(self):
        return (self.directory / "server.log").read_text()

    def prepare(self):
        for source in (*ROOT.glob("examples/refund_*.py"), ROOT / "tests/stack/served.py"):
            shutil.copy(source, self.directory)
        config = json.loads((ROOT / "examples/langgraph.json").read_text())
        # By module, not by file: the server would run a file once for each graph.
        config["graphs"] |= {
            name: f"served:{name}"
            for name in (
                "async_graph",
                "async_agent",
                "wrapped",
                "child",
                "child_with_output",
                "child_with_quota",
                "search",
                "effects",
                "blocking",
            )
        }
        config["auth"] = {"path": "served:auth"}
        (self.directory / "langgraph.json").write_text(json.dumps(config))

    def environment(self):
        # uv compiles nothing, so the first start keeps its bytecode for the restart.
        return variables(LEDGER_URL=self.ledger_url, PYTHONDONTWRITEBYTECODE="", **OFFLINE)

    def command(self):
        options = ["--no-browser", "--no-reload", "--host", "127.0.0.1", "--port", str(self.port)]
        options += "--n-jobs-per-worker", "6"
        return [self.programs / "langgraph", "dev", *options]

    def is_ready(self):
        with suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/ok").is_success
        return False


class Thread:
    def __init__(self, client, graph):
        self.client, self.graph = client, graph
        self.id = client.threads.create()["thread_id"]

    def run(self, **request):
        """The run's result, once its state and its thread are seen to give the same report."""
        result = self.client.runs.wait(self.id, self.graph, **request)
        assert report(result) == report(self.state()) == report(self.client.threads.get(self.id))
        return result

    def state(self):
        return self.client.threads.get_state(self.id)

    def resume(self, answer, **command):
        return self.run(command={"resume": answer, **command})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The server cannot be installed beside the `dev` extra. With pip, installing it takes longer than the tests."""
    directory = tmp_path_factory.mktemp("server")
    run(sys.executable, "-m", "pip", "install", "--target", "tools", "uv", cwd=directory, PYTHONPATH="")
    uv, packages = directory / "tools/bin/uv", (f"{ROOT}[agents,cost]", "langgraph-cli[inmem]")
    run(uv, "venv", "--python", sys.executable, "env", cwd=directory)
    run(uv, "pip", "install", "--python", "env", *packages, cwd=directory, PYTHONPATH="")
    with DevServer(directory / "env/bin") as server:
        yield server


@pytest.fixture
def client(server):
    earlier = len(server.log)
    with get_sync_client(url=server.url, api_key=None) as client:
        yield client
    assert "BlockingError" not in server.log[earlier:]


def effects(client):
    return client.runs.wait(None, "effects", input={})


def side_by_side(scenario, *arguments):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(scenario, *arguments))


def approve_to_the_end(thread):
    for attempts in (2, 3):
        assert figures(thread.resume(APPROVALS[thread.graph]))[:4] == ("running", None, attempts, 100 * attempts)
    return thread.resume(APPROVALS[thread.graph])


def test_an_interrupt_a_resume_a_second_turn_and_a_restart(server, client):
    def two_turns(graph):
        thread = Thread(client, graph)
        for _ in range(2):
            paused = thread.run(input=QUESTION)
            assert ("__interrupt__" in paused, figures(paused)) == (True, ("running", None, 1, 100, 1))
            result = approve_to_the_end(thread)
            assert ("__interrupt__" in result, figures(result)) == (False, STOPPED)
            assert result["messages"][-1]["response_metadata"]["bounded"]["reason"] == "no_progress"

    def one_refund(graph):
        thread = Thread(client, graph)
        thread.run(input=QUESTION)
        assert thread.resume(APPROVALS[graph])["messages"][2]["content"] == "Refunded 25.00 for A-17."

    before = effects(client)
    for graph in APPROVALS:
        two_turns(graph)
    after = effects(client)
    assert (after["payments"], after["model_calls"] - before["model_calls"]) == ([["A-17", 25.0]], 16)

    server.restart(crash=True)
    for graph in APPROVALS:
        one_refund(graph)
    assert effects(client)["payments"] == []
    with open_ledger(server.ledger_url) as ledger:
        assert ledger.unknown() == []


def test_async_pieces_do_not_block_and_a_person_is_asked(client):
    def two_turns(graph):
        thread = Thread(client, graph)
        for _ in range(2):
            asked = thread.run(input=QUESTION)
            assert asked["__interrupt__"][0]["value"]["reason"] == "attempts"
            assert figures(asked) == ("limit_reached", "attempts", 3, 300, 2)
            assert figures(thread.resume(True)) == ("limit_reached", "attempts", 6, 600, 5)
            refused = thread.resume(False)
            assert ("__interrupt__" in refused, figures(refused)) == (False, ("limit_reached", "attempts", 6, 600, 5))
            assert report(refused).cost > 0
        return thread.id

    before = effects(client)
    threads = side_by_side(two_turns, ["async_graph", "async_agent"])
    after = effects(client)
    # Ten tool calls each: the price failed once and was then cached, and the payment was replayed.
    assert [after["calls"][thread] for thread in threads] == [{"price": 2, "pay": 1}] * 2
    assert after["model_calls"] - before["model_calls"] == 24


def test_the_server_does_refuse_a_blocking_call(server):
    with get_sync_client(url=server.url, api_key=None) as client:
        result = client.runs.wait(None, "blocking", input={}, raise_error=False)
    assert result["__error__"]["error"] == "BlockingError"
    assert "BlockingError" in server.log


def forgeries(state):
    """A whole tally, and the notes that the library keeps beside an unfinished step."""
    [task] = state["tasks"]
    entry = {"tokens": -1_000_000, "cost": 0.0, "tool_calls": -50}
    return [
        {"bounded_tally": state["values"]["bounded_tally"] | entry | {"loops": {}}},
        {"bounded_tally": {"version": 1, "task": task["id"], "entry": entry}},
        {"__no_writes__": {"version": 1, "exits": 99, "accounts": {task["id"]: [entry, None]}}},
    ]


def test_a_client_cannot_change_its_tally(client):
    def forge(case):
        graph, which = case
        thread = Thread(client, graph)
        thread.run(input=QUESTION)
        paused = thread.run(input=QUESTION | forgeries(thread.state())[which])
        assert figures(paused) == ("running", None, 1, 100, 1)

        resumed = thread.resume(APPROVALS[graph], update=forgeries(thread.state())[which])
        assert figures(resumed) == ("running", None, 2, 200, 2)

        client.threads.update_state(thread.id, forgeries(thread.state())[which])
        assert figures(thread.state()) == ("running", None, 2, 200, 2)
        assert figures(thread.run())[2:4] == (2, 200)
        assert figures(thread.resume(APPROVALS[graph])) == ("running", None, 3, 300, 3)

    side_by_side(forge, product(APPROVALS, range(3)))


def test_the_deployment_guides_client(server, tmp_path):
    code = samples("deployment.md", 'python title="needs the server"')
    printed = run(sys.executable, "-c", code.replace("http://127.0.0.1:2024", server.url), cwd=tmp_path)
    assert printed.startswith("limit_reached: no_progress, after 4 attempts, 400 tokens")


def test_with_budget_holds_a_nested_agent_through_a_pause_and_a_second_turn(client):
    thread = Thread(client, "wrapped")
    client.runs.wait(thread.id, "wrapped", input=QUESTION, interrupt_before=["helper"])
    for request in ({}, {"input": QUESTION}):
        result = thread.run(**request)
        assert figures(result) == ("limit_reached", "attempts", 3, 300, 3)
        assert "bounded" in result["messages"][-1]["response_metadata"]
    assert effects(client)["calls"][thread.id]["pay"] == 1


def test_cached_results_are_shared_by_one_tenants_threads_and_with_nobody_else(server, client):
    def search(user, request):
        headers = {"authorization": user, "x-request-id": str(uuid4())}
        thread_id = client.threads.create()["thread_id"]
        return client.runs.wait(thread_id, "search", input={"query": "returns"}, headers=headers, **request)

    acme, globex = {"context": {"tenant": "acme"}}, {"context": {"tenant": "globex"}}
    first = search("ann read", acme)
    assert first == {"query": "returns", "by_tool": 1, "by_policy": 1}
    others = side_by_side(search, ["ann read", "bob read", "ann write"], [globex, acme, acme])
    assert [sorted(result[key] for result in others) for key in ("by_tool", "by_policy")] == [[2, 3, 4]] * 2
    assert search("ann read", {"config": {"configurable": acme["context"]}}) == first
    assert "Not cached" not in server.log


@pytest.fixture
def remote(server, mode):
    """Makes a `RemoteGraph`, and closes its sync client. An async one ends with its event loop."""
    graphs = []
    yield lambda name: graphs.append(RemoteGraph(name, url=server.url, api_key=None)) or graphs[-1]
    for graph in graphs:
        graph.sync_client.close()


def calling_remote(child, checkpointer=None):
    builder = (
        StateGraph(State).add_node("child", child).add_node("after", lambda state: {"messages": [("ai", "After.")]})
    )
    return with_budget(builder.add_edge(START, "child").add_edge("child", "after").compile(checkpointer), Budget())


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
class TestRemoteGraphs:
    @pytest.mark.parametrize("name", ["child", "child_with_output"])
    @pytest.mark.parametrize(
        ("text", "expected"),
        [("Once.", ("completed", None, 200, True)), ("Go on for ever.", ("limit_reached", "attempts", 400, False))],
    )
    def test_a_node_adds_its_spend_and_its_stop(self, mode, remote, name, text, expected):
        ended = report(result := mode.invoke(calling_remote(remote(name)), {"messages": text}))
        assert (ended.outcome, ended.reason, ended.tokens, result["messages"][-1].text == "After.") == expected
        assert (ended.nodes["child"].tokens, ended.models["scripted"].calls) == (ended.tokens, ended.tokens // 100)

    @pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])
    def test_inside_a_tool_its_stop_is_a_result(self, mode, remote, form):
        child = remote("child")
        ask = tool("ask", description="Ask.")(
            lambda: child.invoke({"messages": "Go on for ever."})["messages"][-1]["content"]
        )
        result = mode.invoke(form(mode, ScriptedModel([tool_call("ask"), "Done."]), Budget(), [ask]), QUESTION)
        assert (report(result).outcome, report(result).tokens) == ("completed", 600)

    @pytest.mark.parametrize("stream_mode", [None, "messages", ["updates", "custom"]])
    def test_its_spend_counts_whatever_is_streamed(self, mode, remote, stream_mode):
        child, given, chunks = remote("child"), {"messages": "Once."}, []

        def read(state):
            chunks.extend(child.stream(given, stream_mode=stream_mode))

        async def aread(state):
            chunks.extend([chunk async for chunk in child.astream(given, stream_mode=stream_mode)])

        assert report(mode.invoke(calling_remote(aread if mode.is_async else read), QUESTION)).tokens == 200
        assert len(chunks) == len(list(child.stream(given, stream_mode=stream_mode)))

    def test_the_callers_quotas_are_charged_but_for_one_that_it_has_charged_itself(self, mode, remote):
        with open_ledger("memory://") as ledger:
            quotas = [Quota(name, ledger=ledger, scope="global", tokens=1000) for name in ("shared", "ours")]
            graph = with_budget(calling_remote(remote("child_with_quota")), Budget(quotas=quotas))
            mode.invoke(graph, {"messages": "Once."})
            assert [quota.status().tokens for quota in quotas] == [0, 200]

    def test_its_spend_counts_once_over_a_resume(self, mode, remote):
        child, own_thread = remote("child"), {"configurable": {"thread_id": str(uuid4())}}

        def ask_then_resume(state):
            child.invoke({"messages": "Ask."}, own_thread)
            child.invoke(Command(resume=True), own_thread)

        # The node that asks runs twice, and pays each time.
        assert report(mode.invoke(calling_remote(ask_then_resume), QUESTION)).tokens == 300
