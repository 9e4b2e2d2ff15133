"""Every exception of the library."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from langgraph.errors import GraphBubbleUp

if TYPE_CHECKING:
    from ._budget.report import Report


class BoundedError(RuntimeError):
    """The base of every exception here, so catch it to catch them all. A stock `RetryPolicy` does not retry it."""


class UsageError(BoundedError):
    """The library is wired or called in a way that cannot work. The message names the fix."""


class BadToolCall(UsageError):
    """The arguments that a model gave to a guarded tool cannot be used. Nothing ran, and the model can mend them."""


class MissingExtra(UsageError, ImportError):
    """An optional dependency is not installed. The message names the extra."""


class _RunEnded(BoundedError):
    def __init__(self, report: Report) -> None:
        super().__init__(str(report))
        self.report = report

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report,)


class BudgetExceeded(_RunEnded):
    """A limit was reached. `.report` says which, and what was spent.

    Example:
        ```python
        try:
            report(result).raise_for_outcome()
        except BudgetExceeded as stop:
            print(stop.report.reason, stop.report.tokens)
        ```
    """

    # What refused, for an owner that turns its own budget's refusal into a result and lets any other through.
    _enforcer: object = None


class RunFailed(_RunEnded):
    """Raised by `Report.raise_for_outcome` for a run that failed or has not ended. It has `.report`."""


class NotApplied(BoundedError):
    """Raise this from a guarded write, or from `reconcile`, to say that the write did not happen.

    Example:
        ```python
        if amount > balance:
            raise NotApplied("The balance is too low.")
        ```
    """


class KeyConflict(BoundedError):
    """The key was used before, with other values for the arguments in `compare`.

    Give a different write a key of its own, and leave out of `compare` what may differ on a repeat.
    """


class WriteInProgress(BoundedError):
    """Another caller has the key, and did not finish within `wait` seconds. It is safe to call again later."""


class OutcomeUnknown(BoundedError):
    """An earlier attempt with this key may or may not have taken effect, so it is not repeated.

    Settle it with `reconcile=`, `Ledger.resolve` or `Ledger.release`.
    """


class ResultUnavailable(BoundedError):
    """The write happened, but its result could not be stored or read back. Treat it as done."""


class LedgerError(BoundedError):
    """The ledger cannot be opened or reached, or refuses an operation."""


# LangChain's retry and fallback middleware turn any error into a reply, unless it is LangGraph's control flow.


class UncaughtUsageError(UsageError, GraphBubbleUp):
    """A `UsageError` that other middleware lets through."""


class UncaughtLedgerError(LedgerError, GraphBubbleUp):
    """A `LedgerError` that other middleware lets through."""


class UncaughtBudgetExceeded(BudgetExceeded, GraphBubbleUp):
    """A `BudgetExceeded` that other middleware lets through."""


class WriteRefused(UncaughtBudgetExceeded, NotApplied):
    """A guarded write was not begun, because its run has been stopped. Its key is free again."""
