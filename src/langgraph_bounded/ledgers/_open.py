"""From a URL to a ledger. A store's code is imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from .._errors import LedgerError
from .._shared import checks
from ._ledger import Ledger
from ._urls import FORMS, server_url, split_scheme, sqlite_path


def open_ledger(url: str, *, accept_loss: bool = False) -> Ledger:
    """Open the ledger at `url`, and create its tables if they are not there yet.

    Open it once, when the program starts. It can be shared by threads, event loops and forked processes.

    Args:
        url: `memory://`, `sqlite:///path`, `postgresql://…` (extra `postgres`) or `redis://…`
            (extra `redis`).
        accept_loss: Let guarded writes use a Redis that is known to forget: one without `appendonly`, or one that
            evicts. A write whose record is lost can run again. By default such a write raises `LedgerError`
            before it runs. Quotas do not need this, and other stores ignore it.

    Returns:
        The ledger. Close it with `close()`, or use it in a `with` block.

    Raises:
        ValueError: The URL is not one of these.
        LedgerError: The extra is missing, the store cannot be reached, it has something other than a
            ledger that this version can read, or this Postgres role would begin a second ledger by accident.

    Example:
        ```python
        ledger = open_ledger(os.getenv("LEDGER_URL", "sqlite:///writes.db"))
        ```
    """
    return _open(url, create=True, accept_loss=checks.flag("accept_loss", accept_loss))


def open_existing_ledger(url: str) -> Ledger:
    """As `open_ledger`, but it creates nothing: where there is no ledger, it raises `LedgerError`."""
    return _open(url, create=False, accept_loss=True)


def _open(url: str, *, create: bool, accept_loss: bool) -> Ledger:
    scheme, rest = split_scheme(url)
    if scheme == "memory" or (scheme, rest) == ("sqlite", "/:memory:"):
        from ._memory import MemoryLedger

        if not create:
            raise LedgerError("A memory ledger exists only inside the process that opened it.")
        return MemoryLedger()
    if scheme == "sqlite":
        from ._sqlite import SqliteLedger

        return SqliteLedger(sqlite_path(rest), create=create)
    if scheme in ("postgresql", "postgres"):
        with _needing("postgres"):
            from ._postgres import PostgresLedger

        return PostgresLedger(server_url("postgresql", rest), create=create)
    if scheme in ("redis", "rediss"):
        with _needing("redis"):
            from ._redis import RedisLedger

        return RedisLedger(server_url(scheme, rest), create=create, accept_loss=accept_loss)
    raise ValueError(f"There is no ledger for the scheme {scheme}://. Use {FORMS}.")


@contextmanager
def _needing(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise LedgerError(f"This ledger needs the {extra} extra: pip install 'langgraph-bounded[{extra}]'") from error
