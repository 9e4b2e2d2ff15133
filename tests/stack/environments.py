"""Fresh virtual environments outside the checkout, and the samples of the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def variables(**more):
    """Without what would lead to the checkout, a real model, a tracing service or any host but loopback."""
    unwanted = ("PYTHONPATH", "OPENAI_", "LANGSMITH_", "LANGCHAIN_", "LANGGRAPH_", "LEDGER_URL")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    return kept | {"PYTHONPATH": str(ROOT / "tests/support/offline")} | more


def run(*command, cwd, exits=0, **more):
    done = subprocess.run(command, cwd=cwd, env=variables(**more), capture_output=True, text=True, check=False)
    assert done.returncode == exits, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def new_environment(directory):
    """Its `bin` directory."""
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=directory)
    return directory / "env" / "bin"


def uv(programs, *arguments):
    """The one command that may leave loopback, for the package index."""
    python = programs / "python"
    return run(sys.executable, "-m", "uv", *arguments, "--python", python, cwd=programs.parents[1], PYTHONPATH="")


def samples(page, fence="python"):
    """The page's blocks with exactly this fence, as one program."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(rf"^```{re.escape(fence)}\n(.*?)^```$", text, flags=re.MULTILINE | re.DOTALL)
    assert blocks, f"{page} has no {fence} block"
    return "\n".join(blocks)
