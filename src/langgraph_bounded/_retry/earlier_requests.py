"""Signs that a failed request was not the only one of its call, so that its failure proves nothing.

An accepted POST, a 303 and then a refused GET raises the very error of a POST that was never sent.
Often only the client's frames in the traceback tell the two apart.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .facts import Facts, dig, module_of, package_of
from .tables import row_for

_MAX_HANDLED = 200
_AFTER_SEVERAL_REQUESTS = {"*.RetryError", "google.ContinuationInterruptedError"}
# What these catch is a step of the same request, such as the TimeoutError behind a ConnectTimeout.
_TRANSPORTS = sys.stdlib_module_names | {
    "aiohappyeyeballs", "aiohttp", "anyio", "botocore", "httpcore", "httpx", "psycopg", "redis", "requests",
    "urllib3",
}  # fmt: skip


def _aiohttp_resent(local: dict[str, Any]) -> bool:
    """aiohttp sends a PUT or a DELETE once more when the connection drops, and then clears this flag."""
    return (
        local.get("retry_persistent_connection") is False
        and local["method"] in ("PUT", "DELETE")
        and bool(local["self"]._retry_connection)
    )


def _tenacity_repeated(local: dict[str, Any]) -> object:
    """Our own loop knows how its earlier attempts ended. Any other, such as Google's, is doubted."""
    return getattr(local["self"].stop, "may_have_applied", local["retry_state"].attempt_number > 1)


# (package, function) in the traceback: whether that function's local variables show earlier work.
_FRAMES: dict[tuple[str, str], Callable[[dict[str, Any]], object]] = {
    ("aiohttp", "_request"): lambda local: local.get("history") or _aiohttp_resent(local),
    ("botocore", "_send_request"): lambda local: local["attempts"] > 1,
    ("httpx", "_send_handling_redirects"): lambda local: local["history"] or dig(local, "response", "is_redirect"),
    ("requests", "resolve_redirects"): lambda local: True,
    ("tenacity", "iter"): _tenacity_repeated,
    ("urllib", "http_error_302"): lambda local: True,
    ("urllib3", "urlopen"): lambda local: dig(local["retries"], "history"),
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
        return any(map(_shows_earlier_request, chain)) or _follows_open_question(chain)
    except Exception:  # The client is not built as the table expects, which is doubt enough.
        return True


def _shows_earlier_request(facts: Facts) -> bool:
    return bool(
        facts.types & _AFTER_SEVERAL_REQUESTS
        or dig(facts.error, "history")
        or dig(facts.response, "history")
        or dig(facts.response, "raw", "retries", "history")
        or dig(facts.response, "ResponseMetadata", "RetryAttempts")
        or _stainless_retries(facts)
        or any(
            shows(dict(frame.f_locals))
            for frame in facts.frames
            if (shows := _FRAMES.get((package_of(module_of(frame)), frame.f_code.co_name)))
        )
    )


def _stainless_retries(facts: Facts) -> bool:
    """The OpenAI and Anthropic clients number their own retries in a request header."""
    headers = dig(facts.error, "request", "headers")
    return headers is not None and headers.get("x-stainless-retry-count", "0") != "0"


def _follows_open_question(chain: list[Facts]) -> bool:
    """Whether the request was sent while handling a failure that may have taken effect, such as a timeout."""
    seen = {id(facts.error) for facts in chain}
    waiting = [facts.error.__context__ for facts in chain]
    for _ in range(len(chain) + _MAX_HANDLED):
        if not waiting:
            return False
        if (error := waiting.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        facts = Facts(error)
        row = None if facts.caught_in in _TRANSPORTS else row_for(facts)
        if row and not row.proves_not_applied(facts):
            return True
        waiting.append(error.__context__)
    return True
