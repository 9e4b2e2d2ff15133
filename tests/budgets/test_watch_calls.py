"""`watch_calls` tells a healthy poll from a stuck loop."""

import itertools
import re

import pytest
from langchain_core.messages import AIMessage
from langchain_core.tools import tool

from langgraph_bounded import Budget, report, watch_calls
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import ASK, QUESTION, as_agent, as_graph, as_wrapped, weather

every_form = pytest.mark.parametrize("form", [as_graph, as_agent, as_wrapped])
POLL = tool_call("status")


def ending(mode, form, script, tools, progress):
    graph = form(mode, ScriptedModel(script), Budget(attempts=12, repeats=3), tools, progress=progress)
    found = report(mode.invoke(graph, QUESTION))
    return found.reason, found.tool_calls


@tool
def status() -> str:
    """Say how the job is doing."""
    return "running"


@tool
def shell(command: object, why: str = "") -> str:
    """Run a command."""
    return "not found"


@every_form
@pytest.mark.parametrize("ignored", [["status"], "status", [status]], ids=["names", "a name", "tools"])
def test_a_poll_completes(mode, form, ignored):
    script = [POLL] * 6 + ["Done."]
    assert ending(mode, form, script, [status], watch_calls()) == ("no_progress", 3)
    assert ending(mode, form, script, [status], watch_calls(ignore_tools=ignored)) == (None, 6)


@every_form
@pytest.mark.parametrize(
    ("script", "calls"),
    [
        ([ASK, POLL, ASK, POLL, POLL, ASK, POLL], 6),
        ([ASK, AIMessage("", tool_calls=POLL.tool_calls + ASK.tool_calls), ASK, POLL], 4),
    ],
    ids=["between", "beside"],
)
def test_a_poll_ends_no_streak(mode, form, script, calls):
    assert ending(mode, form, script, [status, weather], watch_calls(ignore_tools=["status"])) == ("no_progress", calls)


@every_form
def test_a_reworded_argument_is_no_progress(mode, form):
    reworded = [tool_call("shell", command="make", why=f"try {n}") for n in range(12)]
    changed = [tool_call("shell", command=f"make {n}", why="try") for n in range(12)]
    assert ending(mode, form, reworded, [shell], None)[0] == "attempts"
    assert ending(mode, form, reworded, [shell], watch_calls(ignore_args=["why"])) == ("no_progress", 3)
    assert ending(mode, form, changed, [shell], watch_calls(ignore_args=["why"]))[0] == "attempts"


@every_form
@pytest.mark.parametrize("mask", [r"req_\d+", re.compile(r"REQ_\d+", re.IGNORECASE)], ids=["text", "compiled"])
@pytest.mark.parametrize(
    "shape",
    [str, lambda text: {"error": text}, lambda text: [{"type": "text", "text": text}]],
    ids=["text", "json", "blocks"],
)
def test_a_new_request_id_is_no_progress(mode, form, mask, shape):
    ids = itertools.count()
    failing = tool("shell", description="Run.")(lambda command: shape(f"Failed, req_{next(ids)}"))
    script = [tool_call("shell", command={"lines": [f"retry req_{n}"]}) for n in range(12)]
    assert ending(mode, form, script, [failing], watch_calls(mask=mask)) == ("no_progress", 3)


@every_form
def test_what_the_mask_leaves_still_counts(mode, form):
    ids = itertools.count()
    paging = tool("status", description="Say.")(lambda: f"Page {next(ids)}, req_{next(ids)}")
    assert ending(mode, form, [POLL], [paging], watch_calls(mask=r"req_\d+"))[0] == "attempts"


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("mask", "(", ValueError),
        ("mask", 5, TypeError),
        ("mask", b"id", TypeError),
        ("mask", re.compile(b"id"), TypeError),
        ("mask", ["id"], TypeError),
        ("ignore_tools", [5], TypeError),
        ("ignore_tools", len, TypeError),
        ("ignore_args", None, TypeError),
    ],
)
def test_a_bad_argument_is_named(name, value, error):
    with pytest.raises(error, match=name):
        watch_calls(**{name: value})


@every_form
def test_it_has_to_be_called(mode, form):
    with pytest.raises(TypeError, match=r"watch_calls\("):
        form(mode, ScriptedModel([ASK]), Budget(repeats=3), progress=watch_calls)
