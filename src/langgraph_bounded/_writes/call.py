"""One call of a guarded function: every decision, for the sync and the async shell alike.

`advance`, `returned`, `raised` and `withdraw` use the ledger, and so block.
"""

from __future__ import annotations

import inspect
import logging
import reprlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any

from langgraph.errors import GraphBubbleUp

from .._arguments import Parameters, scope_of
from .._errors import KeyConflict, OutcomeUnknown, ResultUnavailable, UsageError, WriteInProgress
from .._log import log_event
from .._run import note_write
from ..ledgers._record import Record, done_row, running_row, unknown_row
from ..ledgers._results import decode, encode
from .attempt import Attempt, is_inside
from .companion import Companion
from .compare import Comparer, differing
from .keys import KeyReader, record_id
from .lease import Lease
from .options import Options
from .replay import as_given, replayed, to_store

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.25
_SETTLE = "Find out what happened, then call ledger.resolve() or ledger.release(), or give it a reconcile=."


class Step(Enum):
    """What the shell does next."""

    RUN = auto()
    RETURN = auto()
    PAUSE = auto()
    RECONCILE = auto()


class Guard:
    """The options, applied to one function."""

    def __init__(self, options: Options, parameters: Parameters) -> None:
        self.options = options
        self.parameters = parameters
        self.key = KeyReader(options.key, parameters)
        self.comparer = Comparer(options.compare, self.key, parameters)
        self.reconcile = Companion("reconcile", options.reconcile, parameters) if options.reconcile else None


