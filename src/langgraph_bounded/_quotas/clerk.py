"""The clerk takes one process's requests to one ledger, on threads of its own.

Requests for a count queue up while the delivery before them is under way, and then go as one
conditional write. So a busy tenant costs no more round trips than a quiet one, and only processes race for a row.
"""

from __future__ import annotations

import atexit
import heapq
import itertools
import logging
import math
import os
import random
import threading
import time
import weakref
from collections import OrderedDict
from concurrent.futures import InvalidStateError
from contextlib import ExitStack, suppress
from typing import Any

from .._budget.holds import Hold
from .._budget.quota import dollars
from .._errors import LedgerError
from .._shared import clock
from .._shared.log import log_event
from ..ledgers import Ledger
from ..ledgers._process import PerProcess
from . import turns
from .count import Allowance, Count, read_count
from .line import RECENT_SECONDS, RENEWAL_SECONDS, Change, CountLine, Request, is_of_trial

PATIENCE_SECONDS = 9.0
"""How long a caller waits for the ledger. It may wait for a charge and then for a hold, and is promised 20 in all."""

_THREADS = 8
_IDLE_SECONDS = 2.0
_RECENT_LINES = 2048
# After so many writes in a row, a process takes a count to be as it left it, and saves the read.
_STREAK = 8
_LOSING_SECONDS, _RACE_SECONDS = 0.25, 8.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


