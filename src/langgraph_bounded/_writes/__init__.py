"""Writes that happen at most once per business key."""

from ..ledgers._ledger import Ledger
from ..ledgers._open import open_ledger
from ..ledgers._record import WriteRecord
from .attempt import write_key
from .decorator import idempotent

__all__ = ["Ledger", "WriteRecord", "idempotent", "open_ledger", "write_key"]
