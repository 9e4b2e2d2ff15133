"""One call of a guarded function: every decision, for the sync and the async shell alike.

Only `advance`, `save` and `withdraw` use the ledger, and so block.
"""

from __future__ import annotations

import inspect
import json
import logging
import random
import reprlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, Literal

from langgraph.errors import GraphBubbleUp

from .._errors import KeyConflict, LedgerError, OutcomeUnknown, ResultUnavailable, UsageError, WriteInProgress
from .._langgraph.questions import questions_asked, skip_answers
from .._shared.arguments import scope_of
from .._shared.codec import decode, encode
from .._shared.context import note_write
from .._shared.log import log_event
from ..ledgers._leases import Lease
from ..ledgers._record import Record, Row, done_row, running_row, unknown_row
from ..ledgers._threads import no_answer
from .attempt import Attempt, is_inside, mark_leaving_guard
from .compare import Comparison
from .guard import Guard
from .inputs import Inputs
from .keys import record_id
from .replay import as_given, error_in, replayed, to_store
from .saving import save_outcome

# These are seconds. A call pauses while another has its key, or while there is no room for one more lease.
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_FOR_ROOM = 0.005, 0.25, 1.0
_GRACE = 1.0
_SETTLE = "Find out what happened, then call ledger.resolve() or ledger.release(), or give it a reconcile=."


class Action(Enum):
    """What the shell does next."""

    RUN = auto()
    RETURN = auto()
    PAUSE = auto()
    RECONCILE = auto()


