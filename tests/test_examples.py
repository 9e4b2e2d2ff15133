"""The examples of budgets, run as a user runs them."""

import logging
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
LIMIT = "limit_reached"
OUTCOME = re.compile(r"(?:completed|limit_reached: \w+|failed: \w+)(?=.*, after \d+ attempt)")


def outcomes(name, **variables):
    clean = {key: value for key, value in os.environ.items() if not key.startswith("OPENAI_")}
    ran = subprocess.run(
        [sys.executable, EXAMPLES / f"{name}.py"], env=clean | variables, capture_output=True, text=True
    )
    assert ran.returncode == 0, ran.stderr
    return ran.stdout, OUTCOME.findall(ran.stdout)


EXPECTED = {
    "handoffs": [f"{LIMIT}: no_progress"],
    "research": [f"{LIMIT}: tokens"],
    "tool_loop": [f"{LIMIT}: attempts", "completed"],
    "draft_and_validate": ["completed", f"{LIMIT}: attempts", "failed: reject"],
    "retrieve_and_grade": ["completed", f"{LIMIT}: attempts", f"{LIMIT}: tokens", "failed: error"],
    "refund_agent": [f"{LIMIT}: no_progress"],
    "refund_graph": [f"{LIMIT}: no_progress"],
}


@pytest.mark.parametrize("name", EXPECTED)
def test_with_the_scripted_model(name):
    printed, found = outcomes(name)
    assert found == EXPECTED[name]
    assert ("Paid: [('A-17', 25.0)]" in printed) == name.startswith("refund")
    assert ("Paid: ['A-17']" in printed) == (name == "handoffs")
    assert ("Fact 1 about tides. Fact 2" in printed) == (name == "research")


@pytest.mark.parametrize("name", EXPECTED)
def test_with_an_endpoint(name, provider, monkeypatch, capsys, request):
    """In this process, which has the SDK imported."""
    for variable, value in {"BASE_URL": provider.url, "API_KEY": "unused", "MODEL": "ours"}.items():
        monkeypatch.setenv(f"OPENAI_{variable}", value)
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))  # One example turns warnings off.
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert len(OUTCOME.findall(capsys.readouterr().out)) == len(EXPECTED[name])
    assert {request["model"] for request in provider.requests} == {"ours"}


@pytest.mark.parametrize(("name", "most"), [("refund_graph", 12), ("refund_agent", 6)])
def test_the_refund_agents_plumbing_is_short(name, most):
    lines = (EXAMPLES / f"{name}.py").read_text().splitlines()
    uses = re.compile(r"lb\.|ledger=|open_ledger\(|Budget\(|report\(|(Bounded|TransientRetry)Middleware\(")
    ours = [line for line in lines if uses.search(line)]
    assert all(line.endswith("# bounded") for line in ours)
    assert 0 < len(ours) <= most
