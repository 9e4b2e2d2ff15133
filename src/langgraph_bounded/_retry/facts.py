"""Reads facts off one exception, by name and shape, so that no SDK is imported. It judges nothing."""

from __future__ import annotations

import errno
import json
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from functools import cached_property
from traceback import walk_tb
from typing import Any

from .._shared import clock

_MAX_TEXT = 64_000
_FORKS = {"httpx2": "httpx", "httpcore2": "httpcore", "psycopg2": "psycopg"}
_CODE_FIELDS = ("code", "type", "error_code", "status", "reason")
_ERRNO_NAMES = {**errno.errorcode, socket.EAI_AGAIN: "EAI_AGAIN"}
# How LangChain's chat models name the provider's code in a bare ValueError.
_CODE_IN_TEXT = re.compile(r"(?:received aws exception |responseerror\(code='|(?=\w+: ))(\w+)")
# These carry the server's status with no response beside it.
_STATUS_WITHOUT_RESPONSE = {
    "aiohttp.ClientResponseError",
    "google.APIError",
    "google.GoogleAPICallError",
    "ollama.ResponseError",
    "urllib.HTTPError",
}
# Elsewhere a `status` could be anything, such as an exit code. Beside one of these attributes, it is HTTP's.
_HTTP_ATTRIBUTES = ("uri", "url", "headers")
# gRPC's codes, as the HTTP statuses that gRPC itself maps them to.
_GRPC_STATUSES = {
    "INVALID_ARGUMENT": 400, "FAILED_PRECONDITION": 400, "OUT_OF_RANGE": 400, "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403, "NOT_FOUND": 404, "ALREADY_EXISTS": 409, "ABORTED": 409, "RESOURCE_EXHAUSTED": 429,
    "CANCELLED": 499, "UNKNOWN": 500, "INTERNAL": 500, "UNIMPLEMENTED": 501, "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}  # fmt: skip
# Where wrappers keep the error that they stand for.
_CAUSE_PATHS = (
    ("__cause__",), ("orig",), ("reason",), ("cause",), ("inner_exception",), ("original_exception",), ("args", 0),
)  # fmt: skip
# These translate an error inside an `except` block, without `from`.
_TRANSLATING_PACKAGES = {"botocore", "ollama", "redis", "requests", "urllib3"}


def dig(value: object, *path: str | int) -> Any:
    """Follow attributes, keys and indexes. `None` where one is missing or raises."""
    try:
        for step in path:
            if isinstance(value, dict):
                value = value.get(step)
            elif isinstance(step, int):
                value = value[step] if isinstance(value, list | tuple) else None
            else:
                value = getattr(value, step, None)
    except Exception:
        return None
    return value


def is_mcp_error(result: object) -> bool:
    """Whether this is the result with which an MCP client reports that a tool failed."""
    return type(result).__name__ == "CallToolResult" and bool(dig(result, "is_error") or dig(result, "isError"))


def _package_of(name: object) -> str:
    package = str(name).partition(".")[0]
    return _FORKS.get(package, package)


def _first_status(*candidates: object) -> int | None:
    for value in candidates:
        if isinstance(value, str) and re.fullmatch("[0-9]{3}", value):
            value = int(value)
        if isinstance(value, int) and 100 <= value <= 599:
            return int(value)
    return None


class Facts:
    """One exception, apart from its causes.

    Attributes:
        types: The class and its bases, each as `package.Name` and as `Name`.
        frames: From where the error was caught to where it was raised.
        functions: The full name of each frame's function.
        packages: The package of each frame.
    """

    def __init__(self, error: BaseException) -> None:
        self.error, self.response = error, dig(error, "response")
        classes = type(error).__mro__
        self.types = {name for c in classes for name in (c.__name__, f"{_package_of(c.__module__)}.{c.__name__}")}
        self.frames = [frame for frame, _ in walk_tb(dig(error, "__traceback__"))]
        self.functions = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}" for frame in self.frames]
        self.packages = [_package_of(function) for function in self.functions]
        self._raised_in = self.packages[-1] if self.packages else ""
        # LangChain's chat models pass some of a provider's errors on as a ValueError.
        self._is_relayed = type(error) is ValueError and self._raised_in in ("langchain_openai", "langchain_aws")

    @cached_property
    def _code(self) -> object:
        if "grpc.RpcError" in self.types:
            with suppress(Exception):
                return dig(self.error, "code")().name
        # In aiohttp it is an old name for the status, and reading it raises a DeprecationWarning.
        return None if "aiohttp.ClientResponseError" in self.types else dig(self.error, "code")

    @cached_property
    def wire_status(self) -> int | None:
        """The status that a server is known to have answered with: 200 for an error in mid-stream."""
        if self.response is not None:
            return _first_status(
                dig(self.response, "status_code"),
                dig(self.response, "status"),
                dig(self.response, "ResponseMetadata", "HTTPStatusCode"),
            )
        return self._own_status if self.types & _STATUS_WITHOUT_RESPONSE else None

    @cached_property
    def _own_status(self) -> int | None:
        """The status that the error itself names. Its SDK may have made it up, or have sent the request twice."""
        error = self.error
        candidates = [dig(error, name) for name in ("status_code", "http_status", "http_status_code")]
        if self.types & _STATUS_WITHOUT_RESPONSE:
            candidates += dig(error, "status"), self._code
        elif "grpc.RpcError" in self.types:
            candidates.append(_GRPC_STATUSES.get(str(self._code)))
        elif any(dig(error, name) is not None for name in _HTTP_ATTRIBUTES):
            candidates += dig(error, "status"), dig(error, "errcode")
        return _first_status(*candidates)

    @cached_property
    def status(self) -> int | None:
        """The error's HTTP status, which in mid-stream is the one named in the body."""
        for status in (self.wire_status, self._own_status, _first_status(dig(self.body, "code"))):
            if status is not None and status >= 300:
                return status
        return None

    @cached_property
    def headers(self) -> dict[str, str]:
        for headers in (
            dig(self.response, "headers"),
            dig(self.response, "ResponseMetadata", "HTTPHeaders"),
            dig(self.error, "headers"),
        ):
            with suppress(Exception):
                return {name.lower(): str(value).strip() for name, value in headers.items()}
        return {}

    @cached_property
    def body(self) -> Any:
        """The error object in the server's reply."""
        if self._is_relayed:
            return dig(self.error, "args", 0)
        bodies = [dig(self.error, name) for name in ("body", "json_body", "details")]
        if "slack_sdk.SlackApiError" in self.types:
            bodies.append(dig(self.response, "data"))
        for body in (*bodies, dig(self.response, "Error")):
            if isinstance(body, dict):
                break
        else:
            body = self._downloaded_json()
        inner = dig(body, "error")
        return inner if isinstance(inner, dict) else body

    def _downloaded_json(self) -> Any:
        # The public `.content` of a streamed response would read from the network, and could hang.
        content = dig(self.response, "_content")
        if isinstance(content, bytes) and len(content) <= _MAX_TEXT:
            with suppress(ValueError, RecursionError):
                parsed = json.loads(content)
                return dig(parsed, 0) or parsed
        return None

    @cached_property
    def details(self) -> list[Any]:
        """Google's typed details: `RetryInfo`, `QuotaFailure` and so on, as dicts or as protobuf messages."""
        candidates = (dig(self.body, "details"), dig(self.error, "details"))
        return next((details for details in candidates if isinstance(details, list)), [])

    @cached_property
    def text(self) -> str:
        """The error's message, then the server's, in lower case."""
        parts = []
        for source in (self.error, dig(self.body, "message"), dig(self.body, "error")):
            with suppress(Exception):
                parts.append("" if source is None else str(source)[:_MAX_TEXT])
        return "\n".join(parts).lower()

    @cached_property
    def codes(self) -> set[str]:
        """Every machine-readable label, in lower case. Those that we derive have a prefix, as in `sqlstate:40001`."""
        return {code.lower() for code in self._codes() if isinstance(code, str)}

    def _codes(self) -> Iterator[object]:
        for field in _CODE_FIELDS:
            yield self._code if field == "code" else dig(self.error, field)
            yield dig(self.body, field)
        yield dig(self.body, "Code")
        yield dig(self.body, "details", "error_code")
        if isinstance(word := dig(self.body, "error"), str) and word.isidentifier():  # Else it is a message.
            yield word
        if self._is_relayed and (named := _CODE_IN_TEXT.match(self.text)):
            yield named[1]
        for detail in self.details:
            with suppress(Exception):
                for violation in dig(detail, "violations"):
                    if "PerDay" in str(dig(violation, "quotaId") or dig(violation, "quota_id")):
                        yield "quota:per-day"
        for name in ("x-should-retry", "stripe-should-retry", "x-ratelimit-remaining"):
            yield f"{name}:{self.headers.get(name)}"
        if self.retry_after is not None:
            yield "retry-after:given"
        for name in ("is_retryable", "retryable", "smtp_code", "sqlite_errorname"):
            if isinstance(label := dig(self.error, name), str | int):
                yield f"{name}:{label}"
        state = dig(self.error, "sqlstate") or dig(self.error, "pgcode")
        yield f"sqlstate:{state if isinstance(state, str) else None}"
        if self.types & {"mcp.McpError", "mcp.MCPError"}:
            yield f"mcp:{dig(self.error, 'error', 'code')}"
        if self.types & {"pymysql.MySQLError", "MySQLdb.MySQLError"}:
            yield f"mysql:{dig(self.error, 'args', 0)}"
        # An SSLError's `errno` is OpenSSL's, not the system's.
        if isinstance(number := dig(self.error, "errno"), int) and "ssl.SSLError" not in self.types:
            yield f"errno:{_ERRNO_NAMES.get(number)}"

    @cached_property
    def retry_after(self) -> float | None:
        """The seconds that the server asked to wait, by the most precise hint that makes sense."""
        return next((seconds for seconds in self._waits() if seconds is not None), None)

    def _waits(self) -> Iterator[float | None]:
        yield _seconds(self.headers.get("retry-after-ms"), per_second=1000)
        yield _seconds(self.headers.get("x-amz-retry-after"), per_second=1000)
        yield _seconds(self.headers.get("retry-after"))
        for detail in self.details:
            if isinstance(delay := dig(detail, "retryDelay"), str):
                yield _seconds(delay.removesuffix("s"))
            if isinstance(whole := dig(detail, "retry_delay", "seconds"), int):
                yield _seconds(f"{whole}.{dig(detail, 'retry_delay', 'nanos')!s:0>9}")
        for name in ("retry_after", "retry_after_seconds"):
            if type(seconds := dig(self.error, name)) in (int, float):
                yield _seconds(str(seconds))

    @cached_property
    def cause(self) -> BaseException | None:
        """The error that this one stands for. Never one that was merely being handled at the time."""
        for path in _CAUSE_PATHS:
            if isinstance(inner := dig(self.error, *path), BaseException):
                return inner
        context: BaseException | None = dig(self.error, "__context__")
        caught_in = dig(context, "__traceback__", "tb_frame")
        if self._raised_in in _TRANSLATING_PACKAGES and caught_in is self.frames[-1]:
            return context
        return None


def _seconds(text: str | None, per_second: int = 1) -> float | None:
    """Read a wait that is given as a number, or as the date at which it ends."""
    if text is None or "inf" in text.lower():
        return None
    with suppress(ValueError):
        return min(float(text) / per_second, sys.float_info.max) if float(text) >= 0 else None
    with suppress(Exception):  # Malformed dates raise several kinds of error, by Python version.
        when = parsedate_to_datetime(text)
        return max(0.0, when.replace(tzinfo=when.tzinfo or UTC).timestamp() - clock.now())
    return None