class Call:
    """A shell calls `advance` until it says `RUN` or `RETURN`. After a run, it reports the ending and saves."""

    result: Any
    """What to give back on `Action.RETURN`. After `Action.RECONCILE`, the shell puts the answer here."""

    def __init__(self, guard: Guard, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        options = self._options = guard.options
        self._guard = guard
        self._ledger = options.ledger
        self.threads = options.ledger._threads.get()
        self._renewer = options.ledger._renewer.get()
        inputs = self.inputs = Inputs(guard, args, kwargs)
        self._arguments, self._is_checked = inputs.arguments, False
        self._given = as_given(self._arguments)
        scope = scope_of(options.scope, self._arguments)
        self._id = record_id(options.name, scope, inputs.key)
        self._comparison = Comparison(guard, self._arguments, inputs.schema, self._id)
        digests, with_defaults = self._comparison.digests, self._comparison.with_defaults
        self._row = running_row(
            self._id, options.name, scope, inputs.key, digests, options.lease, options.ttl, with_defaults
        )
        self.pause = 0.0
        self._lease: Lease | None = None
        self._began_at, self._timeouts_before = time.monotonic(), self.threads.timeouts
        self._give_up_at = self._began_at + options.wait
        self._reconciled: Record | None = None
        self._said_not_applied = False
        self._still_in_doubt: Record | None = None
        self._found_no_record = False
        self._has_failed_to_save = False

    def advance(self) -> Action:
        """Look at the ledger, claim the record if that is right, and say what the shell does next."""
        if not self._is_checked:
            self._is_checked = True
            self.inputs.check_against_schema()
        return self.threads.in_turn(self._next_action)

    def _next_action(self) -> Action:
        action = None
        if found := self._reconciled:
            if self._said_not_applied and self._renewer.is_behind():
                return self._wait_for_room()
            self._reconciled = None
            action = self._after_reconcile(found)
        # No action means that another caller changed the record first, so it is read again.
        while action is None:
            action = self._look_without_claiming() if self._renewer.is_behind() else self._claim()
        return action

    def _claim(self) -> Action | None:
        asked_at, self._found_no_record = time.monotonic(), False
        row = self._ledger._ask(self._ledger.insert, self._row)
        return self._begin(asked_at, None) if row.token == self._row.token else self._meet(Record(row))

    def _look_without_claiming(self) -> Action | None:
        """A repeat needs no lease, so it is answered. A new write waits, and asks the busy store only once."""
        # Once a call has queued for well over `wait`, asking would only hold up those behind it.
        should_ask = not self._found_no_record and time.monotonic() < self._give_up_at + _GRACE
        if should_ask and (row := self._ledger._ask(self._ledger.get, self._id)):
            return self._meet(Record(row))
        self._found_no_record = True
        return self._wait_for_room()

    def _meet(self, found: Record) -> Action | None:
        """Decide what to do about a record that another call made."""
        if is_inside(found.row.token):
            raise UsageError(
                f"{self._subject()} calls itself with its own key, and would wait for itself. "
                "Guard only the outer call, or give the inner one another name or key."
            )
        state = found.state
        if state != "running":
            self._note(unknown=state == "unknown")
        if names := self._comparison.differing(found):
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
            return Action.RECONCILE
        if self._options.retry_unknown:
            return self._wait_for_room() if self._renewer.is_behind() else self._take_over(found, in_doubt=True)
        raise self._unknown(found, _SETTLE)

    def _replay(self, found: Record) -> Action:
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
        skip_answers(json.loads(found.row.body).get("asked", {}))
        self._log(logging.INFO, "write_replayed", "Replayed a write's stored result")
        return Action.RETURN

    def _wait(self) -> Action:
        if (left := self._give_up_at - time.monotonic()) <= 0:
            raise WriteInProgress(
                f"{self._subject()} is still running in another call after {self._options.wait:g} s. "
                "Call again later for its result, or raise wait=."
            )
        self.pause = min(max(self.pause * 1.5, _FIRST_PAUSE), _LONGEST_PAUSE, left)
        return Action.PAUSE

    def _wait_for_room(self) -> Action:
        if self.threads.timeouts > self._timeouts_before:  # The store is not busy but gone, so waiting is no use.
            raise no_answer(self._began_at)
        if (left := self._give_up_at - time.monotonic()) <= 0:
            raise LedgerError(
                f"{self._subject()} did not run: for {self._options.wait:g} s this process could not renew the leases "
                "of its running writes in time. Call again later, raise lease=, or run fewer writes at once."
            )
        # The random part keeps a crowd that began together from asking together.
        self.pause = min(max(self.pause * 3, _FIRST_PAUSE), _LONGEST_PAUSE_FOR_ROOM) * random.uniform(0.5, 1)
        self.pause = min(self.pause, left)
        return Action.PAUSE

    def _take_over(self, found: Record, *, in_doubt: bool) -> Action | None:
        asked_at = time.monotonic()
        if not self._ledger._swap(self._row, found.row.token, found.row.updated_at):
            return None
        reason = "on_unknown" if in_doubt else "reconcile"
        self._log(logging.WARNING, "write_rerun", "Running an unknown write again", reason=reason)
        return self._begin(asked_at, found if in_doubt else None)

    def _begin(self, claimed_at: float, still_in_doubt: Record | None) -> Action | None:
        """Take the lease on a record that was just claimed. `still_in_doubt` is an earlier attempt that may land."""
        seconds = self._options.lease
        # After a slow claim, the record may have lapsed and been settled by someone else.
        if (now := time.monotonic()) > claimed_at + seconds / 2:
            if not self._ledger._ask(self._ledger.replace, self._row, self._row.token):
                return None
            claimed_at = now
        self._lease = Lease(self._options.name, self._row, seconds, claimed_at)
        self._still_in_doubt = still_in_doubt
        self._renewer.keep(self._lease)
        return Action.RUN

    def begin_attempt(self) -> Attempt:
        """What to put around the function, after `Action.RUN`."""
        self._attempt = Attempt(self._id, self._row.token, self._options.proof)
        self._asked_before = questions_asked()
        note_write(self._id, self._options.name, "running")
        return self._attempt

    def reconcile(self) -> Any:
        assert self._guard.reconcile
        return self._guard.reconcile(self._arguments, self.inputs.schema)

    @contextmanager
    def reconciling(self) -> Iterator[None]:
        found = self._reconciled
        assert found
        attempt = Attempt(self._id, found.row.token, proof=None)
        self._said_not_applied = False
        try:
            with attempt:
                yield
        except GraphBubbleUp:
            raise
        except Exception as error:
            if not attempt.is_disproved_by(error):
                raise self._unknown(found, f"Its reconcile raised {type(error).__name__}.") from error
            self._said_not_applied = True

    def _after_reconcile(self, found: Record) -> Action | None:
        if self._said_not_applied:
            # The record is judged as it was before reconcile looked, because a request may have landed since.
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
        if error := error_in(self.result, self._arguments, self._given):
            raise self._unknown(found, "Its reconcile returned an error message.") from error
        done = done_row(found.row, self._stored(self.result), self._options.ttl)
        # `updated_at` is not checked: the write has happened, even if its worker has shown a sign of life since.
        if not self._ledger._swap(done, found.row.token):
            return None
        self._note(unknown=False)
        self._log(logging.INFO, "write_reconciled", "Found that an unknown write had happened")
        return Action.RETURN

    def returned(self, result: Any) -> None:
        """Decide what `save` will record. A tool's error message is no result, and counts as a raised error."""
        if error := error_in(result, self._arguments, self._given):
            if self._attempt.holds_failed_write:  # The message may be a nested guard's.
                mark_leaving_guard(error)
            self.raised(error)
            if self._attempt.outer:
                self._attempt.outer.holds_failed_write = True
            return
        if self._options.proof.not_applied and (asked := questions_asked()) != self._asked_before:
            self._row = self._row._replace(body=json.dumps(json.loads(self._row.body) | {"asked": asked}))
        self._end("done", result)

    def raised(self, error: BaseException) -> bool:
        """Decide what `save` will record, and return whether the error proves that nothing was written.

        The run hears of it at once, since a cancelled caller may not be awaited.
        """
        if is_harmless := self._attempt.is_disproved_by(error):
            self._end("not applied")
        else:
            self._end("unknown", error_type := type(error).__name__)
            self._log(logging.WARNING, "write_unknown", "A write's outcome is unknown", error=error_type)
        mark_leaving_guard(error)
        return is_harmless

    def refused(self) -> None:
        """Decide what `save` will record, where the function's request was held back."""
        self._end("not applied")

    def withdraw(self) -> None:
        """Give back a claim, if there is one, for which the function was never called."""
        if self._lease:
            self._end("not applied")
            self.save()

    def save(self) -> None:
        """Record how the attempt ended. A failure is logged and not raised, so that the caller gets its own outcome."""
        assert self._lease
        try:
            if not save_outcome(self._ledger, self._lease, self._outcome_row(), self._ended_at):
                self._note_unsaved()
        except LedgerError as error:
            self.not_saved(error)
        finally:
            self.stop_renewing()

    def not_saved(self, error: LedgerError) -> None:
        assert self._lease
        self.stop_renewing()
        if not self._has_failed_to_save:  # An async caller gives up first, and then its thread does.
            self._has_failed_to_save = True
            self._note_unsaved()
            message = "Could not save a write's outcome, so the ledger will list it as unknown"
            self._lease.log_failure("write_not_saved", message, error)

    def stop_renewing(self) -> None:
        """Let the record lapse, unless its outcome has been saved."""
        if self._lease:
            self._renewer.drop(self._lease)

    def _end(self, ending: Literal["done", "unknown", "not applied"], detail: Any = None) -> None:
        """`detail` is the result of an attempt that is done, or the error type of an unknown one."""
        self._ending, self._detail, self._ended_at = ending, detail, time.monotonic()
        self._note(unknown=ending == "unknown" or (ending == "not applied" and self._still_in_doubt is not None))

    def _outcome_row(self) -> Row | None:
        if self._ending == "done":
            return done_row(self._row, self._stored(self._detail), self._options.ttl)
        if self._ending == "unknown":
            return unknown_row(self._row, self._detail)
        # That this attempt wrote nothing says nothing about an earlier one.
        earlier = self._still_in_doubt
        return unknown_row(earlier.row, earlier.error_type) if earlier else None

    def _note_unsaved(self) -> None:
        """A caller that has its result knows what happened. One whose release failed will find the key blocked."""
        if self._ending != "done":
            self._note(unknown=True)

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
        return f"The write {self._options.name!r} for {', '.join(map(_short.repr, self.inputs.key))}"

    def _note(self, *, unknown: bool) -> None:
        note_write(self._id, self._options.name, "unknown" if unknown else "settled")

    def _log(self, level: int, event: str, message: str, **fields: object) -> None:
        log_event(level, event, message, name=self._options.name, write=self._id, **fields)


_short = reprlib.Repr()
_short.maxstring = 80
