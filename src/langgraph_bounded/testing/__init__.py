"""Help for testing graphs and ledgers."""

from ._ledger_contract import check_ledger
from ._model import ScriptedModel, tool_call

__all__ = ["ScriptedModel", "check_ledger", "tool_call"]
