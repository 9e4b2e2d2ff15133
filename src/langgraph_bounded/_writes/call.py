"""What the ledger says one call of a guarded function is to do: run, wait, reconcile, replay or fail."""

from __future__ import annotations

import inspect
import logging
import random
import reprlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

from langgraph.errors import GraphBubbleUp

from .._errors import KeyConflict, LedgerError, OutcomeUnknown, ResultUnavailable, UsageError, WriteInProgress
from .._langgraph.questions import skip_answers
from .._shared.arguments import MISSING, scope_of
from .._shared.context import note_write
from .._shared.log import log_event
from ..ledgers._leases import Lease
from ..ledgers._record import Record, Row, done_row, running_row
from ..ledgers._threads import no_answer
from .attempt import Attempt, is_inside
from .compare import Comparison
from .guard import Guard
from .inputs import Inputs
from .keys import record_id
from .outcome import Write
from .replay import Results

# These are seconds. A call pauses while another has its key, or while there is no room for one more lease.
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_FOR_ROOM = 0.005, 0.25, 1.0
_GRACE = 1.0
_SETTLE = "Find out what happened, then call ledger.resolve() or ledger.release(), or give it a reconcile=."

Step = float | Record
"""What a shell must do before the call can go on: pause for these seconds, or reconcile this record."""


