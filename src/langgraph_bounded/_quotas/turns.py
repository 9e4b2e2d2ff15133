"""Turns at a count. A process that is far from the store would lose every conditional write to nearer, busy ones.

So one that keeps losing inserts a row that claims the turn, which takes no race. Busy processes look for that row a
few times a second, and pause while it is there. It expires by itself if its owner dies.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from .._errors import LedgerError
from ..ledgers import Row
from ..ledgers._record import new_token
from .count import Allowance, row_id

LOOK_SECONDS = 0.2
_POLL_SECONDS = 0.02


def _id_of_turn(allowance: Allowance) -> str:
    return row_id("", None, ("turn", allowance.row_id))  # No quota has an empty name.


def wait_for_turns(allowance: Allowance) -> bool:
    """Let the process that has the turn finish it, and return whether there was one."""
    ledger = allowance.ledger
    first = turn = ledger._ask(ledger.get, _id_of_turn(allowance))
    while first and turn and turn.token == first.token:
        time.sleep(_POLL_SECONDS)
        turn = ledger._ask(ledger.get, first.id)
    return first is not None


@contextmanager
def turn_at(allowance: Allowance, seconds_a_try: float) -> Iterator[float]:
    """Claim the turn, and give the time at which it ends, by `time.monotonic`. That is now if another has it."""
    ledger, seconds = allowance.ledger, 2 * LOOK_SECONDS + 5 * seconds_a_try
    turn = Row(_id_of_turn(allowance), new_token(), True, "{}", ttl=seconds)
    if ledger._ask(ledger.insert, turn).token != turn.token:
        wait_for_turns(allowance)
        yield 0.0
        return
    yield time.monotonic() + seconds
    with suppress(LedgerError):  # The write has landed, and the turn expires anyway.
        ledger._ask(ledger.delete, turn.id, turn.token)
