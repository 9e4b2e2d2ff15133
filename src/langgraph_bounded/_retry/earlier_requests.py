"""Signs that a failed request was not the only one of its call, so that its failure proves nothing.

An accepted POST, a 303 and then a refused GET raises the very error of a POST that was never sent.
Only the client's frames in the traceback tell the two apart.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .facts import Facts, dig, module_of, package_of

_AFTER_SEVERAL_REQUESTS = {"*.RetryError", "google.ContinuationInterruptedError"}

# (package, function) in the traceback: whether that function's local variables show earlier work.
_FRAMES: dict[tuple[str, str], Callable[[dict[str, Any]], object]] = {
    ("aiohttp", "_request"): lambda local: local["history"],
    ("botocore", "_send_request"): lambda local: local["attempts"] > 1,
    ("httpx", "_send_handling_redirects"): lambda local: local["history"] or "response" in local,
    ("requests", "resolve_redirects"): lambda local: True,
    ("urllib", "http_error_302"): lambda local: True,
    ("urllib3", "urlopen"): lambda local: dig(local["retries"], "history"),
    # Redis does not undo the first commands of a batch or a script when a later one fails.
    ("redis", "raise_first_error"): lambda local: True,
    ("redis", "execute_command"): lambda local: str(local["args"][0]).upper().startswith(("EVAL", "FCALL")),
    ("redis", "call_with_retry"): lambda local: (
        local["failures"] > 1 and "connect" not in local["do"].__qualname__
    ),
}


def follows_earlier_request(facts: Facts) -> bool:
    try:
        return bool(
            facts.types & _AFTER_SEVERAL_REQUESTS
            or dig(facts.response, "history")
            or dig(facts.error, "history")
            or dig(facts.response, "ResponseMetadata", "RetryAttempts")
            or _stainless_retries(facts)
            or any(
                shows(dict(frame.f_locals))
                for frame in facts.frames
                if (shows := _FRAMES.get((package_of(module_of(frame)), frame.f_code.co_name)))
            )
        )
    except Exception:  # The client is not built as the table expects, which is doubt enough.
        return True


def _stainless_retries(facts: Facts) -> bool:
    """The OpenAI and Anthropic clients number their own retries in a request header."""
    headers = dig(facts.error, "request", "headers")
    return headers is not None and headers.get("x-stainless-retry-count", "0") != "0"
