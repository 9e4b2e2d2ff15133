"""The README in a fresh clone, and a wheel and a git URL with no extras outside the checkout."""

import json
import re

import pytest

from .environments import ROOT, new_environment, run, uv

pytestmark = pytest.mark.timeout(600)

# Only what is imported gets compiled, and only once.
CACHE_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}
README_BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
# As at Python's prompt, where a blank line ends a definition. An error there is printed, and the next line runs.
PASTE = "import code, sys; push = code.InteractiveConsole().push; [push(line) for line in sys.argv[1].split('\\n')]"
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
def test_the_readmes_first_sample_and_the_command_run_with_no_extras(source, programs, tmp_path):
    uv(programs, "pip", "uninstall", "langgraph-bounded")
    uv(programs, "pip", "install", source(programs))
    installed = json.loads(uv(programs, "pip", "list", "--format=json"))
    assert not {package["name"] for package in installed} & {"langchain", "psycopg", "redis", "genai-prices"}
    assert list(programs.parent.glob("lib/*/site-packages/langgraph_bounded/py.typed"))

    (tmp_path / "sample.py").write_text(next(code for language, code in README_BLOCKS if language == "python"))
    assert "limit_reached" in run(programs / "python", "sample.py", cwd=tmp_path, **CACHE_BYTECODE)

    (tmp_path / "loop.py").write_text(UNBOUNDED)
    found = run(programs / "langgraph-bounded", "check", "--json", "loop.py:graph", cwd=tmp_path, exits=1)
    assert [problem["code"] for problem in json.loads(found)] == ["unbounded-loop"]


def test_each_block_of_the_readme_runs_in_a_fresh_clone_after_the_command_above_it(tmp_path):
    """But for the test command, which `.ci/run` runs."""
    run("git", "clone", "-q", ROOT, ".", cwd=tmp_path)
    printed, promised = "", []
    for language, code in README_BLOCKS:
        if language == "python":
            printed += run(tmp_path / ".venv/bin/python", "-c", PASTE, code, cwd=tmp_path)
            promised += re.findall(r"^# (.*?)(?:[\d.]+ s)?$", code, re.MULTILINE)
        elif "bin/pytest" not in code:
            printed += run("sh", "-c", code, cwd=tmp_path, PYTHONPATH="")  # pip needs the package index.
    assert len(promised) == 2
    assert [line for line in promised if line not in printed] == []
