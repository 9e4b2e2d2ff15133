import os
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

from langgraph_bounded._cli import main

COMMAND = Path(sysconfig.get_path("scripts"), "langgraph-bounded")


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    def refusal(self):
        """The one message of a command that was given bad input."""
        assert (self.code, self.out) == (2, "")
        [line] = self.err.splitlines()
        return line


@pytest.fixture
def command(tmp_path):
    """Runs the installed command in a process of its own."""

    def run(*arguments, program=(COMMAND,)):
        ran = subprocess.run([*program, *arguments], cwd=tmp_path, capture_output=True, text=True, check=False)
        return Ran(ran.returncode, ran.stdout, ran.stderr)

    return run


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs its `main` here, which is far quicker, and undoes what loading a project does."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "environ", dict(os.environ))
    yield lambda *arguments: Ran(main(arguments), *capsys.readouterr())
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str([getattr(module, "__dict__", {}).get(key) for key in ("__file__", "__path__")]):
            del sys.modules[name]