class Clerk:
    """No method but `flush` waits for the ledger, so an event loop can call them. Hold `lock` to use a line."""

    def __init__(self, ledger: Ledger) -> None:
        self._process = os.urandom(8).hex()
        self._pid = os.getpid()
        self._numbers = itertools.count(1)
        self.lock = threading.Condition()
        self._lines: dict[str, CountLine] = {}
        """Those that have requests, holds or waiters."""
        self._recent_lines: OrderedDict[str, CountLine] = OrderedDict()
        """The latest that were used, for what they have learnt of their calls."""
        self._schedule: list[tuple[float, str]] = []
        self._threads = self._idle_threads = 0
        self._is_watched, self._answered_at = False, 0.0
        ledger._before_close.append(self.flush)
        _clerks.add(self)

    def line_of(self, allowance: Allowance) -> CountLine:
        with self.lock:
            id = allowance.row_id
            line = self._recent_lines.pop(id, None) or self._lines.get(id) or CountLine(allowance, self._process)
            self._recent_lines[id] = line
            if len(self._recent_lines) > _RECENT_LINES:
                self._recent_lines.popitem(last=False)
            return line

    def submit(self, request: Request, *, ending: Hold | None = None) -> None:
        """Queue a request. The hold `ending` is given back, or withdrawn, in the same write."""
        with self.lock:
            line = self.queue(request, request.allowance)
            if ending:
                line.withdraw(ending)
            if isinstance(request, Change):
                request.number, line.spent = next(self._numbers), line.spent.plus(request.amount)
            is_not_awaited = is_of_trial(request) and line.is_behind()
        if is_not_awaited:
            _end_wait(request, False)

    def queue(self, request: Request | Hold, allowance: Allowance) -> CountLine:
        with self.lock:
            line = self._lines[allowance.row_id] = self.line_of(allowance)
            line.allowance, line.requests[request] = allowance, time.monotonic()
            self.deliver_soon(line)
            if not self._is_watched:
                threading.Thread(target=self._watch, name="bounded-quotas", daemon=True).start()
                self._is_watched = True
            return line

    def deliver_soon(self, line: CountLine) -> None:
        with self.lock:
            if (now := time.monotonic()) < line.due and self._lines.get(line.allowance.row_id) is line:
                line.due = now
                if not line.is_busy:
                    heapq.heappush(self._schedule, (now, line.allowance.row_id))
                    self._find_thread()

    def flush(self) -> None:
        """Wait for the changes that are queued, and give up those that the ledger does not take."""
        began = time.monotonic()
        while self._pid == os.getpid():
            with self.lock:
                queued = [(line, each) for line in self._lines.values() for each in line.requests]
                changes = [(line, each) for line, each in queued if isinstance(each, Change)]
                is_late = time.monotonic() >= max(began, self._answered_at) + PATIENCE_SECONDS
                for line, change in changes if is_late else ():
                    del line.requests[change]
            if is_late or not changes:
                for _, change in changes:
                    _give_up(change, LedgerError("The ledger was closed before it took the change."))
                return
            time.sleep(_SHORTEST_PAUSE)

    def _find_thread(self) -> None:
        if self._idle_threads:
            self.lock.notify()
        elif self._threads < _THREADS:
            # A daemon, or a hold that is being renewed would keep the program alive. Charges are flushed at exit.
            threading.Thread(target=self._work, name="bounded-quotas", daemon=True).start()
            self._threads += 1

    def _work(self) -> None:
        line = None
        while line := self._next_line(line):
            try:
                answers = self._send(line)
            except Exception as error:
                line.has_failed = True
                with self.lock:
                    failed = [*line.requests, *line.waiters()]
                self._fail(line, failed, error)
            else:
                self._answer(line, answers)

    def _next_line(self, served: CountLine | None) -> CountLine | None:
        """Put back the line that was served, and wait for one that is due. `None` ends an idle thread."""
        idle_until = time.monotonic() + _IDLE_SECONDS
        with self.lock:
            if served:
                self._put_back(served)
            while True:
                now, first = time.monotonic(), self._first_due()
                if first and first.due <= now:
                    first.is_busy, first.due = True, math.inf
                    if self._first_due():
                        self._find_thread()
                    return first
                if now >= idle_until and (first is None or self._idle_threads):
                    self._threads -= 1
                    self.lock.notify()
                    return None
                self._idle_threads += 1
                self.lock.wait(min(first.due - now if first else math.inf, _IDLE_SECONDS))
                self._idle_threads -= 1

    def _first_due(self) -> CountLine | None:
        while self._schedule:
            due, id = self._schedule[0]
            if (line := self._lines.get(id)) and line.due == due and not line.is_busy:
                return line
            heapq.heappop(self._schedule)
        return None

    def _put_back(self, line: CountLine) -> None:
        id, line.is_busy, is_waiting = line.allowance.row_id, False, line.requests or line.first_waiter()
        if not (is_waiting or line.granted):
            self._lines.pop(id).due = math.inf
            return
        line.pause = min(line.pause * 2 or _SHORTEST_PAUSE, _LONGEST_PAUSE)
        line.due = min(line.due, time.monotonic() + (line.pause if is_waiting else RENEWAL_SECONDS))
        heapq.heappush(self._schedule, (line.due, id))

    def _send(self, line: CountLine) -> dict[Any, Any]:
        """Apply the line to its count, again if another process got there first, and return the answers."""
        began = time.monotonic()
        known = self._known_count(line)
        if (known or line.is_contended) and began >= line.looked_for_turn_at + turns.LOOK_SECONDS:
            if turns.wait_for_turns(line.allowance):
                known, began = None, time.monotonic()
            line.looked_for_turn_at = time.monotonic()
        if known and not line.is_contended and (answers := self._try(line, known, is_read=False)) is not None:
            return answers
        turn_ends_at, seconds_a_try = 0.0, 0.0
        with ExitStack() as turn:
            while (tried_at := time.monotonic()) < began + _RACE_SECONDS:
                if seconds_a_try and tried_at >= max(began + _LOSING_SECONDS, turn_ends_at):
                    turn_ends_at = turn.enter_context(turns.turn_at(line.allowance, seconds_a_try))
                    tried_at = time.monotonic()
                if (answers := self._try(line, read_count(line.allowance), is_read=True)) is not None:
                    return answers
                seconds_a_try = time.monotonic() - tried_at
                # A pause of random length keeps two processes from meeting again.
                time.sleep(0 if turn_ends_at else random.uniform(0, min(seconds_a_try, _LONGEST_PAUSE)))
        name, ledger = line.allowance.name, line.allowance.ledger
        raise LedgerError(f"{ledger!r} refused every change to the quota {name!r}. Run check_ledger.")

    def _known_count(self, line: CountLine) -> Count | None:
        """The count as this process wrote it a moment ago, if it is busy with it."""
        (count, written_at), line.written = line.written or (None, -math.inf), None
        if not count or not 0 <= (age := clock.monotonic() - written_at) < RECENT_SECONDS:
            line.streak = 0
            return None
        line.streak += 1
        count.allowance, count.now = line.allowance, count.now + age
        return count if line.streak >= _STREAK else None

    def _try(self, line: CountLine, count: Count, *, is_read: bool) -> dict[Any, Any] | None:
        """One conditional write. A count that was not read counts as true only once that has succeeded."""
        ledger, known_at = line.allowance.ledger, clock.monotonic()
        count.move_to(count.now, self._process)
        with self.lock:
            line.due = math.inf
            answers, has_changed = line.apply(count)
        is_true = is_read and not has_changed
        try:
            if has_changed and (is_true := ledger._ask(ledger.replace, row := count.row(), count.token)):
                count.token, line.written = row.token, (count, known_at)
        finally:
            with self.lock:
                (line.confirm if is_true else line.undo)(answers)
        return answers if is_true else None

    def _answer(self, line: CountLine, answers: dict[Any, Any]) -> None:
        self._answered_at, line.has_failed = time.monotonic(), False
        for request, answer in answers.items():
            line.pause = 0.0
            if isinstance(request, Change) and not answer:
                _give_up(request, LedgerError("The ledger's reply came too late to tell whether it has the change."))
            elif isinstance(request, Request):
                _end_wait(request, answer)

    def _watch(self) -> None:
        """End the waits for a ledger that is silent, which the threads that are asking it cannot do."""
        while True:
            time.sleep(PATIENCE_SECONDS / 20)
            with self.lock:
                if not self._lines:
                    self._is_watched = False
                    return
                # A long queue for a thread is no reason to stop, while it moves.
                is_silent = time.monotonic() - self._answered_at >= PATIENCE_SECONDS
                lines = [line for line in self._lines.values() if is_silent or line.is_busy or line.has_failed]
                overdue = [(line, line.overdue(PATIENCE_SECONDS)) for line in lines]
            error = LedgerError(
                f"The ledger's store has not answered in {PATIENCE_SECONDS:.0f} s. Check that it is up."
            )
            for line, requests in overdue:
                self._fail(line, requests, error)
                for request in requests:
                    if isinstance(request, Request):
                        _end_wait(request, False)

    def _fail(self, line: CountLine, requests: list[Request | Hold], error: Exception) -> None:
        """A charge stays queued for as long as the ledger is open. A hold that could not be given back lapses."""
        for request in requests:
            if isinstance(request, Change) and any(request.amount) and not line.allowance.ledger._closed:
                if is_of_trial(request):
                    _end_wait(request, False)
                continue
            with self.lock:
                if isinstance(request, Hold):
                    if request.verdict in (None, "blocked"):
                        line.withdraw(request)
                        request.fail(_copy_of(error))
                    continue
                is_queued = line.requests.pop(request, None) is not None
            if is_queued:
                _give_up(request, error)


