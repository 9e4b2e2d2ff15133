"""What the command prints. Whatever is not its own wording passes through here."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Sequence

from .._shared.log import printable

FOUND_PROBLEMS, BAD_INPUT = 1, 2

# This matches a password in a URL, or as a setting. A password may hold a slash or an @ that was never escaped.
_PASSWORD = re.compile(r"""(://[^\s:/]*:)\S+(?=@)|((?:password|pwd)\s*=\s*)(?:'[^']*'|"[^"]*"|[^\s&;]+)""", re.I)


class BadInput(Exception):
    """Ends the command with this one message."""


def say(line: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def warn(line: str) -> None:
    """Print to stderr with passwords masked. The line may quote an argument or an error, and CI keeps its logs."""
    line = _PASSWORD.sub(r"\1\2***", line)
    print(f"langgraph-bounded: {printable(line)}", file=sys.stderr)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say_table(rows: Sequence[Sequence[str]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
