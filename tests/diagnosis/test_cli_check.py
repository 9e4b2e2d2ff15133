"""`langgraph-bounded check`."""

import json
import os
import sys
from pathlib import Path

import pytest

GRAPHS = """
import contextlib
from langgraph.graph import START, MessagesState, StateGraph
from langgraph_sdk.runtime import ServerRuntime

print("Loading")
builder = StateGraph(MessagesState).add_node("spin", lambda state: {}).add_edge(START, "spin")
sound = builder.compile()
builder = StateGraph(MessagesState).add_node("spin", lambda state: {}).add_edge(START, "spin")
graph = builder.add_edge("spin", "spin").compile()
number = 3

def plain():
    return graph

def with_config(config):
    return config["configurable"].get("graph", builder)

def with_runtime(runtime: ServerRuntime):
    return None if runtime.execution_runtime else graph

def with_both(rt: "ServerRuntime[dict]", settings, /):
    return with_runtime(rt) and with_config(settings)

def with_defaults(checkpointer=None):
    return builder.compile(checkpointer=checkpointer)

async def awaited(config):
    return graph

@contextlib.contextmanager
def managed():
    yield graph

@contextlib.asynccontextmanager
async def managed_async(runtime: ServerRuntime):
    yield with_runtime(runtime)

def failing():
    raise KeyError("MODEL")

def needy(config, model):
    return graph
"""
FACTORIES = "plain with_config with_runtime with_both with_defaults awaited managed managed_async"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text if isinstance(text, str) else json.dumps(text))


@pytest.fixture(autouse=True)
def _graphs(tmp_path):
    write(tmp_path / "my_agent.py", GRAPHS)


def loops(ran):
    """The graphs in which the loop was found."""
    assert ran.code == 1, ran.err
    return [problem["graph"] for problem in json.loads(ran.out) if problem["nodes"] == ["spin"]]


def test_the_installed_command_and_the_module(command, tmp_path):
    write(tmp_path / "langgraph.json", {"graphs": {"good": "./my_agent.py:sound", "bad": "my_agent:graph"}})
    ran = command("check")
    assert ran.code == 1
    assert ran.out.splitlines()[:3] == ["good: ok", "bad: 1 problem", "  unbounded-loop at spin"]
    assert "bounded_router" in ran.out
    module = (sys.executable, "-m", "langgraph_bounded")
    assert command("check", "good", program=module)[:2] == (0, "good: ok\n")


@pytest.mark.parametrize(
    "source",
    [
        "my_agent:graph",
        "my_agent.py:graph",
        "./my_agent.py:builder",
        ".\\my_agent.py:graph",
        " my_agent.py: graph",
        *(f"./my_agent.py:{factory}" for factory in FACTORIES.split()),
    ],
)
def test_each_way_to_name_a_graph(cli, source):
    assert loops(cli("check", source, "--json")) == [source.strip()]
    write("langgraph.json", {"graphs": {"one": source, "two": {"path": source, "description": "The same"}}})
    assert loops(cli("check", "--json")) == ["one", "two"]


def test_json_has_each_field_and_nothing_that_the_module_printed(cli):
    ran = cli("check", "my_agent.py:graph", "my_agent.py:sound", "--json")
    [problem] = json.loads(ran.out)
    assert list(problem) == ["graph", "code", "nodes", "message"]
    assert ran.err == "Loading\n"
    assert cli("check", "my_agent.py:sound", "--json")[:2] == (0, "[]\n")


def test_ignore(cli):
    assert cli("check", "my_agent:graph", "--ignore", "unmetered", "--ignore", "unbounded-loop:spin").code == 0
    assert cli("check", "my_agent:graph", "--ignore", "unmetered, unbounded-loop").code == 0
    assert cli("check", "my_agent:graph", "--ignore", "unbounded-loop:other").code == 1
    assert "The codes are" in cli("check", "my_agent:graph", "--ignore", "loop").refusal()


