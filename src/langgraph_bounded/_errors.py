"""Every exception of the library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._budget.report import Report


class BoundedError(RuntimeError):
    """The base of every exception here. A stock `RetryPolicy` does not retry it."""


class UsageError(BoundedError):
    """The library is wired or called in a way that cannot work. The message names the fix."""


class MissingExtra(UsageError, ImportError):
    """An optional dependency is not installed. The message names the extra."""


class _RunEnded(BoundedError):
    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


class BudgetExceeded(_RunEnded):
    """A limit was reached. `.report` says which, and what was spent."""


class RunFailed(_RunEnded):
    """Raised by `Report.raise_for_outcome` for a run that failed or has not ended. It has `.report`."""


class NotApplied(BoundedError):
    """Raise this from a guarded write, or from `reconcile`, to say that the write did not happen."""


class KeyConflict(BoundedError):
    """The key was used before, with other values for the arguments in `compare`."""


class WriteInProgress(BoundedError):
    """Another caller holds the key, and did not finish within `wait` seconds."""


class OutcomeUnknown(BoundedError):
    """An earlier attempt with this key may or may not have taken effect, so it is not repeated."""


class ResultUnavailable(BoundedError):
    """The write happened, but its result could not be stored or read back."""


class LedgerError(BoundedError):
    """The ledger cannot be opened or reached, or refuses an operation."""
