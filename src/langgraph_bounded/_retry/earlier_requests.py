"""Looks for signs that work was done before the request that failed, whose failure then proves nothing.

An accepted POST, a 303 and then a refused GET raises the very error of a POST that was never sent.
Often only the client's frames in the traceback tell the two apart.
"""

from __future__ import annotations

import dis
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any

from .facts import Facts, dig
from .tables import recognise

_MAX_HANDLED = 200
_EARLIER_ATTEMPT = "_follows_earlier_attempt"
_AFTER_SEVERAL_REQUESTS = {"RetryError", "google.ContinuationInterruptedError"}
# An error that these packages catch is part of the same request, such as the TimeoutError behind a ConnectTimeout.
_TRANSPORTS = sys.stdlib_module_names | {
    "aiohappyeyeballs", "aiohttp", "anyio", "botocore", "httpcore", "httpx", "psycopg", "redis", "requests",
    "urllib3",
}  # fmt: skip
# aiohttp sends these once more, unasked, when the connection drops.
_RESENT_BY_AIOHTTP = ("GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE")
# What retry loops call their counters, and the most that each can be in a first attempt.
_COUNTERS = {
    "num_retries": 0, "retries_taken": 0, "retry_count": 0, "retry_num": 0, "attempt": 0,
    "attempts": 1, "attempt_number": 1, "current_attempt": 1,
}  # fmt: skip
# These drivers run a batch as separate statements, and do not undo the first ones when a later one fails.
_DRIVERS_WITH_PARTIAL_BATCHES = ("sqlite3", "pymysql", "MySQLdb", "psycopg2")
# In SQLite, `commit()` or COMMIT that fails leaves its work for the next commit to apply. OR FAIL keeps earlier rows.
_SQL_THAT_LEAVES_WORK = re.compile(r"\A\s*(commit|end)(\s+transaction)?[\s;]*\Z|\bor\s+fail\b", re.IGNORECASE)


def _aiohttp_resent(local: dict[str, Any]) -> bool:
    """aiohttp clears this flag when it sends a request again."""
    return (
        local.get("retry_persistent_connection") is False
        and local["method"] in _RESENT_BY_AIOHTTP
        and bool(local["self"]._retry_connection)
    )


def mark_earlier_attempt(error: BaseException) -> None:
    """Say on the last error of a retry loop that an earlier attempt may have taken effect."""
    vars(error)[_EARLIER_ATTEMPT] = True


# For a package and one of its functions, or `*` for any: whether the function's local variables show earlier work.
_FRAMES: dict[tuple[str, str], Callable[[dict[str, Any]], object]] = {
    ("aiohttp", "_request"): lambda local: local.get("history") or _aiohttp_resent(local),
    ("azure", "send"): lambda local: (
        dig(local, "request", "context", "retry_count") or dig(local, "redirect_settings", "history")
    ),
    # Over aiohttp, google-genai opens a stream a second time if the connection drops, and keeps no trace of it.
    ("google", "_async_request_once"): lambda local: (
        local["stream"] and "session" in local and not local["self"]._http_options.retry_options
    ),
    ("httplib2", "_conn_request"): lambda local: local["i"] > 1 or local["seen_bad_status_line"],
    ("httplib2", "_request"): lambda local: "response" in local,
    ("httpx", "_send_handling_redirects"): lambda local: local["history"] or dig(local, "response", "is_redirect"),
    ("pymongo", "run"): lambda local: dig(local, "self", "_retrying"),
    ("requests", "resolve_redirects"): lambda local: True,
    ("slack_sdk", "*"): lambda local: dig(local, "retry_state", "current_attempt"),
    # A failed read says nothing of the write. After a commit, the ORM reads a row again when an attribute is used.
    ("sqlalchemy", "_execute_internal"): lambda local: dig(local, "statement", "is_select"),
    ("sqlalchemy", "_load_expired"): lambda local: True,
    ("sqlalchemy", "refresh"): lambda local: True,
    ("tenacity", "iter"): lambda local: local["retry_state"].attempt_number > 1,
    ("urllib", "http_error_302"): lambda local: True,
    ("urllib3", "urlopen"): lambda local: dig(local["retries"], "history"),
    ("xmlrpc", "request"): lambda local: local.get("i"),
    # Redis does not undo the first commands of a batch or a script when a later one fails.
    ("redis", "raise_first_error"): lambda local: True,
    ("redis", "_execute_pipeline"): lambda local: True,
    ("redis", "execute_command"): lambda local: str(local["args"][0]).upper().startswith(("EVAL", "FCALL")),
    ("redis", "call_with_retry"): lambda local: (
        local["failures"] and local["self"].get_retries() and "connect" not in local["do"].__qualname__
    ),
}


def follows_earlier_request(chain: list[Facts]) -> bool:
    """Whether anything in an error and its causes speaks of a request before the one that failed."""
    try:
        return any(map(_shows_earlier_request, chain)) or _follows_possible_effect(chain)
    except Exception:  # The client is not built as the table expects, which is doubt enough.
        return True


