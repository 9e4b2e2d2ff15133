"""Output that cannot be delivered costs no traceback. A reader that has gone does not change the exit code."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from langgraph_bounded import open_ledger

from .conftest import COMMAND
from .test_cli_check import GRAPHS
from .test_cli_ledger import URL, Shop


def broken_pipe(buffering=-1):
    reader, writer = os.pipe()
    os.close(reader)
    return open(writer, "w", buffering)


def closed_file():
    with open(os.devnull, "w") as file:
        return nullcontext(file)


# `sys.stdout` is `None` in a program that was started with it closed. A real stderr is flushed at each line.
GONE = {"pipe": broken_pipe, "pipe by line": lambda: broken_pipe(1), "closed": closed_file, "none": nullcontext}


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
@pytest.mark.parametrize("gone", GONE.values(), ids=GONE)
def test_each_subcommand(cli, monkeypatch, arguments, code, gone):
    Path("agent.py").write_text(GRAPHS)
    with open_ledger(URL) as ledger:
        id = Shop(ledger).lose()
    # Closing a stream flushes it, as the interpreter does when it exits.
    with gone() as out, gone() as err, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", err)
        assert cli(*arguments.format(url=URL, id=id).split()).code == code


def test_the_installed_command():
    with broken_pipe() as out:
        ran = subprocess.run([COMMAND, "--help"], stdout=out, stderr=subprocess.PIPE, check=False)
    assert (ran.returncode, ran.stderr) == (0, b"")


def test_the_installed_command_with_stdout_closed(command, tmp_path):
    (tmp_path / "agent.py").write_text(GRAPHS)
    ran = command("check", "agent.py:graph", program=("sh", "-c", '"$0" "$@" >&-', COMMAND))
    assert ran == (1, "", "Loading\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It needs a device that is always full.")
@pytest.mark.parametrize(
    ("stream", "expected"),
    [
        ("stdout", (2, "", "Loading\nlanggraph-bounded: error: Cannot write the output: No space left on device.\n")),
        ("stderr", (0, "[]\n", "")),
    ],
)
def test_a_full_disk_is_an_error_only_if_the_result_is_lost(cli, monkeypatch, stream, expected):
    Path("agent.py").write_text(GRAPHS)
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, stream, full)
        assert cli("check", "agent.py:sound", "--json") == expected
