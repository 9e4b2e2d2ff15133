"""A reader that has gone, as `head` does, costs no traceback and does not change the exit code."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from langgraph_bounded import open_ledger

from .conftest import COMMAND
from .test_cli_check import GRAPHS
from .test_cli_ledger import URL, Shop


def broken_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w")


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("check agent.py:graph", 1),
        ("check agent.py:sound --json", 0),
        ("check missing.py:graph", 2),
        ("ledger unknown {url}", 0),
        ("ledger resolve {url} {id} --text paid --json", 0),
        ("ledger release {url} {id}", 0),
    ],
)
def test_each_subcommand(cli, monkeypatch, arguments, code):
    Path("agent.py").write_text(GRAPHS)
    with open_ledger(URL) as ledger:
        id = Shop(ledger).lose()
    # Closing a stream flushes it, as the interpreter does when it exits.
    with broken_pipe() as out, broken_pipe() as err, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        assert cli(*arguments.format(url=URL, id=id).split()).code == code


def test_the_installed_command():
    with broken_pipe() as out:
        ran = subprocess.run([COMMAND, "--help"], stdout=out, stderr=subprocess.PIPE, check=False)
    assert (ran.returncode, ran.stderr) == (0, b"")
