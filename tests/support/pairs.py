"""Runs a test on pairs of its parameters' values, where all their combinations would take too long."""

import inspect
from collections import Counter
from itertools import combinations, product

import pytest

LONG_TABLE = 10


def in_pairs(test=None, /, **fixtures):
    """Put it above a test's `parametrize` marks. Each row of one mark then meets each row of another at least once.

    The `mode` fixture counts as such a mark, and so does each fixture that is named here with its values. A table of
    `LONG_TABLE` rows or more is not paired: each row runs once, and the other parameters take turns.
    """
    if test is None:
        return lambda test: in_pairs(test, **fixtures)
    if "mode" in inspect.signature(test).parameters:
        fixtures = {"mode": ["sync", "async"]} | fixtures
    marks = getattr(test, "pytestmark", [])
    test.pytestmark = [mark for mark in marks if mark.name != "parametrize"]
    tables = [_table(name, values) for name, values in fixtures.items()]
    tables += [_table(*mark.args, **mark.kwargs) for mark in marks if mark.name == "parametrize"]

    cases = []
    for indexes in _covering([len(rows) for _, rows in tables]):
        chosen = [rows[index] for (_, rows), index in zip(tables, indexes, strict=True)]
        values, row_marks = ([item for row in chosen for item in getattr(row, part)] for part in ("values", "marks"))
        cases.append(pytest.param(*values, marks=row_marks, id="-".join(row.id for row in chosen)))
    return pytest.mark.parametrize([name for names, _ in tables for name in names], cases, indirect=[*fixtures])(test)


def _table(names, rows, ids=None):
    """The names, and each row as a `pytest.param` with an id."""
    names, rows = [names] if isinstance(names, str) else names, list(rows)
    ids = [ids(row) for row in rows] if callable(ids) else list(ids or [None] * len(rows))
    params = []
    for index, (row, given_id) in enumerate(zip(rows, ids, strict=True)):
        if not isinstance(row, type(pytest.param())):
            row = pytest.param(*(row if len(names) > 1 else [row]))
        first = row.values[0]
        plain_id = first if isinstance(first, str | int) else getattr(first, "__name__", f"{names[0]}{index}")
        params.append(pytest.param(*row.values, marks=row.marks, id=str(row.id or given_id or plain_id)))
    return names, params


def _covering(sizes):
    """Cases, as an index into each table. Each is the one that covers most of what is left, by the least used rows."""
    uncovered, used = {}, Counter()
    for case in product(*map(range, sizes)):
        rows = list(enumerate(case))
        uncovered[case] = {*rows, *combinations([row for row in rows if sizes[row[0]] < LONG_TABLE], 2)}
    while uncovered:
        best = max(uncovered, key=lambda case: (len(uncovered[case]), -sum(used[row] for row in enumerate(case))))
        used.update(enumerate(best))
        covered = uncovered[best]
        uncovered = {case: rest for case, pairs in uncovered.items() if (rest := pairs - covered)}
        yield best
