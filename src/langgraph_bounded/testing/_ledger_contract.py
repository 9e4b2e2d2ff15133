"""What `@idempotent` and `Quota` need of a store, as checks that any test runner can call."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import TypeVar
from uuid import uuid4

from .._budget.quota import Claim, Quantity
from .._errors import NotApplied, OutcomeUnknown
from .._quotas.holds import Holds
from .._quotas.quota import Quota
from .._writes import idempotent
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


def _only_a_row_with_a_ttl_expires(ledger: Ledger) -> None:
    brief, long, lasting = rows = [_new_row() for _ in range(3)]
    for row, ttl in zip(rows, (_TICK, 3600, None), strict=True):
        ledger.insert(row)
        ledger.replace(row._replace(done=True, ttl=ttl), row.token)
    time.sleep(_TICK * 3)
    _expect(ledger.get(brief.id) is None, "get returned an expired row")
    _expect(ledger.get(long.id) and ledger.get(lasting.id), "a row expired early")
    _expect(not ledger.replace(brief, brief.token), "replace revived an expired row")
    successor = _rival(brief)
    _expect(ledger.insert(successor)[:5] == successor[:5], "insert did not take an expired row's place")
    time.sleep(_TICK * 3)
    _expect(ledger.get(brief.id), "a row inherited the ttl of the one before it")


def _only_the_latest_ttl_counts(ledger: Ledger) -> None:
    first_ttl = 0.25
    kept = []
    for later_ttl in (3600, None):
        row = _new_row()._replace(done=True, ttl=first_ttl)
        ledger.insert(row)
        # On a slow day the row has expired by now, and shows nothing.
        if ledger.replace(row._replace(ttl=later_ttl), row.token):
            kept.append(row)
    shortened = _new_row()._replace(done=True, ttl=3600)
    ledger.insert(shortened)
    ledger.replace(shortened._replace(ttl=_TICK), shortened.token)
    time.sleep(first_ttl + _TICK)
    _expect(all(ledger.get(row.id) for row in kept), "a row expired by a ttl that had been replaced")
    _expect(ledger.get(shortened.id) is None, "replace did not shorten a ttl")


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


def _a_guarded_write_runs_once(ledger: Ledger) -> None:
    name = f"check_ledger {uuid4()}"
    outcomes: list[Exception | None] = [NotApplied(), TimeoutError(), None]

    @idempotent(name, ledger=ledger, key="key", scope="global")
    async def write(key: str) -> tuple[str, int]:
        if error := outcomes.pop(0):
            raise error
        return key, 1

    async def walk() -> None:
        for expected in (NotApplied, TimeoutError, OutcomeUnknown):
            with suppress(expected):
                await write("a")
        _expect(len(outcomes) == 1, "a released write did not run, or an unknown one did")
        [record] = [record for record in await ledger.aunknown() if record.name == name]
        await ledger.arelease(record)
        results = await asyncio.gather(write("a"), write("a"))
        _expect(set(results) == {("a", 1)}, "the result was not replayed")

    # In a thread of its own, because the caller may be in an event loop.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, walk()).result()


def _a_row_can_be_done_from_the_start(ledger: Ledger) -> None:
    brief, lasting = (_new_row()._replace(done=True, ttl=ttl) for ttl in (_TICK, 3600))
    ledger.insert(brief)
    _expect(ledger.insert(lasting).done and _read(ledger, lasting.id).done, "insert dropped done")
    _expect(lasting.id not in {row.id for row in ledger.unfinished()}, "unfinished listed a row inserted as done")
    time.sleep(_TICK * 3)
    _expect(ledger.get(brief.id) is None, "insert ignored the ttl")


def _a_replace_sets_the_ttl_anew(ledger: Ledger) -> None:
    extended, kept = rows = [_new_row()._replace(done=True) for _ in range(2)]
    for row, ttl in zip(rows, (3600, None), strict=True):
        seconds = _TICK * 5
        # On a busy machine the row can expire before it is replaced.
        while not ledger.replace(_rival(row)._replace(ttl=ttl), ledger.insert(row._replace(ttl=seconds)).token):
            _expect((seconds := seconds * 2) < 10, "replace refused a row that is done")
        time.sleep(seconds + _TICK)
    _expect(ledger.get(extended.id), "a row expired by the ttl that it had before")
    _expect(ledger.get(kept.id), "a row expired although its ttl was taken away")


def _a_quota_admits_what_fits(ledger: Ledger) -> None:
    quota = Quota(f"check_ledger {uuid4()}", ledger=ledger, scope="global", calls=_RACERS // 2)
    call = Quantity(tokens=100, calls=1)

    def make_call(_: Row) -> bool:
        holds = Holds([quota._allowance(None)], Claim(call))
        holds.take(seconds=10)
        wait(holds.settle(call))
        return holds.obstacle is None

    _expect(sum(_race(make_call, _new_row())) == _RACERS // 2, "it did not admit exactly the limit")
    _expect(quota.status().tokens == call.tokens * (_RACERS // 2), "it did not keep every charge")
    quota.reset()
    _expect(quota.status().tokens == 0, "it did not keep a reset")


_RULES = (
    _insert_keeps_the_first_row,
    _content_comes_back_unchanged,
    _changes_need_the_token,
    _a_renewal_defeats_a_change_that_did_not_see_it,
    _the_store_sets_the_times,
    _only_a_row_with_a_ttl_expires,
    _only_the_latest_ttl_counts,
    _unfinished_lists_what_is_not_done,
    _a_race_has_one_winner,
    _a_guarded_write_runs_once,
    _a_row_can_be_done_from_the_start,
    _a_replace_sets_the_ttl_anew,
    _a_quota_admits_what_fits,
)
