"""Checks on the arguments that the public names share."""

from __future__ import annotations


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")


def check_number(name: str, value: object, *, at_least: float) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not value >= at_least:  # Also true of NaN.
        raise ValueError(f"{name} must be at least {at_least}, not {value!r}.")


def check_backoff(
    max_attempts: int, initial_interval: float, backoff_factor: float, max_interval: float, jitter: bool
) -> None:
    if not isinstance(max_attempts, int):
        raise TypeError(f"max_attempts must be a whole number, the first included, not {max_attempts!r}.")
    check_number("max_attempts", max_attempts, at_least=1)
    check_number("initial_interval", initial_interval, at_least=0)
    check_number("backoff_factor", backoff_factor, at_least=0)
    check_number("max_interval", max_interval, at_least=0)
    check_flag("jitter", jitter)
