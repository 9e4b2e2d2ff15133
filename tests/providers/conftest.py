"""Thins out each test here to cases that cover every pair of its parameters' values.

A case takes real requests, and all the combinations of client, delivery, form and mode would take minutes. A row of a
table is one value, so no row is lost. The rows of a long table are not paired: each runs once, and the other
parameters take turns.
"""

import gc
from collections import Counter, defaultdict
from itertools import combinations
from pathlib import Path

import pytest

LONG_TABLE = 8


def values_in(item):
    """For each parameter of the case, or each table of them, what identifies its value."""
    tables = [mark.args[0] for mark in item.iter_markers("parametrize")]
    tables = [(names,) if isinstance(names, str) else tuple(names) for names in tables]
    tables += [(name,) for name in item.callspec.params if not any(name in names for names in tables)]
    return {names: tuple(id(item.callspec.params[name]) for name in names) for names in tables}


def covering(cases):
    values = {case: values_in(case).items() for case in cases}
    rows = Counter(names for names, _ in set().union(*values.values()))
    uncovered = {
        case: {*own, *combinations([value for value in own if rows[value[0]] < LONG_TABLE], 2)}
        for case, own in values.items()
    }
    used = Counter()
    while any(uncovered.values()):
        best = max(uncovered, key=lambda case: (len(uncovered[case]), -sum(used[value] for value in values[case])))
        used.update(values[best])
        covered = uncovered.pop(best)
        for pairs in uncovered.values():
            pairs -= covered
        yield best


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    cases_by_test = defaultdict(list)
    for item in items:
        if item.path.parent == Path(__file__).parent and hasattr(item, "callspec"):
            cases_by_test[item.function].append(item)
    left_out = {case for cases in cases_by_test.values() for case in set(cases) - set(covering(cases))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True, scope="package")
def _few_garbage_collections():
    """The SDKs' classes are so many objects that walking them takes a good part of these tests' time."""
    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(50_000)
    yield
    gc.set_threshold(*thresholds)
    gc.unfreeze()
