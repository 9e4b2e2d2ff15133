import logging

import pytest

from langgraph_bounded._shared import clock as _clock


@pytest.fixture
def waits(monkeypatch):
    """Skips the library's waits, moving its clock instead, and lists them."""
    skipped, advance = [], _clock.advance

    def note(seconds):
        skipped.append(seconds)
        advance(seconds)

    monkeypatch.setattr(_clock, "offset", 0.0)
    monkeypatch.setattr(_clock, "skipping_waits", True)
    monkeypatch.setattr(_clock, "advance", note)
    return skipped


@pytest.fixture
def logged(caplog):
    """A function from an event's name to its log records."""
    caplog.set_level(logging.INFO, "langgraph_bounded")
    return lambda event: [r for r in caplog.records if getattr(r, "bounded_event", None) == event]
