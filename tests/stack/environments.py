"""Fresh virtual environments outside the checkout, and the samples of the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def variables(**more):
    """Without what would lead to the checkout, a real model or a tracing service."""
    unwanted = ("PYTHONPATH", "OPENAI_", "LANGSMITH_", "LANGCHAIN_", "LANGGRAPH_", "LEDGER_URL")
    return {name: value for name, value in os.environ.items() if not name.startswith(unwanted)} | more


def run(*command, cwd, exits=0):
    done = subprocess.run(command, cwd=cwd, env=variables(), capture_output=True, text=True, check=False)
    assert done.returncode == exits, f"{command}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def new_environment(directory):
    """Its `bin` directory."""
    run(sys.executable, "-m", "venv", "env", cwd=directory)
    return directory / "env" / "bin"


def pip(programs, *arguments):
    return run(programs / "pip", *arguments, cwd=programs.parents[1])


def samples(page, fence="python"):
    """The page's blocks with exactly this fence, as one program."""
    text = (ROOT / "docs" / page).read_text()
    blocks = re.findall(rf"^```{re.escape(fence)}\n(.*?)^```$", text, flags=re.MULTILINE | re.DOTALL)
    assert blocks, f"{page} has no {fence} block"
    return "\n".join(blocks)
