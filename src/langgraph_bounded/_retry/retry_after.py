"""How long the server asked to wait."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from datetime import UTC
from email.utils import parsedate_to_datetime

from .. import _clock
from .facts import Facts, dig


def retry_after(facts: Facts) -> float | None:
    """The most precise hint that makes sense, in seconds: finite and not negative."""
    return next((seconds for seconds in _hints(facts) if seconds is not None), None)


def _hints(facts: Facts) -> Iterator[float | None]:
    yield _seconds(facts.headers.get("retry-after-ms"), per_second=1000)
    yield _seconds(facts.headers.get("x-amz-retry-after"), per_second=1000)
    yield _seconds(facts.headers.get("retry-after"))
    yield _seconds_until(facts.headers.get("retry-after"))
    for detail in facts.details:
        if isinstance(delay := dig(detail, "retryDelay"), str):
            yield _seconds(delay.removesuffix("s"))
        if isinstance(whole := dig(detail, "retry_delay", "seconds"), int):
            yield _seconds(f"{whole}.{dig(detail, 'retry_delay', 'nanos')!s:0>9}")


def _seconds(text: str | None, per_second: int = 1) -> float | None:
    if text is None or "inf" in text.lower():
        return None
    try:
        value = float(text)
    except ValueError:
        return None
    return min(value / per_second, sys.float_info.max) if value >= 0 else None


def _seconds_until(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        when = parsedate_to_datetime(text)
        return max(0.0, when.replace(tzinfo=when.tzinfo or UTC).timestamp() - _clock.now())
    except Exception:  # Malformed dates raise several kinds of error, by Python version.
        return None
