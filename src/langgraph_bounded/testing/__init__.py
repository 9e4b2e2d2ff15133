"""Help for testing graphs and ledgers."""

from ._ledger_contract import check_ledger
from ._model import ScriptedModel, tool_call
from ._time import Clock, virtual_clock

__all__ = ["Clock", "ScriptedModel", "check_ledger", "tool_call", "virtual_clock"]
