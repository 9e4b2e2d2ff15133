from concurrent.futures import ThreadPoolExecutor

import pytest

from ..writes.conftest import (  # noqa: F401
    any_ledger,
    bank,
    durable_ledger,
    in_turns,
    ledger,
    new_url,
    pgbouncer,
    postgres_server,
    redis_server,
    spawn,
    url,
)
from .support import FORMS, Service

each_form = in_turns("service", *FORMS)


@pytest.fixture(params=FORMS)
def service(request, mode):
    return Service(request.param, mode)


@pytest.fixture
def background():
    """Runs a function in another thread, and gives its future."""
    with ThreadPoolExecutor(4) as threads:
        yield threads.submit
