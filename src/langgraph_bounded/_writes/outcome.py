"""A write that has claimed its record: how its function ends, and how that is saved in place of the claim."""

from __future__ import annotations

import logging
import time
from functools import partial
from typing import Any, Literal

from langgraph.errors import GraphInterrupt

from .._errors import LedgerError, UncaughtUsageError
from .._langgraph.questions import questions_asked
from .._shared.context import note_write
from .._shared.fields import field_of
from ..ledgers._leases import Lease
from ..ledgers._record import Record, Row, done_row, unknown_row, with_body
from .attempt import Attempt, mark_leaving_guard
from .guard import Options
from .replay import Results

_RETRY_SECONDS = 5

Ending = Literal["done", "unknown", "not applied"]


class HeldBack(BaseException):
    """Carries a refusal out past a tool's interceptors, which might turn an `Exception` into a result to be stored."""

    def __init__(self, refusal: Exception) -> None:
        self.refusal = refusal


class Write(Attempt):
    """Put around `begin`, the guarded function and `returned`. Whatever happens, finish it afterwards.

    Args:
        in_doubt: An earlier attempt that may yet land.
    """

    def __init__(self, options: Options, results: Results, lease: Lease, in_doubt: Record | None) -> None:
        super().__init__(lease.row.id, lease.row.token, options.proof)
        self._options, self._ledger = options, options.ledger
        self._threads, self._renewer = self._ledger._threads.get(), self._ledger._renewer.get()
        self._results = results
        self._lease, self._row = lease, lease.row
        self._in_doubt = in_doubt
        self._note = partial(note_write, self.record_id, options.name)
        self._ending: Ending | None = None
        self._is_abandoned = self._has_failed_to_save = False

    def __enter__(self) -> None:
        self._ending, self._detail, self._ended_at = "unknown", None, time.monotonic()  # Until more is known.
        super().__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        super().__exit__(kind, error, traceback)
        if isinstance(error, GeneratorExit):  # The garbage collector is closing a coroutine that was abandoned.
            self._is_abandoned = True
        elif isinstance(error, HeldBack):
            self._end("not applied")
            raise error.refusal from None
        elif error is not None:
            self._raised(error)
            if isinstance(error, GraphInterrupt) and self._ending == "unknown":
                raise _interrupted(self._options.name, error) from error

    def begin(self) -> None:
        """Tell the run that the function is about to be called. A run that has been stopped raises `WriteRefused`."""
        self._asked_before = questions_asked()
        self._note("running")

    def returned(self, result: Any) -> Any:
        """Take note of `result`, and return it. A tool's error message is no result, and counts as a raised error."""
        if error := self._results.error_in(result):
            if self.holds_failed_write:  # The message may be a nested guard's.
                mark_leaving_guard(error)
            self._raised(error)
            if self.outer:
                self.outer.holds_failed_write = True
        else:
            if self._options.proof.not_applied and (asked := questions_asked()) != self._asked_before:
                self._row = with_body(self._row, asked=asked)
            self._end("done", result)
        return result

    def finish(self) -> None:
        """Save the outcome. A failure is logged and not raised, so that the caller gets its own outcome."""
        self._threads.save_in_turn(self.save)

    async def afinish(self) -> None:
        """`finish`, without blocking the event loop."""
        if self._is_abandoned:  # It can await nothing more.
            return self.stop_renewing()
        try:
            await self._threads.result_of(self._threads.submit_save(self.save))
        except LedgerError as error:
            self._not_saved(error)

    def save(self) -> None:
        """Record how the function ended, or give the claim back if it was never called."""
        if self._ending is None:
            self._end("not applied")
        try:
            outcome, had_lapsed = self._outcome(), self._lease.has_lapsed()
            was_ours, is_saved = self._store_with_retries(outcome)
            if had_lapsed or not was_ours:
                message = "A write finished late, after it had lost its lease. Check that it was not repeated"
                self._lease.log(logging.ERROR, "write_late", message, saved=is_saved)
            if not is_saved:
                self._note_unsaved()
        except LedgerError as error:
            self._not_saved(error)
        finally:
            self.stop_renewing()

    def stop_renewing(self) -> None:
        """Let the record lapse, unless its outcome has been saved."""
        self._renewer.drop(self._lease)

    def _raised(self, error: BaseException) -> None:
        if self.is_disproved_by(error):
            self._end("not applied")
        else:
            self._end("unknown", error_type := type(error).__name__)
            self._lease.log(logging.WARNING, "write_unknown", "A write's outcome is unknown", error=error_type)
        mark_leaving_guard(error)

    def _end(self, ending: Ending, detail: Any = None) -> None:
        """Decide what `save` will record. The run hears of it at once, since a cancelled caller may not be awaited.

        `detail` is the result of an attempt that is done, or the error type of an unknown one.
        """
        self._ending, self._detail, self._ended_at = ending, detail, time.monotonic()
        self._note("unknown" if ending == "unknown" or (ending == "not applied" and self._in_doubt) else "settled")

    def _outcome(self) -> Row | None:
        """The row to store, or `None` to release the record."""
        if self._ending == "done":
            return done_row(self._row, self._results.encoded(self._detail), self._options.ttl)
        if self._ending == "unknown":
            return unknown_row(self._row, self._detail)
        # That this attempt wrote nothing says nothing about an earlier one.
        return unknown_row(self._in_doubt.row, self._in_doubt.error_type) if self._in_doubt else None

    def _store_with_retries(self, outcome: Row | None) -> tuple[bool, bool]:
        try:
            return self._store(outcome)
        except LedgerError:
            # Retries count from the function's end, so that saves which queue in an outage do not each add their own.
            seconds = self._ended_at + _RETRY_SECONDS - time.monotonic()
            # A lapse says "unknown" just as well, and a cancelled caller should not be kept waiting.
            if self._ledger._closed or seconds <= 0 or (outcome and not outcome.done):
                raise
        from tenacity import Retrying, stop_after_delay, wait_exponential

        again = Retrying(stop=stop_after_delay(seconds), wait=wait_exponential(0.05, max=0.5), reraise=True)
        return again(self._store, outcome)

    def _store(self, outcome: Row | None) -> tuple[bool, bool]:
        """Return whether the record was still this worker's, and whether it now has this outcome."""
        ledger = self._ledger
        if outcome is None:
            # Under a live lease, a record that is gone was deleted by an earlier try whose reply was lost.
            gone = ledger._ask(ledger.delete, self.record_id, self.token) or not self._lease.may_have_lapsed()
            return gone, gone
        if ledger._swap(outcome, self.token):
            return True, True
        # It was released, or the store lost it. If nobody has claimed it since, this still stops a repeat.
        return False, ledger._ask(ledger.insert, outcome).token == outcome.token

    def _not_saved(self, error: LedgerError) -> None:
        self.stop_renewing()
        if not self._has_failed_to_save:  # An async caller gives up first, and then its thread does.
            self._has_failed_to_save = True
            self._note_unsaved()
            message = "Could not save a write's outcome, so the ledger will list it as unknown"
            self._lease.log_failure("write_not_saved", message, error)

    def _note_unsaved(self) -> None:
        """A caller that has its result knows what happened. One whose release failed will find the key blocked."""
        if self._ending != "done":
            self._note("unknown")


def _interrupted(name: str, interrupt: GraphInterrupt) -> UncaughtUsageError:
    """A tool node would take any other error for the write's own, and the developer would never see the fix."""
    who, fix = "interrupt() was called", "Ask first, and guard only the write. Or, if it always asks before it writes"
    if any(field_of(question.value, "type") == "mcp_elicitation" for question in interrupt.args[0]):
        who, fix = "The MCP server asked a question (an elicitation)", "If the server always asks before it writes"
    return UncaughtUsageError(
        f"{who} inside the guarded write {name!r}, which is now unknown, so a resume cannot enter it "
        f"again. {fix}, pass not_applied=GraphInterrupt (from langgraph.errors), and release this record."
    )