@pytest.mark.parametrize("arguments", [("--config", "my app/langgraph.json"), ("my app/langgraph.json",)])
def test_a_project_elsewhere_with_packages_and_an_environment(cli, arguments):
    write("my app/libs/shared_graphs.py", GRAPHS)
    write("my app/src/my_app/__init__.py", "from .graph import graph")
    write("my app/src/my_app/parts.py", "import os; KEY = os.environ['MY_KEY']; from shared_graphs import graph")
    write(
        "my app/src/my_app/graph.py",
        "from .parts import graph; from my_app.parts import KEY; assert KEY == 'a b'",
    )
    write("my app/.env", '# Keys\nexport MY_KEY="a b"\n')
    graphs = {"file": "./src/my_app/graph.py:graph", "module": "my_app:graph", "web": "./web/agent.ts:graph"}
    write("my app/langgraph.json", {"dependencies": [".", "./libs", "httpx"], "graphs": graphs, "env": ".env"})
    ran = cli("check", "--json", *arguments)
    assert loops(ran) == ["file", "module"]
    assert "web is not checked" in ran.err


KEYED = "import os\nprint(os.environ['MY_KEY'])\nfrom my_agent import sound as graph"


def test_the_environment(cli):
    write("keyed.py", KEYED)
    write("langgraph.json", {"graphs": {"a": "./keyed.py:graph"}, "env": ".env"})
    for graphs in ((), ("keyed.py:graph",)):
        assert "line 2) (.env, which langgraph.json names, does not exist.)" in cli("check", *graphs).refusal()
    Path(".env").write_text("MY_KEY=1", "utf-16")
    assert ".env (UnicodeDecodeError). It must be NAME=value in UTF-8" in cli("check").refusal()
    write("langgraph.json", {"graphs": {"a": "./keyed.py:graph"}, "env": {"MY_KEY": "1"}})
    assert cli("check") == (0, "a: ok\n", "1\nLoading\n")


@pytest.mark.parametrize(
    ("files", "arguments"),
    [
        ({".env": "MY_KEY=right"}, ["app/keyed.py:graph"]),
        ({".env": "\ufeffMY_KEY = 'right'\r\n"}, ["app.keyed:graph"]),
        ({".env": "MY_KEY=wrong", "app/.env": "MY_KEY=right"}, ["app\\keyed.py:graph"]),
        ({".env": "MY_KEY=right", "app/.env/pyvenv.cfg": ""}, ["app/keyed.py:graph"]),
        ({".env": "MY_KEY=right", "langgraph.json": {"graphs": {"a": "app.keyed:graph"}}}, []),
        ({".env": "MY_KEY=wrong", "keys": "MY_KEY=right", "langgraph.json": {"env": "keys"}}, ["app.keyed:graph"]),
        ({"app/keys": "MY_KEY=right", "app/langgraph.json": {"env": "./keys"}}, ["app/keyed.py:graph"]),
        ({"ci/keys": "MY_KEY=right", "ci/a.json": {"env": "keys"}}, ["-c", "ci/a.json", "app/keyed.py:graph"]),
    ],
)
def test_a_graph_gets_the_environment_of_its_project_however_it_is_named(cli, files, arguments):
    for path, text in {"app/__init__.py": "", "app/keyed.py": KEYED, **files}.items():
        write(path, text)
    ran = cli("check", *arguments)
    assert (ran.code, ran.err) == (0, "right\nLoading\n")


