"""Runs mypy on a user's code."""

import re
import subprocess
import sys
from pathlib import Path


def assert_only_marked_lines_fail(code):
    """A line that mypy must refuse ends in `# wrong`."""
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--follow-imports=silent",
        "--config-file=",
        "--strict",
        "-c",
        code,
    ]
    output = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout
    wrong = [number for number, line in enumerate(code.splitlines(), 1) if line.endswith("# wrong")]
    assert [int(number) for number in re.findall(r"<string>:(\d+): error", output)] == wrong, output
