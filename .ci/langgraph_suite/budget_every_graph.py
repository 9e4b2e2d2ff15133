"""A pytest plugin for LangGraph's own suite: every graph that a test compiles gets a budget that it cannot reach.

Such a graph must behave as the bare one does, so a test must pass unless `by_design.toml` lists it. A test that fails
is run again on bare LangGraph, and is skipped if it fails there too. A listed test that passes fails the run.
"""

import functools
import sys
import tomllib
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol
from langgraph.func import entrypoint
from langgraph.graph import StateGraph

from langgraph_bounded import Budget, with_budget

TALLY = "bounded_tally"
OUT_OF_REACH = Budget(attempts=10**6, tokens=10**12, tool_calls=10**6, deadline=10**6, repeats=10**6)
DIFFERENCES = tomllib.loads(Path(__file__).with_name("by_design.toml").read_text())["difference"]
BY_DESIGN = {name: difference["reason"] for difference in DIFFERENCES for name in difference["tests"]}

patches = pytest.MonkeyPatch()


def with_a_budget(make_graph):
    @functools.wraps(make_graph)
    def make(*args, **kwargs):
        return with_budget(make_graph(*args, **kwargs), OUT_OF_REACH)

    return make


def without_the_tally(read_channels):
    def read(*args, **kwargs):
        values = read_channels(*args, **kwargs)
        if isinstance(values, dict) and TALLY in values:
            return {key: value for key, value in values.items() if key != TALLY}
        return values

    return read


def add_budgets():
    patches.setattr(StateGraph, "compile", with_a_budget(StateGraph.compile))
    patches.setattr(entrypoint, "__call__", with_a_budget(entrypoint.__call__))
    # The key is hidden from results, streams and snapshots. What nodes read, and what is saved, is left as it is.
    for name in ("_io", "_loop", "debug", "main"):
        module = sys.modules[f"langgraph.pregel.{name}"]
        patches.setattr(module, "read_channels", without_the_tally(module.read_channels))


def pytest_configure():
    add_budgets()


def names_of(item):
    name = item.nodeid.removeprefix("tests/")
    return name, name.partition("[")[0]


def reason_to_differ(item):
    return next(filter(None, map(BY_DESIGN.get, names_of(item))), None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if reason := reason_to_differ(item):
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))
    collected = {name for item in items for name in names_of(item)}
    is_whole_suite = not config.getoption("file_or_dir") and not config.getoption("lf")
    if is_whole_suite and (gone := BY_DESIGN.keys() - collected):
        raise pytest.UsageError(f"by_design.toml lists tests that the suite does not have: {sorted(gone)}")


def fails_without_budgets(item, nextitem):
    patches.undo()
    try:
        return any(report.failed for report in runtestprotocol(item, log=False, nextitem=nextitem))
    finally:
        add_budgets()


def pytest_runtest_protocol(item, nextitem):
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    reports = runtestprotocol(item, log=False, nextitem=nextitem)
    failures = [report for report in reports if report.failed]
    if failures and not reason_to_differ(item) and fails_without_budgets(item, nextitem):
        for report in failures:
            report.outcome, report.longrepr = "skipped", (str(item.path), 0, "It fails on bare LangGraph too.")
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True
