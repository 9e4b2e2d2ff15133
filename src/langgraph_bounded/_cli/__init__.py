"""The `langgraph-bounded` command."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from importlib.metadata import version
from typing import NoReturn

from .._errors import LedgerError
from . import check, ledger
from .output import BAD_INPUT, BadInput, safe_streams, warn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # argparse quotes what it does not expect, which may be a URL with its password.
        raise BadInput(f"{re.sub(r'://.*', '://...', message, flags=re.S)}. See {self.prog} --help.")


@safe_streams()
def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="langgraph-bounded", description="Check graphs, and settle unknown writes.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('langgraph-bounded')}")
    commands = parser.add_subparsers(required=True, metavar="{check,ledger}")
    check.add_arguments(commands.add_parser("check", help=check.__doc__, description=check.__doc__))
    ledger.add_arguments(commands.add_parser("ledger", help=ledger.__doc__, description=ledger.__doc__))
    try:
        arguments = parser.parse_args(argv)
        code: int = arguments.run(arguments)
    except (BadInput, LedgerError) as error:
        warn(f"error: {error}")
        return BAD_INPUT
    return code
