"""List the writes whose outcome is unknown, and settle them."""

from __future__ import annotations

import argparse
import json
import os
from uuid import UUID

from ..ledgers import Ledger
from ..ledgers._open import open_existing_ledger
from ..ledgers._record import WriteRecord
from .output import BadInput, counted, say, say_json, say_table

_URL_VARIABLE = "LANGGRAPH_BOUNDED_LEDGER"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="{unknown,resolve,release}")
    for name, run, purpose in (
        ("unknown", _unknown, "List the writes that may or may not have taken effect."),
        ("resolve", _resolve, "Settle a write that did happen. Later calls get the result given here."),
        ("release", _release, "Settle a write that did not happen. The next call runs it."),
    ):
        action = actions.add_parser(name, help=purpose, description=purpose)
        action.set_defaults(run=run)
        # With nargs="?", Python 3.11 would not take an ID that follows an option. So both arguments are plain ones
        # that are not required, and an ID without a URL arrives as `url`.
        url = action.add_argument("url", metavar="[URL]", help=f"the ledger (default: ${_URL_VARIABLE})")
        url.required = False
        if run is not _unknown:
            action.add_argument("id", metavar="ID", help="the write, as `ledger unknown` lists it").required = False
        if run is _resolve:
            result = action.add_mutually_exclusive_group(required=True)
            result.add_argument("--result", metavar="JSON", help="what the function would have returned")
            result.add_argument("--text", help="the same, where that is a str")
        action.add_argument("--json", action="store_true", help="print JSON")


def _opened(arguments: argparse.Namespace) -> Ledger:
    if not (url := arguments.url or os.environ.get(_URL_VARIABLE)):
        raise BadInput(f"Name the ledger, as in sqlite:///writes.db, or set {_URL_VARIABLE}.")
    try:
        return open_existing_ledger(url)
    except ValueError as error:
        raise BadInput(str(error)) from None


def _id(arguments: argparse.Namespace) -> str:
    if arguments.id is None:
        arguments.url, arguments.id = None, arguments.url or ""
    try:
        return str(UUID(arguments.id.strip()))
    except ValueError:
        # The value is not shown, because without an ID it is the URL, which may hold a password.
        raise BadInput("The last argument must be a write's ID, as `ledger unknown` lists it.") from None


def _as_data(record: WriteRecord) -> dict[str, object]:
    return {
        "id": record.id,
        "name": record.name,
        "scope": record.scope,
        "key": record.key,
        "started_at": record.started_at.isoformat(),
        "last_seen_at": record.last_seen_at.isoformat(),
        "error_type": record.error_type,
    }


def _key(record: WriteRecord) -> str:
    return record.key if isinstance(record.key, str) else repr(record.key)


def _unknown(arguments: argparse.Namespace) -> int:
    with _opened(arguments) as ledger:
        records = ledger.unknown()
    if arguments.json:
        say_json([_as_data(record) for record in records])
    elif not records:
        say("No write is unknown.")
    else:
        rows = [
            (
                r.id,
                r.name,
                r.scope,
                _key(r),
                f"{r.last_seen_at:%Y-%m-%d %H:%M:%S}",
                r.error_type or "worker lost",
            )
            for r in records
        ]
        say_table([("ID", "NAME", "SCOPE", "KEY", "LAST SEEN (UTC)", "CAUSE"), *rows])
        say()
        say(f"{counted(len(records), 'unknown write')}. Ask the receiver, then `ledger resolve` or `ledger release`.")
    return 0


def _resolve(arguments: argparse.Namespace) -> int:
    id = _id(arguments)
    try:
        result = arguments.text if arguments.result is None else json.loads(arguments.result)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"--result is not valid JSON: {error}. For plain text, use --text.") from None
    with _opened(arguments) as ledger:
        record = ledger._lookup(id).listed()
        try:
            ledger.resolve(record, result)
        except TypeError as error:
            raise BadInput(str(error)) from None
    return _settled(arguments, record, "resolved", "Later calls get this result.")


def _release(arguments: argparse.Namespace) -> int:
    id = _id(arguments)
    with _opened(arguments) as ledger:
        record = ledger._lookup(id).listed()
        ledger.release(record)
    return _settled(arguments, record, "released", "The next call runs it.")


def _settled(arguments: argparse.Namespace, record: WriteRecord, how: str, effect: str) -> int:
    if arguments.json:
        say_json(_as_data(record) | {"settled": how})
    else:
        say(f"{how.capitalize()} {record.name} for {_key(record)}. {effect}")
    return 0
