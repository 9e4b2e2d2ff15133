"""What `@idempotent` and `Quota` need of a store, as checks that any test runner can call."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from uuid import uuid4

from ..ledgers import Ledger, Row
from ..ledgers._record import done_row, new_token, running_row

T = TypeVar("T")

_RACERS = 8
_RACES = 15
_TICK = 0.02  # Long enough for any store's clock to move.


def check_ledger(ledger: Ledger) -> None:
    """Check that a ledger keeps the contract that `@idempotent` and `Quota` rely on.

    It takes about a second, and leaves a few rows behind, so give it a store that is for tests. It cannot
    tell whether a commit survives a crash.

    Args:
        ledger: An open ledger. It is left open.

    Raises:
        AssertionError: Names every rule that the ledger broke.

    Example:
        ```python
        with MyLedger() as ledger:
            check_ledger(ledger)
        ```
    """
    if not isinstance(ledger, Ledger):
        raise TypeError(f"check_ledger takes an open Ledger, not a {type(ledger).__name__}.")
    broken: dict[str, Exception] = {}
    for rule in _RULES:
        try:
            rule(ledger)
        except Exception as error:
            broken[rule.__name__.strip("_").replace("_", " ")] = error
    if broken:
        lines = "".join(f"\n- {rule}: {type(error).__name__}: {error}" for rule, error in broken.items())
        raise AssertionError(f"{ledger!r} breaks the ledger contract:{lines}") from next(iter(broken.values()))


def _expect(holds: object, otherwise: str) -> None:
    if not holds:  # Not `assert`, which `python -O` removes.
        raise AssertionError(otherwise)


def _new_row(key: str = "key") -> Row:
    return running_row(str(uuid4()), "check_ledger", "global", (key,), {}, 3600, None)


def _rival(row: Row) -> Row:
    return row._replace(token=new_token())


def _read(ledger: Ledger, id: str) -> Row:
    if (row := ledger.get(id)) is None:
        raise AssertionError("get did not find a row that was stored")
    return row


def _race(move: Callable[[Row], T], row: Row) -> list[T]:
    start = threading.Barrier(_RACERS)

    def run(rival: Row) -> T:
        start.wait()
        return move(rival)

    with ThreadPoolExecutor(_RACERS) as racers:
        return list(racers.map(run, [_rival(row) for _ in range(_RACERS)]))


def _insert_keeps_the_first_row(ledger: Ledger) -> None:
    row = _new_row()
    _expect(ledger.get(row.id) is None, "get found a row that was never stored")
    _expect(ledger.insert(row)[:5] == row[:5], "insert did not return the new row")
    _expect(ledger.insert(_rival(row))[:5] == row[:5], "a second insert did not return the first row")
    _expect(_read(ledger, row.id)[:5] == row[:5], "a second insert changed the row")


def _content_comes_back_unchanged(ledger: Ledger) -> None:
    row = _new_row("'\"\\%s?$1;\0\N{BANKNOTE WITH EURO SIGN}" * 2000)
    _expect(ledger.insert(row)[:5] == row[:5], "a long body was changed")
    done = done_row(row, bytes(range(256)) * 1000, None)
    ledger.replace(done, row.token)
    _expect(_read(ledger, row.id)[:5] == done[:5], "get changed a long binary result")
    _expect(ledger.insert(row)[:5] == done[:5], "insert changed a long binary result")


def _changes_need_the_token(ledger: Ledger) -> None:
    row = _new_row()
    _expect(not ledger.replace(row, row.token) and not ledger.get(row.id), "replace made a row")
    _expect(not ledger.delete(row.id, row.token), "delete claimed to remove an absent row")
    ledger.insert(row)
    newer = _rival(row)
    _expect(not ledger.replace(newer, newer.token), "replace accepted a wrong token")
    _expect(not ledger.delete(row.id, newer.token), "delete accepted a wrong token")
    _expect(_read(ledger, row.id).token == row.token, "a refused change changed the row")
    _expect(ledger.replace(newer, row.token), "replace refused the right token")
    _expect(not ledger.replace(row, row.token), "replace accepted an old token")
    _expect(ledger.delete(row.id, newer.token), "delete refused the right token")
    _expect(ledger.get(row.id) is None, "a deleted row is still there")


def _a_renewal_defeats_a_change_that_did_not_see_it(ledger: Ledger) -> None:
    row = _new_row()
    before = ledger.insert(row).updated_at
    time.sleep(_TICK)
    _expect(ledger.replace(row, row.token), "replace refused to store the same row again")
    _expect(not ledger.replace(_rival(row), row.token, before), "replace ignored updated_at")
    _expect(not ledger.delete(row.id, row.token, before), "delete ignored updated_at")
    _expect(ledger.replace(row, row.token, _read(ledger, row.id).updated_at), "replace refused updated_at")
    _expect(ledger.delete(row.id, row.token, _read(ledger, row.id).updated_at), "delete refused updated_at")


def _the_store_sets_the_times(ledger: Ledger) -> None:
    row = _new_row()
    began = time.monotonic()
    first = ledger.insert(row)
    _expect(abs(first.created_at - time.time()) < 86_400, "created_at is not seconds since the epoch")
    time.sleep(_TICK)
    for later in (_read(ledger, row.id), ledger.insert(_rival(row))):
        _expect(later.updated_at == first.updated_at, "reading moved updated_at")
        age = later.read_at - later.updated_at
        _expect(_TICK / 2 < age < time.monotonic() - began + 1, "read_at is not the time of the read")
    ledger.replace(row, row.token)
    renewed = _read(ledger, row.id)
    _expect(renewed.updated_at > first.updated_at, "replace did not move updated_at")
    _expect(renewed.created_at == first.created_at, "replace moved created_at")


def _a_row_that_is_done_can_be_inserted_and_replaced(ledger: Ledger) -> None:
    """A quota's count is such a row."""
    row = _new_row()._replace(done=True)
    _expect(ledger.insert(row).done and _read(ledger, row.id).done, "insert dropped done")
    _expect(row.id not in {row.id for row in ledger.unfinished()}, "unfinished listed a row inserted as done")
    newer = _rival(row)._replace(body="{}")
    _expect(ledger.replace(newer, row.token), "replace refused a row that is done")
    _expect(_read(ledger, row.id)[:5] == newer[:5], "replace did not store all of the row")


