"""What is done once, when a budget is first put on anything, so that no run has to wait for it."""

from __future__ import annotations

import functools

from .._errors import BudgetExceeded
from .._langgraph.callbacks import keep_from_with_retry
from .._metering import prices


def prepare() -> None:
    prices.load_catalogue()
    _prepare_langchain()


@functools.cache
def _prepare_langchain() -> None:
    keep_from_with_retry(BudgetExceeded)
