"""The tools of `langchain.mcp`, from a real server. It needs `mcp` 2, which langchain-mcp-adapters rules out."""

import json
from pathlib import Path

import pytest

from .environments import ROOT, new_environment, run, uv


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """What came of each call, and the server's effects."""
    directory = tmp_path_factory.mktemp("mcp")
    programs = new_environment(directory)
    uv(programs, "pip", "install", ROOT, "langchain[mcp]")
    printed = run(programs / "python", Path(__file__).parent / "langchain_mcp/agent.py", cwd=directory)
    return json.loads(printed), (directory / "effects").read_text().split()


@pytest.mark.parametrize(
    ("name", "effects", "said", "ending", "unknown"),
    [
        ("look", 2, "done", "completed", 0),
        ("put", 2, "done", "completed", 0),
        ("send", 1, "may have taken effect", "completed", 0),
        ("refund", 1, "Result unknown", "write_unknown", 1),
        ("crash", 1, "Result unknown", "write_unknown", 1),
        ("refuse", 0, "needs a manager", "completed", 0),
        ("ask", 1, "done", "completed", 0),
        ("ask, not accepted", 0, "If the server always asks before it writes, pass not_applied=", "raised", 1),
    ],
)
def test_a_call_has_no_second_effect(outcome, name, effects, said, ending, unknown):
    found, all_effects = outcome
    assert (all_effects.count(name), found[name]["ending"], found[name]["unknown"]) == (effects, ending, unknown)
    assert said in found[name]["said"]
