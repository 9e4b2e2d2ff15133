"""Asking a person whether a run that reached a limit may go on."""

from __future__ import annotations

from langgraph.types import interrupt

from .._errors import UsageError
from .report import Report, as_question
from .run import Account


def require_checkpointer(user: str, account: Account) -> None:
    if not (account.run.invocation and account.run.invocation.checkpointed):
        raise UsageError(
            f"{user} interrupts the run, which cannot be resumed without a checkpointer. "
            "Pass checkpointer=InMemorySaver(), or a durable one, and invoke with a thread_id."
        )


def is_granted(account: Account, spent: Report) -> bool:
    """Interrupt with the report. Only the answer `True` grants the budget once more."""
    granted = interrupt(as_question(spent)) is True
    if granted:
        account.grant()
    return granted
