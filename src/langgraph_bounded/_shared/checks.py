"""Checks on the numbers and flags that the public names take. Each returns the value as a plain built-in.

A number may be any real one, such as NumPy's or a `Decimal`, but not a `bool`.
"""

from __future__ import annotations

import math
import numbers
from datetime import timedelta
from decimal import Decimal
from typing import Any


class _NotWhole(TypeError, ValueError):
    """A count was given as a fraction, which is both the wrong kind of number and a wrong value."""


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def whole_number(name: str, value: Any, least: int) -> int:
    """A count of at least `least`. It may be written as a float, as in `1e6`."""
    number = _as_float(name, value, "a whole number")
    problem = f"{name} must be a whole number of at least {least}, not "
    if not isinstance(value, int) and not math.isfinite(number):
        raise ValueError(problem + str(value))
    if value != int(value):
        raise _NotWhole(problem + str(value))
    if value < least:
        raise ValueError(problem + str(value))
    return int(value)


def amount(name: str, value: Any, unit: str = "", *, may_be_zero: bool = True, may_be_infinite: bool = False) -> float:
    """A number that is not negative. `unit` is for the error's message."""
    what = f"number of {unit}" if unit else "number"
    number = _as_float(name, value, f"a {what}")
    if not number >= 0 or (number == 0 and not may_be_zero) or (number == math.inf and not may_be_infinite):
        finite = "" if may_be_infinite else "finite "
        raise ValueError(f"{name} must be a {finite}{what}, {'0 or more' if may_be_zero else 'above 0'}, not {value}")
    return number


def seconds(name: str, value: Any, *, may_be_zero: bool = True, may_be_infinite: bool = False) -> float:
    """An amount of time, given in seconds or as a `timedelta`."""
    if not isinstance(value, timedelta | numbers.Real | Decimal):
        raise TypeError(f"{name} must be a number of seconds or a timedelta, not {type(value).__name__}")
    number = value.total_seconds() if isinstance(value, timedelta) else value
    return amount(name, number, "seconds", may_be_zero=may_be_zero, may_be_infinite=may_be_infinite)


def _as_float(name: str, value: Any, expected: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real | Decimal):
        raise TypeError(f"{name} must be {expected}, not {type(value).__name__}")
    try:
        return float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf
