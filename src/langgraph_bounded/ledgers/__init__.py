"""Where guarded writes are recorded. Subclass `Ledger` to use a store of your own."""

from ._ledger import Ledger
from ._record import Row

__all__ = ["Ledger", "Row"]
