"""A wheel and a git URL, with no extras, in a fresh environment outside the checkout."""

import json

import pytest

from .environments import ROOT, new_environment, run, samples, uv

pytestmark = pytest.mark.timeout(600)

# Only what is imported gets compiled, and only once.
CACHE_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
UNBOUNDED = """
from langgraph.graph import START, MessagesState, StateGraph

graph = StateGraph(MessagesState).add_node("again", lambda state: {})
graph.add_edge(START, "again").add_edge("again", "again")
"""


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """One environment serves both, so that its modules are compiled once."""
    return new_environment(tmp_path_factory.mktemp("installs"))


def wheel(programs):
    uv(programs, "build", "--wheel", "--out-dir", programs.parent, ROOT)
    [built] = programs.parent.glob("*.whl")
    return built


def git_url(programs):
    """Of the last commit."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_start_page_and_the_command_run_with_no_extras(source, programs, tmp_path):
    uv(programs, "pip", "uninstall", "langgraph-bounded")
    uv(programs, "pip", "install", source(programs))
    installed = json.loads(uv(programs, "pip", "list", "--format=json"))
    assert not {package["name"] for package in installed} & {"langchain", "psycopg", "redis", "genai-prices"}
    assert list(programs.parent.glob("lib/*/site-packages/langgraph_bounded/py.typed"))

    (tmp_path / "sample.py").write_text(samples("index.md"))
    assert "limit_reached" in run(programs / "python", "sample.py", cwd=tmp_path, **CACHE_BYTECODE)

    (tmp_path / "loop.py").write_text(UNBOUNDED)
    found = run(programs / "langgraph-bounded", "check", "--json", "loop.py:graph", cwd=tmp_path, exits=1)
    assert [problem["code"] for problem in json.loads(found)] == ["unbounded-loop"]
