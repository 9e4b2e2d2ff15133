"""LangGraph's own `RetryPolicy`, with the classifier as its predicate."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from langgraph.types import RetryPolicy

from .arguments import check_backoff
from .classify import classify
from .failure import Rule, checked_rules
from .loop import log_failure


def retry_policy(*, rules: Iterable[Rule] = (), **kwargs: Any) -> RetryPolicy:
    """A `RetryPolicy` that retries only what is transient, for `add_node(..., retry_policy=...)`.

    LangGraph does the waiting, so a `Retry-After` is not honoured. For that, use `retrying`.

    Args:
        rules: Your own rules, asked first. See `classify`.
        **kwargs: The fields of `RetryPolicy` but `retry_on`: `max_attempts`, `initial_interval`,
            `backoff_factor`, `max_interval` and `jitter`.

    Returns:
        The policy.
    """
    if "retry_on" in kwargs:
        raise TypeError("retry_policy() sets retry_on itself. To change what is retried, pass rules=[...].")
    own_rules = checked_rules(rules)

    def retry_on(error: Exception) -> bool:
        failure = classify(error, own_rules)
        if failure.transient:
            node, attempt = failed_attempt(error)
            is_last = attempt is not None and attempt >= policy.max_attempts
            log_failure(node, error, failure, attempt, "max_attempts" if is_last else None)
        return failure.transient

    policy = RetryPolicy(**kwargs, retry_on=retry_on)
    check_backoff(
        policy.max_attempts,
        policy.initial_interval,
        policy.backoff_factor,
        policy.max_interval,
        policy.jitter,
    )
    return policy


def failed_attempt(error: BaseException) -> tuple[str | None, int | None]:
    """The node and the attempt that a `retry_on` predicate is asked about, if LangGraph is asking.

    LangGraph passes only the error, but its retry loop is the frame that caught it.
    """
    frame = error.__traceback__ and error.__traceback__.tb_frame
    if frame and frame.f_globals.get("__name__") == "langgraph.pregel._retry":
        task, earlier = frame.f_locals.get("task"), frame.f_locals.get("attempts")
        if isinstance(earlier, int):
            return getattr(task, "name", None), earlier + 1
    return None, None
