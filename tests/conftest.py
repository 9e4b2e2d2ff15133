import os

import pytest

from .support.modes import Mode


@pytest.fixture(params=["sync", "async"])
def mode(request):
    """Runs the test twice: once with `invoke` and plain nodes, once with `ainvoke` and async nodes."""
    return Mode(is_async=request.param == "async")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything, so a skip there is a test that silently did not run."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"skipped in CI: {report.longrepr}"
    return report


@pytest.fixture
def provider():
    from .support.provider import Provider

    with Provider() as server:
        yield server


@pytest.fixture
def advance(monkeypatch):
    """Moves the library's clock on by some seconds."""
    from langgraph_bounded import _clock

    monkeypatch.setattr(_clock, "offset", 0.0)
    return _clock.advance
