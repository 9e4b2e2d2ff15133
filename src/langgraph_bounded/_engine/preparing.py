"""What is done once, when a budget is first put on anything, so that no run has to wait for it."""

from __future__ import annotations

import functools
import importlib
import re
import sys

from .._errors import BudgetExceeded
from .._langgraph import private
from .._langgraph.callbacks import keep_from_with_retry
from .._langgraph.remote import hear_remote_graphs
from .._metering import prices
from .remote import follow_remote_run

# The newest minor versions that `.ci/versions` has passed on. A later one must pass the self-test.
_NEWEST_TESTED = {"langchain_core": (1, 9), "langchain": (1, 7)}


def prepare() -> None:
    prices.load_catalogue()
    _prepare_langchain()
    # A program that has not imported `langchain.agents` has no agent, and should not wait for that import.
    packages = ("langchain_core", "langchain") if "langchain.agents" in sys.modules else ("langchain_core",)
    if not all(map(_is_tested, packages)):
        # It drives the front ends as a user does, so it is no part of the engine, and most programs never load it.
        self_test = importlib.import_module("langgraph_bounded._self_test")
        if error := self_test.first_error(packages):
            raise private.unsupported(repr(error)) from error


def _is_tested(package: str) -> bool:
    minor = tuple(map(int, re.findall(r"\d+", sys.modules[package].__version__)[:2]))
    return minor <= _NEWEST_TESTED[package]


@functools.cache
def _prepare_langchain() -> None:
    keep_from_with_retry(BudgetExceeded)
    hear_remote_graphs(follow_remote_run)
