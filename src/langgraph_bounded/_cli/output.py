"""What the command prints. Whatever is not its own wording passes through here."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Sequence
from typing import TextIO

from .._shared.log import printable

FOUND_PROBLEMS, BAD_INPUT = 1, 2

# This matches a password in a URL, or as a setting. A password may hold a slash or an @ that was never escaped.
_PASSWORD = re.compile(r"""(://[^\s:/]*:)\S+(?=@)|((?:password|pwd)\s*=\s*)(?:'[^']*'|"[^"]*"|[^\s&;]+)""", re.I)


class BadInput(Exception):
    """Ends the command with this one message."""


def write(stream: TextIO, text: str = "") -> None:
    """Write and flush. Once the reader has gone, as `head` does, the rest is dropped and the exit code still holds."""
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(line: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    write(sys.stdout, printable(line).encode(encoding, "backslashreplace").decode(encoding) + "\n")


def warn(line: str) -> None:
    """Print to stderr with passwords masked. The line may quote an argument or an error, and CI keeps its logs."""
    line = _PASSWORD.sub(r"\1\2***", line)
    write(sys.stderr, f"langgraph-bounded: {printable(line)}\n")


def say_json(value: object) -> None:
    write(sys.stdout, json.dumps(value, indent=2) + "\n")


def say_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
