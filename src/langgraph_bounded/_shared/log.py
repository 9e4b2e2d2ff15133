"""Structured log records. Callers pass names, counts and types, never content."""

from __future__ import annotations

import logging

logger = logging.getLogger("langgraph_bounded")


def printable(text: object) -> str:
    """Escape control characters, so that a name cannot forge a line or drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def log_event(level: int, event: str, message: str, /, **fields: object) -> None:
    """Log `message`, with `bounded_event` and each field as a `bounded_<field>` attribute of the record."""
    if not logger.isEnabledFor(level):
        return
    safe = {name: printable(value) if isinstance(value, str) else value for name, value in fields.items()}
    details = ", ".join(f"{name}={value}" for name, value in safe.items() if value is not None)
    extra = {f"bounded_{name}": value for name, value in safe.items()} | {"bounded_event": event}
    logger.log(level, "%s (%s)", message, printable(details), extra=extra, stacklevel=2)
