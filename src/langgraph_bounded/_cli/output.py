"""What the command prints. Whatever is not its own wording passes through here."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

from .._shared.log import printable

FOUND_PROBLEMS, BAD_INPUT = 1, 2

# This matches a password in a URL, or as a setting. A password may hold a slash or an @ that was never escaped.
_PASSWORD = re.compile(r"""(://[^\s:/]*:)\S+(?=@)|((?:password|pwd)\s*=\s*)(?:'[^']*'|"[^"]*"|[^\s&;]+)""", re.I)


class BadInput(Exception):
    """Ends the command with this one message."""


class _Stream:
    """A standard stream that drops what it cannot deliver, as when `head` has gone. The exit code then still holds."""

    def __init__(self, stream: TextIO, *, has_result: bool) -> None:
        self._stream, self._has_result = stream, has_result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            if not self._stream.closed:
                self._stream.write(text)
                self._stream.flush()
        except OSError as error:
            # Python flushes the stream once more as it exits, and would then fail in the same way.
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            # A result that someone still wants, as on a full disk, must not look complete.
            if self._has_result and not isinstance(error, BrokenPipeError):
                raise BadInput(f"Cannot write the output: {error.strerror}.") from None
        return len(text)


@contextmanager
def safe_streams() -> Iterator[None]:
    """Guard all that is printed, also by argparse and by the user's modules."""
    with (
        open(os.devnull, "w") as nowhere,  # Python has `None` for a stream that was closed before it started.
        redirect_stdout(cast("TextIO", _Stream(sys.stdout or nowhere, has_result=True))),
        redirect_stderr(cast("TextIO", _Stream(sys.stderr or nowhere, has_result=False))),
    ):
        yield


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
