import gc
import os
import sys

import pytest

from .support.modes import Mode
from .support.offline import sitecustomize

# Importing it has kept this process on loopback. This does the same for the Python processes that it starts.
_paths = [os.path.dirname(sitecustomize.__file__), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

# Container images often turn bytecode off. Each of the many processes that tests start would compile the library anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# The SDKs' classes are so many objects that the collector's walks over them would take a good part of the time.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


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
    from langgraph_bounded._shared import clock as _clock

    monkeypatch.setattr(_clock, "offset", 0.0)
    return _clock.advance
