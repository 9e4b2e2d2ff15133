import warnings

import pytest

from langgraph_bounded import classify, is_transient

from .corpus import CASES
from .corpus.case import Label

LABELS = {case.name: case.label for case in CASES}
# The benchmark runs them all. Here, an async client gets every third of the answers on which its sync twin agrees.
TWINS = [
    name for name, label in LABELS.items() if " async:" in name and LABELS.get(name.replace(" async:", ":")) == label
]
LEFT_OUT = {*TWINS} - {*TWINS[::3]}


@pytest.mark.parametrize("case", [case for case in CASES if case.name not in LEFT_OUT], ids=lambda case: case.name)
def test_a_real_error_gets_its_verdict(case):
    error = case.provoke()

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", DeprecationWarning)
        failure = classify(error)

    verdict = Label(failure.transient, failure.not_applied, failure.retry_after)
    assert verdict == case.label, f"{failure.reason}: {error!r}"
    assert is_transient(error) is case.label.transient
    assert not [warning for warning in warned if warning.category is DeprecationWarning]