class Call:
    result: Any
    """For `Step.RETURN`. After `Step.RECONCILE` the shell puts its answer here."""
    attempt: Attempt
    """For `Step.RUN`."""

    def __init__(self, guard: Guard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        options = self._options = guard.options
        self._guard, self._args, self._kwargs = guard, args, kwargs
        self._ledger = options.ledger
        self._arguments = guard.parameters.bind(args, kwargs)
        self._given = as_given(self._arguments)
        self._key = guard.key.read(self._arguments, args, kwargs)
        scope = scope_of(options.scope, self._arguments)
        self._id = record_id(options.name, scope, self._key)
        self._compared = guard.comparer.digests(self._arguments, self._id)
        self._row = running_row(self._id, options.name, scope, self._key, self._compared, options.lease, options.ttl)
        self.pause = 0.0
        self._lease: Lease | None = None
        self._give_up_at = time.monotonic() + options.wait
        self._reconciled: Record | None = None
        self._said_not_applied = False
        self._still_in_doubt: Record | None = None

    def advance(self) -> Step:
        step = None
        if found := self._reconciled:
            self._reconciled = None
            step = self._after_reconcile(found)
        # No step means that another caller changed the record first, so it is read again.
        while step is None:
            asked_at = time.monotonic()
            row = self._ledger._ask(self._ledger.insert, self._row)
            step = self._begin(asked_at, None) if row.token == self._row.token else self._meet(Record(row))
        return step

    def _meet(self, found: Record) -> Step | None:
        """What to do about a record that another call made."""
        if is_inside(found.row.token):
            raise UsageError(
                f"{self._subject()} calls itself with its own key, and would wait for itself. "
                "Guard only the outer call, or give the inner one another name or key."
            )
        state = found.state
        if state != "running":
            self._note(unknown=state == "unknown")
        if names := differing(found.compared, self._compared):
            raise KeyConflict(
                f"{self._subject()} was already requested with a different {' and '.join(names)}, so this "
                "call did not run. Repeat the first values, or use another key for another write."
            )
        if state == "done":
            return self._replay(found)
        if state == "running":
            return self._wait()
        if self._guard.reconcile:
            self._reconciled = found
            return Step.RECONCILE
        if self._options.retry_unknown:
            return self._take_over(found, in_doubt=True)
        raise self._unknown(found, _SETTLE)

    def _replay(self, found: Record) -> Step:
        if not found.row.result:
            raise ResultUnavailable(
                f"{self._subject()} is done and is not repeated, but its result could not be stored. "
                "Return plain data, such as a model's model_dump(mode='json'), or a class that LangGraph's "
                "serializer can rebuild, defined at the top of a module."
            )
        try:
            self.result = replayed(decode(found.row.result), self._arguments)
        except Exception as error:
            raise ResultUnavailable(
                f"{self._subject()} is done and is not repeated, but its result cannot be read here. "
                "Check that the result's classes can be imported under the names that they had."
            ) from error
        self._log(logging.INFO, "write_replayed", "Replayed a write's stored result")
        return Step.RETURN

    def _wait(self) -> Step:
        if (left := self._give_up_at - time.monotonic()) <= 0:
            raise WriteInProgress(
                f"{self._subject()} is still running in another call after {self._options.wait:g} s. "
                "Call again later for its result, or raise wait=."
            )
        self.pause = min(max(self.pause * 1.5, _FIRST_PAUSE), _LONGEST_PAUSE, left)
        return Step.PAUSE

    def _take_over(self, found: Record, *, in_doubt: bool) -> Step | None:
        asked_at = time.monotonic()
        if not self._ledger._swap(self._row, found.row.token, found.row.updated_at):
            return None
        reason = "on_unknown" if in_doubt else "reconcile"
        self._log(logging.WARNING, "write_rerun", "Running an unknown write again", reason=reason)
        return self._begin(asked_at, found if in_doubt else None)

    def _begin(self, claimed_at: float, still_in_doubt: Record | None) -> Step | None:
        options = self._options
        lease = Lease(self._ledger, options.name, self._row, options.lease, claimed_at)
        if not lease.begin():
            return None
        self._lease, self._still_in_doubt = lease, still_in_doubt
        self.attempt = Attempt(self._id, self._row.token, single_request=options.single_request, writes=True)
        return Step.RUN

    def reconcile(self) -> Any:
        assert self._guard.reconcile
        return self._guard.reconcile(self._arguments, self._args, self._kwargs)

    @contextmanager
    def reconciling(self) -> Iterator[None]:
        found = self._reconciled
        assert found
        attempt = Attempt(self._id, found.row.token, single_request=False, writes=False)
        self._said_not_applied = False
        try:
            with attempt:
                yield
        except GraphBubbleUp:
            raise
        except Exception as error:
            if not attempt.would_release(error):
                raise self._unknown(found, f"Its reconcile raised {type(error).__name__}.") from error
            self._said_not_applied = True

    def _after_reconcile(self, found: Record) -> Step | None:
        if self._said_not_applied:
            # Judged as the record was before reconcile looked: a request may have landed since.
            too_early = found.lease_left > 0
            if too_early and not self._options.retry_unknown:
                advice = f"Its reconcile found nothing, but it may yet land. Ask in {found.lease_left:.1f} s."
                raise self._unknown(found, advice)
            return self._take_over(found, in_doubt=too_early)
        if inspect.iscoroutine(self.result):
            self.result.close()
            raise UsageError(f"{self._subject()} is sync, so its reconcile cannot return an awaitable.")
        if self.result is None:
            raise UsageError(
                f"{self._subject()} stays unknown: its reconcile returned None. Return the write's result "
                "if it happened, or raise NotApplied if it did not."
            )
        done = done_row(found.row, self._stored(self.result), self._options.ttl)
        # A sign of life since it was read does not make the finding less true.
        if not self._ledger._swap(done, found.row.token):
            return None
        self._note(unknown=False)
        self._log(logging.INFO, "write_reconciled", "Found that an unknown write had happened")
        return Step.RETURN

    def returned(self, result: Any) -> None:
        assert self._lease
        self._note(unknown=False)
        self._lease.end(done_row(self._row, self._stored(result), self._options.ttl))

    def raised(self, error: BaseException) -> None:
        assert self._lease
        if self.attempt.would_release(error):
            self.withdraw()
            return
        self._note(unknown=True)
        error_type = type(error).__name__
        self._log(logging.WARNING, "write_unknown", "A write's outcome is unknown", error=error_type)
        self._lease.end(unknown_row(self._row, error_type))

    def withdraw(self) -> None:
        """This attempt wrote nothing. That says nothing about an earlier one."""
        if self._lease:
            earlier = self._still_in_doubt
            saved = self._lease.end(unknown_row(earlier.row, earlier.error_type) if earlier else None)
            self._note(unknown=bool(earlier) or not saved)

    def stop_renewing(self) -> None:
        if self._lease:
            self._lease.abandon()

    def _stored(self, result: Any) -> bytes:
        try:
            return encode(to_store(result, self._arguments, self._given))
        except Exception:  # The write has happened, so nothing may keep its result from the caller.
            message = "A write's result cannot be stored, so a repeat will raise ResultUnavailable"
            self._log(logging.WARNING, "result_not_stored", message, result_type=type(result).__name__)
            return b""

    def _unknown(self, found: Record, advice: str) -> OutcomeUnknown:
        fate = f"ended with {found.error_type}" if found.error_type else "stopped without a word"
        return OutcomeUnknown(
            f"{self._subject()} may or may not have happened: an earlier attempt {fate}. "
            f"It is not repeated. {advice} (Record {self._id}.)"
        )

    def _subject(self) -> str:
        return f"The write {self._options.name!r} for {', '.join(map(_short.repr, self._key))}"

    def _note(self, *, unknown: bool) -> None:
        note_write(self._id, self._options.name, unknown=unknown)

    def _log(self, level: int, event: str, message: str, **fields: object) -> None:
        log_event(level, event, message, name=self._options.name, write=self._id, **fields)


_short = reprlib.Repr()
_short.maxstring = 80
