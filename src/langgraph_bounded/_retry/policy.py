"""LangGraph's own `RetryPolicy`, with the classifier as its predicate."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from langgraph.types import RetryPolicy

from .._langgraph.retries import failed_attempt
from .classifier import classify
from .failure import Rule, checked_rules
from .loop import checked_backoff, log_failure, may_repeat_a_write


def retry_policy(*, rules: Iterable[Rule] = (), **kwargs: Any) -> RetryPolicy:
    """A `RetryPolicy` that retries only what is transient, for `add_node(..., retry_policy=...)`.

    LangGraph does the waiting, so a `Retry-After` is not honoured. For that, use `retrying`. In a graph that
    a guarded write calls, it repeats only what would release the record.

    Args:
        rules: Your own rules, asked first. See `classify`.
        **kwargs: The fields of `RetryPolicy` but `retry_on`: `max_attempts`, `initial_interval`,
            `backoff_factor`, `max_interval` and `jitter`.

    Returns:
        The policy.

    Example:
        ```python
        builder.add_node("call_model", call_model, retry_policy=retry_policy(max_attempts=4))
        ```
    """
    if "retry_on" in kwargs:
        raise TypeError("retry_policy() sets retry_on itself. To change what is retried, pass rules=[...].")
    own_rules = checked_rules(rules)

    def retry_on(error: Exception) -> bool:
        failure = classify(error, own_rules)
        if not failure.transient:
            return False
        node, attempt = failed_attempt(error)
        is_last = attempt is not None and attempt >= policy.max_attempts
        is_unsafe = may_repeat_a_write(error)
        obstacle = "max_attempts" if is_last else "may_have_applied" if is_unsafe else None
        log_failure(node, error, failure, attempt, obstacle)
        return not is_unsafe

    policy = checked_backoff(RetryPolicy(**kwargs, retry_on=retry_on))
    return policy
