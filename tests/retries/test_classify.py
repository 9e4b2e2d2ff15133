import asyncio
import concurrent.futures
import errno
import json
import pickle
import sqlite3
import subprocess
import sys
from dataclasses import replace
from email.utils import formatdate

import anthropic
import botocore.exceptions
import psycopg
import pytest
import redis
import sqlalchemy
from google.api_core import exceptions as google
from google.auth.exceptions import RefreshError, TransportError
from google.rpc.error_details_pb2 import QuotaFailure, RetryInfo
from langgraph.errors import GraphDrained, GraphInterrupt, NodeCancelledError, ParentCommand
from langgraph.types import Command

import langgraph_bounded as bounded
from langgraph_bounded import Failure, NotApplied, classify, is_transient
from langgraph_bounded._shared import clock as _clock

from .corpus.case import error_from
from .helpers import caused, http_error, post
from .server import refusing

NEVER_RETRIED = [
    GraphInterrupt(),
    GraphDrained(),
    ParentCommand(Command(graph=Command.PARENT)),
    NodeCancelledError("work"),
    asyncio.CancelledError(),
    concurrent.futures.CancelledError(),
    KeyboardInterrupt(),
    bounded.KeyConflict(),
    bounded.OutcomeUnknown(),
    bounded.WriteInProgress(),
    bounded.ResultUnavailable(),
    bounded.LedgerError(),
    bounded.UsageError(),
]


def retry_everything(error):
    return Failure(transient=True, not_applied=True)


def test_an_unknown_error_is_systemic_and_proves_nothing():
    class Strange(Exception):
        pass

    assert classify(Strange("429: connection refused, timed out")) == Failure(False, None, False, "unknown")


@pytest.mark.parametrize(
    ("status", "body", "reason"),
    [
        (429, None, "rate_limit"),
        (429, {"error": {"code": "insufficient_quota"}}, "quota"),
        (429, {"error": {"code": "team_spend_limit_reached"}}, "quota"),
        (400, {"error": {"code": "KMSThrottlingException"}}, "rate_limit"),
        (401, None, "auth"),
        (422, None, "bad_request"),
        (503, None, "overloaded"),
    ],
)
def test_the_reason_is_a_label(status, body, reason):
    assert classify(http_error(status, body=body)).reason == reason


def test_a_verdict_can_be_stored():
    failure = classify(http_error(429, {"Retry-After": "3"}))
    assert pickle.loads(pickle.dumps(failure)) == Failure(True, 3, True, "rate_limit")


@pytest.mark.parametrize("error", NEVER_RETRIED, ids=lambda error: type(error).__name__)
def test_no_rule_cause_wrapper_or_group_gets_control_flow_or_a_refusal_retried(error):
    caused(error, http_error(429, {"Retry-After": "3"}))
    group = BaseExceptionGroup("", [TimeoutError(), error])

    for form in (error, caused(RuntimeError(), error), caused(ConnectionError(), error), group):
        failure = classify(form, [retry_everything])
        assert (failure.transient, failure.not_applied, failure.retry_after) == (False, False, None)


def test_not_applied_is_safe_and_as_transient_as_its_cause():
    assert classify(NotApplied()) == Failure(False, None, True, "not_applied")
    assert classify(caused(NotApplied(), http_error(401))) == Failure(False, None, True, "auth")
    overloaded = http_error(503, {"Retry-After": "4"})
    assert classify(caused(NotApplied(), overloaded)) == Failure(True, 4, True, "overloaded")
    assert not classify(caused(RuntimeError(), NotApplied())).not_applied


def test_a_refusal_behind_a_timeout_proves_nothing():
    with refusing() as url:
        refused = error_from(post, url)
    assert classify(refused).not_applied
    assert not classify(caused(TimeoutError(), refused)).not_applied


def test_a_group_waits_for_its_slowest_member():
    first, second = (http_error(429, {"Retry-After": wait}) for wait in "28")
    group = ExceptionGroup("", [first, ExceptionGroup("", [second, TimeoutError()])])
    assert classify(group) == Failure(True, 8, False, "rate_limit")


@pytest.mark.parametrize(
    ("error", "transient", "not_applied"),
    [
        (OSError(errno.ENETUNREACH, "Network is unreachable"), True, False),
        (OSError(errno.ENOSPC, "No space left on device"), False, False),
        (sqlite3.OperationalError("database is locked"), True, True),
        (psycopg.errors.CannotConnectNow(), True, True),
        (sqlalchemy.exc.DisconnectionError(), True, False),
        (redis.ResponseError("BUSY Redis is busy running a script."), True, True),
        (botocore.exceptions.NoCredentialsError(), False, True),
        (botocore.exceptions.ParamValidationError(report=""), False, True),
        (anthropic.RetryableError(), True, False),
    ],
    ids=repr,
)
def test_errors_that_a_loopback_server_cannot_readily_provoke(error, transient, not_applied):
    failure = classify(error)
    assert (failure.transient, failure.not_applied) == (transient, not_applied)