class Call:
    """A shell takes the steps that `advance` gives. After the last there is a `write` to run, or else a `result`."""

    write: Write | None = None
    result: Any = MISSING
    answer: Any
    """The shell puts here what `reconcile` returned."""

    def __init__(self, guard: Guard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        options = self._options = guard.options
        self._guard = guard
        self._ledger = options.ledger
        self.threads = options.ledger._threads.get()
        self._renewer = options.ledger._renewer.get()
        inputs = self.inputs = Inputs(guard, args, kwargs)
        scope = scope_of(options.scope, inputs.arguments)
        self._id = record_id(options.name, scope, inputs.key)
        self._note = partial(note_write, self._id, options.name)
        self._log = partial(log_event, name=options.name, write=self._id)
        self._results = Results(inputs.arguments, self._log)
        self._comparison = Comparison(guard, inputs.arguments, inputs.schema, self._id)
        digests, with_defaults = self._comparison.digests, self._comparison.with_defaults
        self._row = running_row(
            self._id, options.name, scope, inputs.key, digests, options.lease, options.ttl, with_defaults
        )
        self._pause = 0.0
        self._began_at, self._timeouts_before = time.monotonic(), self.threads.timeouts
        self._give_up_at = self._began_at + options.wait
        self._steps = self._decide()

    def advance(self) -> Step | None:
        """Go on until the shell has a step to take, or the call is decided. This blocks."""
        return self.threads.in_turn(lambda: next(self._steps, None))

    def _decide(self) -> Iterator[Step]:
        self.inputs.check_against_schema()
        # The record is read again after a pause, and if another caller has changed it first.
        while self.write is None and self.result is MISSING:
            if not self._renewer.is_behind():
                asked_at = time.monotonic()
                if (row := self._ledger._ask(self._ledger.insert, self._row)).token == self._row.token:
                    self._begin(asked_at, in_doubt=None)
                else:
                    yield from self._meet(Record(row))
            elif found := self._look_without_claiming():  # A repeat needs no lease, so it is answered.
                yield from self._meet(Record(found))
            else:
                yield from self._wait_for_room()

    def _look_without_claiming(self) -> Row | None:
        # Once a call has queued for well over `wait`, asking would only hold up those behind it.
        should_ask = time.monotonic() < self._give_up_at + _GRACE
        return self._ledger._ask(self._ledger.get, self._id) if should_ask else None

    def _meet(self, found: Record) -> Iterator[Step]:
        """Decide what to do about a record that another call made."""
        if is_inside(found.row.token):
            raise UsageError(
                f"{self._subject()} calls itself with its own key, and would wait for itself. "
                "Guard only the outer call, or give the inner one another name or key."
            )
        if (state := found.state) != "running":
            self._note("settled" if state == "done" else "unknown")
        if names := self._comparison.differing(found):
            raise KeyConflict(
                f"{self._subject()} was already requested with a different {' and '.join(names)}, so this "
                "call did not run. Repeat the first values, or use another key for another write."
            )
        if state == "done":
            self._replay(found)
        elif state == "running":
            yield self._pause_for_other_call()
        elif self._guard.reconcile:
            yield from self._settle_by_reconcile(found)
        elif not self._options.retry_unknown:
            raise self._unknown(found, _SETTLE)
        elif self._renewer.is_behind():  # Someone may settle the record meanwhile, so it is read after each pause.
            yield from islice(self._wait_for_room(), 1)
        else:
            yield from self._run_again(found, is_disproved=False)

    def _replay(self, found: Record) -> None:
        if not found.row.result:
            raise ResultUnavailable(
                f"{self._subject()} is done and is not repeated, but its result could not be stored. "
                "Return plain data, such as a model's model_dump(mode='json'), or a class that LangGraph's "
                "serializer can rebuild, defined at the top of a module."
            )
        try:
            self.result = self._results.replayed(found.row.result)
        except Exception as error:
            raise ResultUnavailable(
                f"{self._subject()} is done and is not repeated, but its result cannot be read here. "
                "Check that the result's classes can be imported under the names that they had."
            ) from error
        skip_answers(found.asked)
        self._log(logging.INFO, "write_replayed", "Replayed a write's stored result")

    def _pause_for_other_call(self) -> float:
        if (left := self._give_up_at - time.monotonic()) <= 0:
            raise WriteInProgress(
                f"{self._subject()} is still running in another call after {self._options.wait:g} s. "
                "Call again later for its result, or raise wait=."
            )
        self._pause = min(max(self._pause * 1.5, _FIRST_PAUSE), _LONGEST_PAUSE)
        return min(self._pause, left)

    def _wait_for_room(self) -> Iterator[float]:
        """Pause until this process can keep one more lease, and leave the busy store alone meanwhile."""
        while self._renewer.is_behind():
            if self.threads.timeouts > self._timeouts_before:  # The store is not busy but gone, so waiting is no use.
                raise no_answer(self._began_at)
            if (left := self._give_up_at - time.monotonic()) <= 0:
                raise LedgerError(
                    f"{self._subject()} did not run: for {self._options.wait:g} s this process could not renew the "
                    "leases of its running writes in time. Call again later, raise lease=, or run fewer writes at once."
                )
            # The random part keeps a crowd that began together from asking together.
            self._pause = min(max(self._pause * 3, _FIRST_PAUSE), _LONGEST_PAUSE_FOR_ROOM) * random.uniform(0.5, 1)
            yield min(self._pause, left)

    def reconcile(self) -> Any:
        assert self._guard.reconcile
        return self._guard.reconcile(self.inputs.arguments, self.inputs.schema)

    @contextmanager
    def reconciling(self, found: Record) -> Iterator[None]:
        """Put around `reconcile`. If that says that the write was not applied, `answer` stays `MISSING`."""
        attempt, self.answer = Attempt(self._id, found.row.token, proof=None), MISSING
        try:
            with attempt:
                yield
        except GraphBubbleUp:
            raise
        except Exception as error:
            if not attempt.is_disproved_by(error):
                raise self._unknown(found, f"Its reconcile raised {type(error).__name__}.") from error

    def _settle_by_reconcile(self, found: Record) -> Iterator[Step]:
        yield found
        if self.answer is not MISSING:
            self._resolve(found)
        # The record is judged as it was before reconcile looked, because a request may have landed since.
        elif found.lease_left <= 0 or self._options.retry_unknown:
            yield from self._run_again(found, is_disproved=found.lease_left <= 0)
        else:
            advice = f"Its reconcile found nothing, but it may yet land. Ask in {found.lease_left:.1f} s."
            raise self._unknown(found, advice)

    def _resolve(self, found: Record) -> None:
        """Store what `reconcile` returned as the write's result."""
        if inspect.iscoroutine(self.answer):
            self.answer.close()
            raise UsageError(f"{self._subject()} is sync, so its reconcile cannot return an awaitable.")
        if self.answer is None:
            raise UsageError(
                f"{self._subject()} stays unknown: its reconcile returned None. Return the write's result "
                "if it happened, or raise NotApplied if it did not."
            )
        if error := self._results.error_in(self.answer):
            raise self._unknown(found, "Its reconcile returned an error message.") from error
        done = done_row(found.row, self._results.encoded(self.answer), self._options.ttl)
        # `updated_at` is not checked: the write has happened, even if its worker has shown a sign of life since.
        if self._ledger._swap(done, found.row.token):
            self.result = self.answer
            self._note("settled")
            self._log(logging.INFO, "write_reconciled", "Found that an unknown write had happened")

    def _run_again(self, found: Record, *, is_disproved: bool) -> Iterator[float]:
        """Take over an unknown record. Unless that attempt `is_disproved`, it may yet land."""
        yield from self._wait_for_room()
        asked_at = time.monotonic()
        if self._ledger._swap(self._row, found.row.token, found.row.updated_at):
            reason = "reconcile" if is_disproved else "on_unknown"
            self._log(logging.WARNING, "write_rerun", "Running an unknown write again", reason=reason)
            self._begin(asked_at, in_doubt=None if is_disproved else found)

    def _begin(self, claimed_at: float, in_doubt: Record | None) -> None:
        """Take the lease on a record that was just claimed."""
        # After a slow claim, the record may have lapsed and been settled by someone else.
        if (now := time.monotonic()) > claimed_at + self._options.lease / 2:
            if not self._ledger._ask(self._ledger.replace, self._row, self._row.token):
                return
            claimed_at = now
        lease = Lease(self._options.name, self._row, self._options.lease, claimed_at)
        self.write = Write(self._options, self._results, lease, in_doubt)
        self._renewer.keep(lease)

    def _unknown(self, found: Record, advice: str) -> OutcomeUnknown:
        fate = f"ended with {found.error_type}" if found.error_type else "stopped without a word"
        return OutcomeUnknown(
            f"{self._subject()} may or may not have happened: an earlier attempt {fate}. "
            f"It is not repeated. {advice} (Record {self._id}.)"
        )

    def _subject(self) -> str:
        return f"The write {self._options.name!r} for {', '.join(map(_short.repr, self.inputs.key))}"


_short = reprlib.Repr()
_short.maxstring = 80