def _an_expired_row_is_absent(ledger: Ledger) -> None:
    row = _new_row()
    ledger.insert(row._replace(done=True, ttl=_TICK))
    time.sleep(_TICK * 3)
    _expect(ledger.get(row.id) is None, "insert ignored the ttl, or get returned an expired row")
    _expect(not ledger.replace(row, row.token), "replace revived an expired row")
    successor = _rival(row)
    _expect(ledger.insert(successor)[:5] == successor[:5], "insert did not take an expired row's place")
    time.sleep(_TICK * 3)
    _expect(ledger.get(row.id), "a row inherited the ttl of the one before it")


def _only_the_latest_ttl_counts(ledger: Ledger) -> None:
    def stored_with(first: float | None, latest: float | None) -> str:
        row = _new_row()._replace(done=first is not None, ttl=first)
        ledger.insert(row)
        return row.id if ledger.replace(_rival(row)._replace(done=True, ttl=latest), row.token) else ""

    seconds = _TICK * 5
    # On a busy machine a row can expire before it is replaced.
    while not ((extended := stored_with(seconds, 3600)) and (kept := stored_with(seconds, None))):
        _expect((seconds := seconds * 2) < 10, "replace refused a row that has a ttl")
    brief = stored_with(None, _TICK), stored_with(3600, _TICK)
    time.sleep(seconds + _TICK)
    _expect(ledger.get(extended), "a row expired by the ttl that it had before")
    _expect(ledger.get(kept), "a row expired although its ttl was taken away")
    _expect(not any(map(ledger.get, brief)), "get returned an expired row")


def _unfinished_lists_what_is_not_done(ledger: Ledger) -> None:
    running, done, deleted = rows = [_new_row() for _ in range(3)]
    for row in rows:
        ledger.insert(row)
    ledger.replace(done_row(done, b"", None), done.token)
    ledger.delete(deleted.id, deleted.token)
    listed = [row for row in ledger.unfinished() if row.id in (running.id, done.id, deleted.id)]
    _expect([row[:5] for row in listed] == [running[:5]], "it did not list exactly the running row")
    _expect(listed[0].read_at >= listed[0].updated_at > 0, "it did not set the times")


def _a_race_has_one_winner(ledger: Ledger) -> None:
    def race_for(row: Row) -> None:
        tokens = {found.token for found in _race(ledger.insert, row)}
        _expect(len(tokens) == 1, "insert is not atomic")
        first = tokens.pop()
        _expect(sum(_race(lambda rival: ledger.replace(rival, first), row)) == 1, "replace is not atomic")
        last = _read(ledger, row.id).token
        _expect(sum(_race(lambda _: ledger.delete(row.id, last), row)) == 1, "delete is not atomic")

    for _ in range(_RACES):
        race_for(_new_row())


_RULES = (
    _insert_keeps_the_first_row,
    _content_comes_back_unchanged,
    _changes_need_the_token,
    _a_renewal_defeats_a_change_that_did_not_see_it,
    _the_store_sets_the_times,
    _a_row_that_is_done_can_be_inserted_and_replaced,
    _an_expired_row_is_absent,
    _only_the_latest_ttl_counts,
    _unfinished_lists_what_is_not_done,
    _a_race_has_one_winner,
)