def test_google_errors_that_arrive_by_grpc():
    wait = RetryInfo(retry_delay={"seconds": 3, "nanos": 50_000_000})
    daily = QuotaFailure(violations=[{"quota_id": "RequestsPerDay"}])

    assert classify(google.ResourceExhausted("", details=[wait])) == Failure(True, 3.05, True, "rate_limit")
    assert classify(google.ResourceExhausted("", details=[daily])).reason == "quota"
    named_like_a_failure = QuotaFailure(violations=[{"quota_id": "InternalRequestsPerMinute"}])
    assert classify(google.ResourceExhausted("", details=[named_like_a_failure])).not_applied
    assert is_transient(google.Aborted(""))
    assert is_transient(TransportError())
    assert is_transient(RefreshError(retryable=True))
    assert not is_transient(RefreshError())
    ran_out = classify(google.RetryError("", google.ResourceExhausted("")))
    assert (ran_out.transient, ran_out.not_applied) == (True, False)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "0"}, 0),
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "9", "x-amz-retry-after": "500"}, 0.5),
        ({"Retry-After": "9", "x-amz-retry-after": "500", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": "9", "retry-after-ms": "soon"}, 9),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"Retry-After": "9" * 500}, sys.float_info.max),
        *(({"Retry-After": text}, None) for text in ("-5", "nan", "inf", "", "soon", "1, 2", "\xb2")),
        ({"Retry-After": "Wed, 99 Oct 99999999999 07:28:00 GMT"}, None),
    ],
)
def test_retry_after(headers, seconds):
    assert classify(http_error(429, headers)) == Failure(True, seconds, True, "rate_limit")


def test_retry_after_as_a_date(monkeypatch):
    monkeypatch.setattr(_clock, "now", lambda: 2e9)
    assert classify(http_error(503, {"Retry-After": formatdate(2e9 + 90, usegmt=True)})).retry_after == 90


class TestRules:
    def test_the_first_rule_with_an_opinion_decides(self):
        mine = Failure(transient=False, reason="mine")
        assert classify(TimeoutError(), [lambda error: None, lambda error: mine, retry_everything]) == mine
        assert classify(TimeoutError(), [lambda error: None]).reason == "timeout"

    def test_a_rule_sees_causes_and_members(self):
        def rule(error):
            return Failure(transient=True) if isinstance(error, KeyError) else None

        assert classify(caused(RuntimeError(), KeyError()), [rule]).transient
        assert classify(ExceptionGroup("", [KeyError(), TimeoutError()]), iter([rule])).transient
        assert not classify(ExceptionGroup("", [KeyError(), ValueError()]), [rule]).transient

    def test_a_rule_can_amend_the_usual_verdict(self):
        error = http_error(429, {"Retry-After": "5"}, {"error": {"code": "insufficient_quota"}})
        failure = classify(error, [lambda error: replace(classify(error), transient=True)])
        assert failure == Failure(True, 5, True, "quota")

    def test_a_lone_rule_is_asked(self):
        assert classify(KeyError(), retry_everything).transient

    @pytest.mark.parametrize("rule", [lambda error: int("secret"), lambda error: True, "no function"])
    def test_a_broken_rule_is_logged_and_skipped(self, rule, logged):
        assert classify(TimeoutError(), [rule]).reason == "timeout"
        [record] = logged("rule_failed")
        assert "secret" not in str(vars(record))

    @pytest.mark.parametrize(
        "fields",
        [{"transient": "yes"}, {"not_applied": 1}, {"retry_after": -1}, {"retry_after": "3"}, {"reason": 4}],
    )
    def test_a_bad_verdict_is_refused(self, fields):
        with pytest.raises((TypeError, ValueError), match=next(iter(fields))):
            Failure(**{"transient": True} | fields)


def test_importing_and_classifying_import_no_sdk():
    program = """
import json, sys
import langgraph.graph
before = set(sys.modules)
from langgraph_bounded import classify, retry_policy
error = RuntimeError()
error.__cause__ = ConnectionRefusedError()
assert classify(error).not_applied and retry_policy().retry_on(error) and not classify(KeyError()).transient
print(json.dumps([sorted(before), sorted(set(sys.modules) - before)]))
"""
    output = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True).stdout
    before, added = ({name.partition(".")[0] for name in names} for names in json.loads(output))

    sdks = {"openai", "anthropic", "botocore", "ollama", "aiohttp", "psycopg", "redis", "sqlalchemy"}
    assert not (before | added) & sdks
    # LangGraph itself may have loaded these.
    assert not added & {"google", "httpx", "httpx2", "requests", "urllib3"}
    assert added - before - sys.stdlib_module_names <= {"langgraph_bounded", "cachetools"}


@pytest.mark.parametrize(
    ("body", "not_applied"),
    [
        ({"message": "Statement timeout"}, False),
        ({"message": "Database returned more than the allowed response size limit"}, False),
        ({"code": "ResponseTooLargeException"}, False),
        ({"message": "timeout must be a number"}, True),
    ],
)
def test_a_400_proves_nothing_if_it_speaks_of_work_that_began(body, not_applied):
    assert classify(http_error(400, body=body)).not_applied is not_applied