def test_only_a_file_that_the_config_names_overrides_the_environment(cli):
    write("keyed.py", KEYED)
    write(".env", "MY_KEY=file")
    os.environ["MY_KEY"] = "shell"
    assert cli("check", "keyed.py:graph").err.startswith("shell")
    write("langgraph.json", {"env": ".env"})
    assert cli("check", "keyed.py:graph").err.startswith("file")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(cli, encoding):
    Path("langgraph.json").write_text('{"graphs":\r\n{"é": "./my_agent.py:graph"}}\r\n', encoding)
    assert loops(cli("check", "--json")) == ["é"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("missing.py:graph", "There is no file missing.py"),
        ("missing:graph", "No module named 'missing'"),
        ("quiet.py:grahp", "has no graph 'grahp'. Try quiet.py:builder or quiet.py:sound"),
        ("quiet.py", "after a colon. Try quiet.py:builder"),
        ("quiet", "after a colon. Try quiet:builder"),
        (":graph", "names no module"),
        ("quiet.py:number", "gives int, not a graph"),
        ("quiet.py:failing", "KeyError: 'MODEL'"),
        ("quiet.py:needy", "needs 'model'"),
        ("syntax.py:graph", "SyntaxError"),
        ("exits.py:graph", "SystemExit"),
        ("raises.py:graph", r"ValueError: first\x1b[2J ("),
        ("./notes.txt:graph", "not a Python file"),
    ],
)
def test_a_graph_that_cannot_be_loaded(cli, source, words):
    write("quiet.py", GRAPHS.replace("print", "str"))
    write("syntax.py", "def (")
    write("exits.py", "raise SystemExit(0)")
    write("raises.py", r"raise ValueError('first\x1b[2J\nsecond')")
    write("notes.txt", "")
    assert words in cli("check", source).refusal()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ('{"graphs": {"a" "a.py:b"}}', "line 1 column 17"),
        ("", "not valid JSON"),
        ([], 'no "graphs"'),
        ({"graphs": {}}, 'no "graphs"'),
        ({"graphs": ["a.py:b"]}, 'no "graphs"'),
        ({"graphs": {"a": {"description": "b"}}}, "has no path"),
        ({"graphs": {"a": None}}, "has no path"),
        ({"graphs": {"a": "a.py:b"}, "dependencies": "."}, '"dependencies"'),
        ({"graphs": {"a": "a.py:b"}, "env": [".env"]}, '"env"'),
        ({"graphs": {"a": "./a.ts:b"}}, "no Python graph"),
    ],
)
def test_a_broken_config(cli, config, words):
    write("langgraph.json", config)
    assert words in cli("check").refusal()


def test_a_missing_config_or_name(cli):
    assert "There is no langgraph.json" in cli("check").refusal()
    assert "Cannot read ." in cli("check", "--config", ".").refusal()
    write("langgraph.json", {"graphs": {"agent": "my_agent:graph"}})
    assert "has no graph 'agnet'. It has 'agent'" in cli("check", "agnet").refusal()
    assert "--help" in cli().refusal()


def test_names_stay_text(cli):
    write("odd.py", GRAPHS.replace('"spin"', r'"s\x1b[2J\n"'))
    out = cli("check", "odd.py:graph").out
    assert r"unbounded-loop at s\x1b[2J\n" in out
    assert all(line.isprintable() for line in out.split("\n"))


@pytest.mark.parametrize(
    "secret", ["postgresql://me:hunter2@db/app", "redis://:a/@hunter2@db", "host=db password='a hunter2'"]
)
def test_a_password_is_never_quoted(cli, secret):
    Path("connects.py").write_text(f"raise OSError({secret!r})")
    assert "OSError" in (line := cli("check", "connects.py:graph").refusal())
    assert "hunter2" not in line + cli("check", secret).refusal() + cli("ledger", "unknown", "x", secret).refusal()


def test_rare_failures_get_one_message_too(cli):
    Path("cancelled.py").write_text("import asyncio\nraise asyncio.CancelledError")
    Path("deep.json").write_text("[" * 100_000)
    assert "CancelledError" in cli("check", "cancelled.py:graph").refusal()
    assert "not valid JSON" in cli("check", "deep.json").refusal()
    assert "There is no" in cli("check", "--config", "~no-such-user/langgraph.json").refusal()
