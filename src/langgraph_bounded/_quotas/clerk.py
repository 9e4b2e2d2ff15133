"""The clerk takes one process's requests to one ledger, on threads of its own.

Requests for a count queue up while the delivery before them is under way, and then go as one
conditional write. So a busy tenant costs no more round trips than a quiet one, and only processes race for a row.
"""

from __future__ import annotations

import atexit
import itertools
import logging
import math
import os
import threading
import time
import weakref
from collections import OrderedDict, deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from .._budget.holds import Hold
from .._budget.quota import dollars
from .._errors import LedgerError
from .._shared.log import log_event
from ..ledgers import Ledger
from ..ledgers._process import PerProcess
from .count import Allowance
from .delivery import deliver
from .line import RENEWAL_SECONDS, Change, CountLine, Request

PATIENCE_SECONDS = 9.0
"""How long a caller waits for the ledger. It may wait for a charge and then for a hold, and is promised 20 in all."""
# A budget that is not enforced must not hold up a run for a ledger that is slow.
_TRIAL_PATIENCE_SECONDS = 0.5

_THREADS = 8
_IDLE_SECONDS = 2.0
_RECENT_LINES = 2048
_TICK_SECONDS, _LONGEST_PAUSE = 0.025, 0.25


class Clerk:
    """No method but `flush` waits for the ledger, so an event loop can call them. Hold `lock` to use a line.

    Workers deliver the lines that are ready, in order. One more thread watches the time.
    """

    def __init__(self, ledger: Ledger) -> None:
        self._process = os.urandom(8).hex()
        self._pid = os.getpid()
        self._numbers = itertools.count(1)
        self.lock = threading.Condition()
        self._lines: dict[str, CountLine] = {}
        """Those that have requests, holds or waiters."""
        self._recent_lines: OrderedDict[str, CountLine] = OrderedDict()
        """The latest that were used, for what they have learnt of their calls."""
        self._ready: deque[CountLine] = deque()
        self._workers = self._idle_workers = 0
        self._is_watched, self._answered_at = False, 0.0
        ledger._before_close.append(self.flush)
        _clerks.add(self)

    def line_of(self, allowance: Allowance) -> CountLine:
        with self.lock:
            id = allowance.row_id
            known = self._recent_lines.pop(id, None) or self._lines.get(id)
            line = self._recent_lines[id] = known or CountLine(allowance, self._process, self.lock)
            if len(self._recent_lines) > _RECENT_LINES:
                self._recent_lines.popitem(last=False)
            return line

    def submit(self, request: Request, *, ending: Hold | None = None) -> Future[Any]:
        """Queue a request, and return its answer. The hold `ending` is given back, or withdrawn, in the same write."""
        with self.lock:
            line = self.queue(request, request.allowance)
            if ending:
                line.withdraw(ending)
            if isinstance(request, Change):
                request.number, line.spent = next(self._numbers), line.spent.plus(request.amount)
            is_not_awaited = not request.allowance.is_enforced and line.is_behind()
        if is_not_awaited:
            _end_wait(request, False)
        return request.answer

    def queue(self, request: Request | Hold, allowance: Allowance) -> CountLine:
        patience = PATIENCE_SECONDS if allowance.is_enforced else _TRIAL_PATIENCE_SECONDS
        with self.lock:
            line = self._lines[allowance.row_id] = self.line_of(allowance)
            line.allowance, line.requests[request] = allowance, time.monotonic() + patience
            self.deliver_soon(line)
            if not self._is_watched:
                threading.Thread(target=self._watch, name="bounded-quotas", daemon=True).start()
                self._is_watched = True
            return line

    def deliver_soon(self, line: CountLine) -> None:
        with self.lock:
            line.due = 0.0
            if line.stage != "resting" or self._lines.get(line.allowance.row_id) is not line:
                return
            line.stage = "ready"
            self._ready.append(line)
            self.lock.notify()
            if len(self._ready) > self._idle_workers and self._workers < _THREADS:
                # A daemon, or a hold that is being renewed would keep the program alive. Charges are flushed at exit.
                threading.Thread(target=self._work, name="bounded-quotas", daemon=True).start()
                self._workers += 1

    def flush(self) -> None:
        """Wait for the changes that are queued, and give up those that the ledger does not take."""
        began = time.monotonic()
        while self._pid == os.getpid():
            with self.lock:
                queued = [(line, each) for line in self._lines.values() for each in line.requests]
            if not (changes := [(line, each) for line, each in queued if isinstance(each, Change)]):
                return
            if time.monotonic() >= max(began, self._answered_at) + PATIENCE_SECONDS:
                for line, change in changes:
                    _drop(line, change, LedgerError("The ledger was closed before it took the change."))
                return
            time.sleep(0.005)

    def _work(self) -> None:
        line = None
        while line := self._next_line(line):
            try:
                answers = deliver(line)
            except Exception as error:
                line.has_failed = True
                with self.lock:
                    failed = [*line.requests, *line.waiters()]
                for request in failed:
                    _fail(line, request, error, is_overdue=False)
            else:
                self._answered_at, line.has_failed = time.monotonic(), False
                _answer(line, answers)

    def _next_line(self, served: CountLine | None) -> CountLine | None:
        """Put back the line that was served, and wait for one that is ready. `None` ends an idle worker."""
        with self.lock:
            self._idle_workers += 1
            if served:
                self._put_back(served)
            self.lock.wait_for(lambda: self._ready, _IDLE_SECONDS)
            self._idle_workers -= 1
            if not self._ready:
                self._workers -= 1
                return None
            line = self._ready.popleft()
            line.stage, line.due = "under way", math.inf
            return line

    def _put_back(self, line: CountLine) -> None:
        line.stage, is_waiting = "resting", line.requests or line.first_waiter()
        if not (is_waiting or line.granted):
            del self._lines[line.allowance.row_id]
        elif line.due == 0:  # More came while it was under way.
            self.deliver_soon(line)
        else:
            line.due = time.monotonic() + (line.pause if is_waiting else RENEWAL_SECONDS)
            line.pause = min(line.pause + _TICK_SECONDS, _LONGEST_PAUSE)

    def _watch(self) -> None:
        """Poll, retry and renew. End the waits for a silent ledger, which the workers that are asking it cannot do."""
        while True:
            time.sleep(_TICK_SECONDS)
            with self.lock:
                if not self._lines:
                    self._is_watched = False
                    return
                now, overdue = time.monotonic(), []
                is_silent = now >= self._answered_at + PATIENCE_SECONDS
                for line in self._lines.values():
                    if line.due <= now:
                        self.deliver_soon(line)
                    # A long queue for a worker is no reason to stop, while it moves.
                    if is_silent or line.stage == "under way" or line.has_failed:
                        overdue += [(line, request) for request, until in line.requests.items() if until <= now]
            for line, request in overdue:
                message = f"The ledger's store has not answered in {PATIENCE_SECONDS:.0f} s. Check that it is up."
                _fail(line, request, LedgerError(message), is_overdue=True)


def _answer(line: CountLine, answers: dict[Any, Any]) -> None:
    for request, answer in answers.items():
        line.pause = 0.0
        if isinstance(request, Change) and not answer:
            _give_up(request, LedgerError("The ledger's reply came too late to tell whether it has the change."))
        elif isinstance(request, Request):
            _end_wait(request, answer)


def _fail(line: CountLine, request: Request | Hold, error: Exception, *, is_overdue: bool) -> None:
    """A charge stays queued for as long as the ledger is open. A hold that could not be given back lapses."""
    if isinstance(request, Hold):
        with line.lock:
            if request.verdict in (None, "blocked"):
                line.withdraw(request)
                request.fail(_copy_of(error))
    elif not (isinstance(request, Change) and any(request.amount)) or line.allowance.ledger._closed:
        _drop(line, request, error)
    elif is_overdue or not request.allowance.is_enforced:
        with line.lock:
            if request in line.requests:
                line.requests[request] = math.inf  # Nobody waits for it any more.
        _end_wait(request, False)


def _drop(line: CountLine, request: Request, error: Exception) -> None:
    with line.lock:
        was_queued = line.requests.pop(request, None) is not None
    if was_queued:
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