def _copy_of(error: Exception) -> LedgerError:
    """Each caller raises an error of its own, because raising one changes its traceback."""
    own = LedgerError(str(error))
    own.__cause__ = error.__cause__ or error
    return own


def _end_wait(request: Request, answer: Any) -> None:
    with suppress(InvalidStateError):  # Its caller has stopped waiting.
        (request.answer.set_exception if isinstance(answer, Exception) else request.answer.set_result)(answer)


def _give_up(request: Request, error: Exception) -> None:
    if not isinstance(request, Change) or request.forgives:
        _end_wait(request, _copy_of(error))
        return
    # An error from a log handler would end the clerk's thread, and leave the count's callers waiting for ever.
    with suppress(Exception):
        if any(request.amount):
            log_event(
                logging.ERROR,
                "quota_not_charged",
                "The ledger failed, so a quota may lack this spend",
                scopes={request.allowance.name: request.allowance.logged_scope},
                tokens=request.amount.tokens,
                cost=dollars(request.amount.cost),
                calls=request.amount.calls,
                error=type(error.__cause__ or error).__name__,
            )
    _end_wait(request, False)


def clerk_of(ledger: Ledger) -> Clerk:
    """The clerk is kept on the ledger, so that it lives as long, and every `Quota` on that ledger shares it."""
    kept: dict[str, PerProcess[Clerk]] = vars(ledger)
    return (kept.get("_clerks") or kept.setdefault("_clerks", PerProcess(lambda: Clerk(ledger)))).get()


_clerks: weakref.WeakSet[Clerk] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    for clerk in list(_clerks):
        clerk.flush()
