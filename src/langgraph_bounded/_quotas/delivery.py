"""One delivery: all that a process has for a count goes to the ledger as one conditional write.

A process that is far from the store would lose every such write to nearer, busy ones. So one that keeps losing inserts
a row that claims the turn, which takes no race. Busy processes look for that row a few times a second, and pause while
it is there. It expires by itself if its owner dies.
"""

from __future__ import annotations

import math
import random
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from .._errors import LedgerError
from .._shared import clock
from ..ledgers import Row
from ..ledgers._record import new_token
from .count import Allowance, Count, read_count, row_id
from .line import RECENT_SECONDS, CountLine

# After so many writes in a row, a process takes a count to be as it left it, and saves the read.
_STREAK = 8
_LOSING_SECONDS, _RACE_SECONDS = 0.25, 8.0
_LOOK_SECONDS, _POLL_SECONDS = 0.2, 0.02


def deliver(line: CountLine) -> dict[Any, Any]:
    """Apply the line to its count, again if another process got there first, and return the answers."""
    known = _known_count(line)
    if (known or line.is_contended) and time.monotonic() >= line.looked_for_turn_at + _LOOK_SECONDS:
        if _wait_for_turn_of_other(line.allowance):
            known = None
        line.looked_for_turn_at = time.monotonic()
    if known and not line.is_contended and (answers := _try(line, known, is_read=False)) is not None:
        return answers
    began, turn_ends_at, seconds_a_try = time.monotonic(), 0.0, 0.0
    with ExitStack() as turn:
        while (tried_at := time.monotonic()) < began + _RACE_SECONDS:
            if seconds_a_try and tried_at >= max(began + _LOSING_SECONDS, turn_ends_at):
                turn_ends_at = turn.enter_context(_turn_at(line.allowance, seconds_a_try))
                tried_at = time.monotonic()
            if (answers := _try(line, read_count(line.allowance), is_read=True)) is not None:
                return answers
            seconds_a_try = time.monotonic() - tried_at
            # A pause of random length keeps two processes from meeting again.
            time.sleep(0 if turn_ends_at else random.uniform(0, min(seconds_a_try, _LOSING_SECONDS)))
    name, ledger = line.allowance.name, line.allowance.ledger
    raise LedgerError(f"{ledger!r} refused every change to the quota {name!r}. Run check_ledger.")


def _known_count(line: CountLine) -> Count | None:
    """The count as this process wrote it a moment ago, if it is busy with it."""
    (count, written_at), line.written = line.written or (None, -math.inf), None
    if not count or not 0 <= (age := clock.monotonic() - written_at) < RECENT_SECONDS:
        line.streak = 0
        return None
    line.streak += 1
    count.allowance, count.now = line.allowance, count.now + age
    return count if line.streak >= _STREAK else None


def _try(line: CountLine, count: Count, *, is_read: bool) -> dict[Any, Any] | None:
    """One conditional write. A count that was not read counts as true only once that has succeeded."""
    ledger, known_at = line.allowance.ledger, clock.monotonic()
    count.move_to(count.now, line.process)
    with line.lock:
        line.due = math.inf
        answers, has_changed = line.apply(count)
    is_true = is_read and not has_changed
    try:
        if has_changed and (is_true := ledger._ask(ledger.replace, row := count.row(), count.token)):
            count.token, line.written = row.token, (count, known_at)
    finally:
        with line.lock:
            (line.confirm if is_true else line.undo)(answers)
    return answers if is_true else None


def _id_of_turn(allowance: Allowance) -> str:
    return row_id("", None, ("turn", allowance.row_id))  # No quota has an empty name.


def _wait_for_turn_of_other(allowance: Allowance) -> bool:
    """Let the process that has the turn finish it, and return whether there was one."""
    ledger = allowance.ledger
    first = turn = ledger._ask(ledger.get, _id_of_turn(allowance))
    while first and turn and turn.token == first.token:
        time.sleep(_POLL_SECONDS)
        turn = ledger._ask(ledger.get, first.id)
    return first is not None


@contextmanager
def _turn_at(allowance: Allowance, seconds_a_try: float) -> Iterator[float]:
    """Claim the turn, and give the time at which it ends, by `time.monotonic`. That is now if another has it."""
    ledger, seconds = allowance.ledger, 2 * _LOOK_SECONDS + 5 * seconds_a_try
    turn = Row(_id_of_turn(allowance), new_token(), True, "{}", ttl=seconds)
    if ledger._ask(ledger.insert, turn).token != turn.token:
        _wait_for_turn_of_other(allowance)
        yield 0.0
        return
    yield time.monotonic() + seconds
    with suppress(LedgerError):  # The write has landed, and the turn expires anyway.
        ledger._ask(ledger.delete, turn.id, turn.token)