def _shows_earlier_request(facts: Facts) -> bool:
    return bool(
        facts.types & _AFTER_SEVERAL_REQUESTS
        or dig(facts.error, _EARLIER_ATTEMPT)
        or dig(facts.error, "history")
        or dig(facts.response, "history")
        or dig(facts.response, "raw", "retries", "history")
        or dig(facts.response, "ResponseMetadata", "RetryAttempts")
        # The OpenAI and Anthropic clients number their own retries in a request header.
        or (dig(facts.error, "request", "headers") or {}).get("x-stainless-retry-count", "0") != "0"
        or _may_be_resent_without_trace(facts)
        or any(map(_frame_shows_earlier_work, facts.packages, facts.frames))
        # The first frame is the one that caught the error. If it counts attempts, it is asking about this one.
        or any(map(_counts_a_later_attempt, facts.packages[1:], facts.frames[1:]))
        or _may_have_left_rows(facts)
    )


def _frame_shows_earlier_work(package: str, frame: FrameType) -> bool:
    shows = _FRAMES.get((package, frame.f_code.co_name)) or _FRAMES.get((package, "*"))
    return bool(shows and shows(dict(frame.f_locals)))


def _counts_a_later_attempt(package: str, frame: FrameType) -> bool:
    """Whether this is a retry loop, of any client, that is past its first attempt."""
    # Inside a guarded write, `retry_policy` lets LangGraph repeat only what had no effect.
    if package == "langgraph" or _COUNTERS.keys().isdisjoint(frame.f_code.co_varnames):
        return False
    local = frame.f_locals
    return any(type(count := local.get(name)) is int and count > first for name, first in _COUNTERS.items())


def _may_be_resent_without_trace(facts: Facts) -> bool:
    """Whether this is a server's answer, from a client that resends by default and does not note it in the answer."""
    if "slack_sdk.SlackApiError" in facts.types:
        return bool(dig(facts.response, "_client", "retry_handlers"))
    if "aiohttp.ClientResponseError" in facts.types:
        is_in_view = any(frame.f_code.co_qualname == "ClientSession._request" for frame in facts.frames)
        return dig(facts.error, "request_info", "method") in _RESENT_BY_AIOHTTP and not is_in_view
    if "azure.HttpResponseError" in facts.types:
        # Azure's generated clients raise it while they hold the pipeline's response, which lists earlier attempts.
        contexts = [dig(frame.f_locals.get("pipeline_response"), "context") for frame in facts.frames]
        return not any(context is not None and not context.get("history") for context in contexts)
    return False


def _may_have_left_rows(facts: Facts) -> bool:
    """Whether a database call failed that can leave part of its work behind. The error does not say which call."""
    if dig(facts.error, "operation_name") == "BatchExecuteStatement":  # This is the RDS Data API's `executemany`.
        return "databaseerrorexception" in facts.codes or "badrequestexception" in facts.codes
    driver = type(facts.error).__module__.partition(".")[0]
    if driver not in _DRIVERS_WITH_PARTIAL_BATCHES:
        return False
    return any(
        word in ("executemany", "executescript") or (driver == "sqlite3" and _SQL_THAT_LEAVES_WORK.search(word))
        for word in _words_of_calls(facts.error.__traceback__)
    )


def _words_of_calls(traceback: TracebackType | None) -> Iterator[str]:
    """The method names and the texts in each expression that raised. A function written in C has no frame to read."""
    while traceback:
        frame = traceback.tb_frame
        instructions = [i for i in dis.get_instructions(frame.f_code) if i.offset <= traceback.tb_lasti]
        start, end = _span(instructions[-1])
        variables = frame.f_globals | dict(frame.f_locals)
        for instruction in instructions:
            if instruction.opname.startswith("LOAD_") and start <= _span(instruction)[1] <= end:
                is_variable = not instruction.opname.startswith(("LOAD_CONST", "LOAD_ATTR", "LOAD_METHOD"))
                # From Python 3.13, one instruction may load two variables.
                loaded = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
                values = map(variables.get, loaded) if is_variable else loaded
                yield from (value for value in values if isinstance(value, str))
        traceback = traceback.tb_next


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column at which the instruction's source text starts, and those at which it ends."""
    line, end_line, column, end_column = (number or 0 for number in instruction.positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)


def _follows_possible_effect(chain: list[Facts]) -> bool:
    """Whether the request was sent while handling a failure that may have taken effect, such as a timeout."""
    seen = {id(facts.error) for facts in chain}
    for facts in chain:
        while (error := facts.error.__context__) is not None and id(error) not in seen:
            seen.add(id(error))
            facts = Facts(error)
            known = recognise(facts) if _TRANSPORTS.isdisjoint(facts.packages[:1]) else None
            if (known and not known.proves_not_applied(facts)) or len(seen) > len(chain) + _MAX_HANDLED:
                return True
    return False
