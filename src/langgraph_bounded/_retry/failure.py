"""The classifier's verdict."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeAlias

from .._shared import checks
from .._shared.callables import is_async


@dataclass(frozen=True)
class Failure:
    """What an error means for the next attempt. It has only plain values, so it can be stored.

    Attributes:
        transient: Whether the same call may succeed later. If not, the error is systemic.
        retry_after: The seconds that the server asked to wait, or `None` if it did not say.
        not_applied: Whether the error proves that the request had no effect. In doubt it is false.
        reason: A short label for logs, such as `"rate_limit"` or `"quota"`. Never the error's text.

    Example:
        ```python
        def my_rule(error):
            return Failure(transient=True, retry_after=5) if isinstance(error, WarmingUp) else None
        ```
    """

    transient: bool
    retry_after: float | None = None
    not_applied: bool = False
    reason: str = "rule"

    def __post_init__(self) -> None:
        checks.flag("transient", self.transient)
        checks.flag("not_applied", self.not_applied)
        if self.retry_after is not None:
            object.__setattr__(
                self, "retry_after", checks.seconds("retry_after", self.retry_after, may_be_infinite=True)
            )
        if not isinstance(self.reason, str):
            raise TypeError(f"reason must be a short label such as 'quota', not {self.reason!r}.")


Rule: TypeAlias = Callable[[Exception], Failure | None]


def checked_rules(rules: Iterable[Rule]) -> tuple[Rule, ...]:
    if not isinstance(rules, Iterable):
        raise TypeError("rules must be a list of functions: write rules=[my_rule].")
    checked = tuple(rules)
    for rule in checked:
        if not callable(rule) or isinstance(rule, type) or is_async(rule):
            raise TypeError(
                f"{rule!r} is not a rule. Pass a plain function from an exception to a Failure or None, "
                "such as: lambda e: Failure(transient=True) if isinstance(e, MyError) else None"
            )
    return checked
