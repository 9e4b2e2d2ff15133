import warnings

import pytest

from langgraph_bounded import classify, is_transient

from .corpus import CASES
from .corpus.case import Label


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_real_error_gets_its_verdict(case):
    error = case.provoke()

    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", DeprecationWarning)
        failure = classify(error)

    verdict = Label(failure.transient, failure.not_applied, failure.retry_after)
    assert verdict == case.label, f"{failure.reason}: {error!r}"
    assert is_transient(error) is case.label.transient
    assert not [warning for warning in warned if warning.category is DeprecationWarning]
