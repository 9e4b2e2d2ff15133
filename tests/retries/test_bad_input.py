"""However odd an exception is, `classify` ends and does not raise."""

from unittest.mock import MagicMock

import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_bounded import Failure, classify

from .corpus.case import error_from
from .helpers import caused, http_error
from .server import reply, serving

ATTRIBUTES = [
    "status_code", "status", "code", "type", "response", "request", "headers", "body", "details", "reason",
    "orig", "cause", "errno", "sqlstate", "is_retryable", "history",
]  # fmt: skip


def explode(*args):
    raise RuntimeError("do not touch")


def chain(length, root, link="__cause__"):
    for _ in range(length):
        wrapper = RuntimeError()
        setattr(wrapper, link, root)
        root = wrapper
    return root


@pytest.mark.parametrize("link", ["__cause__", "__context__", "orig", "reason"])
def test_a_cycle(link):
    first, second = ConnectionError(), ConnectionRefusedError()
    setattr(first, link, second)
    setattr(second, link, first)
    assert classify(first).transient
    assert classify(second).transient


def test_a_long_chain_is_followed_and_an_endless_one_is_left():
    class Endless(Exception):
        orig = property(lambda self: Endless())

    assert classify(chain(1_200, TimeoutError())).transient
    assert classify(chain(50_000, TimeoutError())).reason == "unknown"
    assert classify(Endless()).reason == "unknown"


def test_a_context_too_long_to_check_is_doubt():
    refused = ConnectionRefusedError()
    refused.__context__ = chain(5_000, TimeoutError(), "__context__")
    assert classify(refused) == Failure(True, None, False, "connect_failed")


@pytest.mark.parametrize("width", [1, 2])
def test_deeply_nested_groups(width):
    group = TimeoutError()
    for _ in range(3_000 if width == 1 else 60):
        group = ExceptionGroup("", [group] * width)
    assert not classify(group).transient


def test_a_group_that_is_its_members_cause():
    member = RuntimeError()
    assert not classify(caused(member, ExceptionGroup("", [member]))).transient


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_a_property_that_raises_does_not_hide_the_type(name):
    hostile = type("Hostile", (ConnectionResetError,), {name: property(explode)})
    assert classify(hostile()).reason == "connection_lost"


@pytest.mark.parametrize("name", ["__str__", "__repr__", "__bool__", "__eq__", "__hash__", "__getattr__"])
def test_a_method_that_raises_does_not_hide_the_cause(name):
    hostile = type("Hostile", (Exception,), {name: explode, "status_code": None})
    assert classify(caused(hostile(), http_error(429))).reason == "rate_limit"


@pytest.mark.parametrize("value", [None, "text", 3, ValueError, MagicMock()], ids=type)
def test_what_is_no_exception_is_not_retried(value):
    assert not classify(value).transient


@pytest.mark.parametrize("body", [b"[" * 50_000, b"\xff\xfe", b"[]", b"null", b'{"error": {"details": [1]}}'])
def test_an_odd_body_leaves_the_status_to_decide(body):
    assert classify(http_error(429, body=body)).reason == "rate_limit"


def test_the_body_of_a_streamed_response_is_left_unread():
    with serving(reply(503, b"body")) as url:
        error = error_from(lambda: requests.get(url, stream=True).raise_for_status())
        assert classify(error).transient
        assert error.response.raw.read() == b"body"


KEYS = st.sampled_from([*ATTRIBUTES, "error", "Error", "retry-after", "retryDelay", "violations"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.binary(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from(ATTRIBUTES), VALUES, max_size=5))
def test_junk_in_any_attribute_does_not_hide_a_status(attributes):
    error = Exception()
    vars(error).update(attributes, response=MagicMock(status_code=500, headers=attributes.get("headers")))
    failure = classify(error)
    assert (failure.transient, failure.not_applied) == (True, False)
