"""Asks a person whether a run that reached a limit may go on."""

from __future__ import annotations

from dataclasses import asdict

from langgraph.types import interrupt

from .._errors import UsageError
from .run import Account


def require_checkpointer(feature: str, account: Account) -> None:
    if not account.run.invocation.is_checkpointed:
        raise UsageError(
            f"{feature} interrupts the run, which cannot be resumed without a checkpointer. "
            "Pass checkpointer=InMemorySaver(), or a durable one, and invoke with a thread_id."
        )


def ask_for_grant(account: Account) -> bool:
    """Interrupt with the report as a dict. If the answer is `True`, grant the budget once more and return `True`."""
    is_granted = interrupt(asdict(account.report())) is True
    if is_granted:
        account.grant()
    return is_granted
