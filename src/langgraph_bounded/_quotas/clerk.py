"""The clerk takes one process's requests to one ledger, on threads of its own.

Requests for a count queue up while the delivery before them is under way, and then go as one read and one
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
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from .._budget.quota import dollars
from .._errors import LedgerError
from .._shared.log import log_event
from ..ledgers import Ledger
from ..ledgers._process import PerProcess
from ..ledgers._threads import TIMED_OUT_SECONDS
from .count import Allowance, read_count
from .requests import RENEWAL_SECONDS, Change, Delivery, Hold, Request

RETRY_SECONDS = 10.0
"""How long a charge is tried again after the ledger failed."""

_THREADS = 8
_IDLE_SECONDS = 2.0
_RACE_SECONDS = 20.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 0.5


@dataclass(eq=False)
class _Queue:
    """What waits for one count, and the holds that the process has on it."""

    allowance: Allowance
    requests: dict[Request, None] = field(default_factory=dict)
    granted: set[Hold] = field(default_factory=set)
    due: float = math.inf
    """When its next delivery should go, by `time.monotonic`."""
    is_busy: bool = False
    pause: float = _SHORTEST_PAUSE
    """The time until it next polls or retries. It grows while nothing comes of that."""


class Clerk:
    """No method but `flush` waits for the ledger, so an event loop can call them."""

    def __init__(self, ledger: Ledger) -> None:
        self._process = os.urandom(8).hex()
        self._pid = os.getpid()
        self._numbers = itertools.count(1)
        self._changed = threading.Condition()
        self._queues: dict[str, _Queue] = {}
        self._schedule: list[tuple[float, str]] = []
        self._threads = self._idle_threads = 0
        ledger._before_close.append(self.flush)
        _clerks.add(self)

    def submit(self, request: Request, *, ending: Hold | None = None) -> None:
        """Queue a request. The hold `ending` is given back, or withdrawn, in the same write."""
        with self._changed:
            id = request.allowance.row_id
            queue = self._queues[id] = self._queues.get(id) or _Queue(request.allowance)
            if ending:
                queue.granted.discard(ending)
                queue.requests.pop(ending, None)
            self._append(queue, request)
            self._plan(queue, time.monotonic())

    def flush(self) -> None:
        """Wait until the changes that are queued have landed or been given up."""
        if self._pid == os.getpid():
            with self._changed:
                queued = [request for queue in self._queues.values() for request in queue.requests]
            wait([request.answer for request in queued if isinstance(request, Change)])

    def _append(self, queue: _Queue, request: Request) -> None:
        if isinstance(request, Change):
            request.number = next(self._numbers)
        queue.allowance = request.allowance
        queue.requests[request] = None

    def _plan(self, queue: _Queue, due: float) -> None:
        if due < queue.due:
            queue.due = due
            if not queue.is_busy:
                heapq.heappush(self._schedule, (due, queue.allowance.row_id))
                self._find_thread()

    def _find_thread(self) -> None:
        if self._idle_threads:
            self._changed.notify()
        elif self._threads < _THREADS:
            # A daemon, or a hold that is being renewed would keep the program alive. Charges are flushed at exit.
            threading.Thread(target=self._work, name="bounded-quotas", daemon=True).start()
            self._threads += 1

    def _work(self) -> None:
        queue = None
        while queue := self._next_queue(queue):
            began = time.monotonic()
            try:
                answers = self._send(queue)
            except Exception as error:
                self._fail(queue, error)
                if time.monotonic() - began >= TIMED_OUT_SECONDS:
                    self._fail_backlog(error)
            else:
                self._answer(queue, answers)

    def _next_queue(self, served: _Queue | None) -> _Queue | None:
        """Put back the queue that was served, and wait for one that is due. `None` ends an idle thread."""
        idle_until = time.monotonic() + _IDLE_SECONDS
        with self._changed:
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
                    self._changed.notify()
                    return None
                self._idle_threads += 1
                self._changed.wait(min(first.due - now if first else math.inf, _IDLE_SECONDS))
                self._idle_threads -= 1

    def _first_due(self) -> _Queue | None:
        while self._schedule:
            due, id = self._schedule[0]
            if (queue := self._queues.get(id)) and queue.due == due and not queue.is_busy:
                return queue
            heapq.heappop(self._schedule)
        return None

    def _put_back(self, queue: _Queue) -> None:
        queue.is_busy = False
        if not (queue.requests or queue.granted):
            del self._queues[queue.allowance.row_id]
            return
        queue.due = min(queue.due, time.monotonic() + (queue.pause if queue.requests else RENEWAL_SECONDS))
        queue.pause = min(queue.pause * 2, _LONGEST_PAUSE)
        heapq.heappush(self._schedule, (queue.due, queue.allowance.row_id))

    def _send(self, queue: _Queue) -> dict[Request, Any]:
        """Apply the queue to its count, again if another process got there first, and return the answers."""
        ledger, began = queue.allowance.ledger, time.monotonic()
        while (tried_at := time.monotonic()) < began + _RACE_SECONDS:
            count, token = read_count(queue.allowance)
            with self._changed:
                delivery, queue.due = Delivery(list(queue.requests), set(queue.granted)), math.inf
            answers, has_changed = delivery.apply(count, self._process)
            if not has_changed or ledger._ask(ledger.replace, count.row(), token):
                return answers
            # A pause of random length keeps the same process from losing every race.
            time.sleep(random.uniform(0, min(time.monotonic() - tried_at, _LONGEST_PAUSE)))
        raise LedgerError(f"{ledger!r} refused every change to the quota {queue.allowance.name!r}. Run check_ledger.")

    def _answer(self, queue: _Queue, answers: dict[Request, Any]) -> None:
        with self._changed:
            for request, answer in answers.items():
                # A hold that is no longer queued was withdrawn while its delivery was under way.
                if isinstance(request, Hold) and answer == "fits" and not request.watches and request in queue.requests:
                    queue.granted.add(request)
                queue.requests.pop(request, None)
                queue.pause = _SHORTEST_PAUSE
        for request, answer in answers.items():
            if isinstance(request, Change) and not answer:
                _give_up(request, LedgerError("The ledger's reply came too late to tell whether it has the change."))
            else:
                request.answer.set_result(answer)

    def _fail_backlog(self, error: Exception) -> None:
        """After a timeout, the counts that are waiting for a thread would each only wait as long again."""
        with self._changed:
            late = time.monotonic() - TIMED_OUT_SECONDS / 2
            backlog = [queue for queue in self._queues.values() if not queue.is_busy and queue.due <= late]
            for queue in backlog:
                queue.is_busy, queue.due = True, math.inf
        for queue in backlog:
            self._fail(queue, error)
            with self._changed:
                self._put_back(queue)

    def _fail(self, queue: _Queue, error: Exception) -> None:
        """Charges stay queued while they have time left. A hold that could not be given back lapses."""
        now = time.monotonic()
        with self._changed:
            failed = []
            for request in list(queue.requests):
                if isinstance(request, Change) and any(request.amount):
                    request.give_up_at = request.give_up_at or now + RETRY_SECONDS
                    if now < request.give_up_at and not queue.allowance.ledger._closed:
                        continue
                del queue.requests[request]
                failed.append(request)
        for request in failed:
            _give_up(request, error)


def _give_up(request: Request, error: Exception) -> None:
    if not isinstance(request, Change) or request.forgives:
        # Each caller raises an error of its own, because raising one changes its traceback.
        own = LedgerError(str(error))
        own.__cause__ = error.__cause__ or error
        request.answer.set_exception(own)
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
    request.answer.set_result(False)


def clerk_of(ledger: Ledger) -> Clerk:
    """The clerk is kept on the ledger, so that it lives as long, and every `Quota` on that ledger shares it."""
    kept: dict[str, PerProcess[Clerk]] = vars(ledger)
    return (kept.get("_clerks") or kept.setdefault("_clerks", PerProcess(lambda: Clerk(ledger)))).get()


_clerks: weakref.WeakSet[Clerk] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    for clerk in list(_clerks):
        clerk.flush()
