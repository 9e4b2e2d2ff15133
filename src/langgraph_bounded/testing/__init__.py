"""Help for testing graphs and ledgers."""

from ._model import ScriptedModel, tool_call

__all__ = ["ScriptedModel", "tool_call"]
