"""Checks, at construction, of the arguments that `cache_policy` and `@cached` share."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta

from .state import OWN_PREFIX, is_own

# Far below the point where LangGraph's caches overflow a `datetime`.
_LONGEST_TTL = timedelta(days=36_500).total_seconds()


def field_names(fields: Sequence[object], function: str) -> tuple[str, ...]:
    """The distinct names, in an order that does not depend on how they were listed."""
    names = set()
    for field in fields:
        if not isinstance(field, str):
            raise TypeError(
                f'{function} takes field names, as in {function}("question", "language"), not a {type(field).__name__}'
            )
        if not field:
            raise ValueError(f"{function} takes field names, and one of them is empty")
        if is_own(field):
            raise ValueError(f"Keys that begin with {OWN_PREFIX!r} never count in a cache key: leave out {field!r}")
        names.add(field)
    return tuple(sorted(names))


def ttl_seconds(ttl: float | timedelta | None) -> float | None:
    """`ttl` in seconds, as an `int` if they are whole: Redis takes nothing else."""
    if ttl is None:
        return None
    if isinstance(ttl, bool) or not isinstance(ttl, int | float | timedelta):
        raise TypeError(f"ttl must be seconds, a timedelta or None, not {type(ttl).__name__}")
    seconds = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
    if not 0 < seconds <= _LONGEST_TTL:
        raise ValueError(f"ttl must be above 0 and at most 100 years, not {ttl}. For no expiry, use None.")
    return int(seconds) if seconds == int(seconds) else seconds
