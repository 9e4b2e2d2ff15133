import asyncio
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple


class Label(NamedTuple):
    transient: bool
    not_applied: bool
    retry_after: float | None = None

    def after(self, seconds):
        return self._replace(retry_after=seconds)


# "Safe" means that the error proves that the request had no effect.
TRANSIENT, TRANSIENT_SAFE = Label(True, False), Label(True, True)
SYSTEMIC, SYSTEMIC_SAFE = Label(False, False), Label(False, True)


@dataclass(frozen=True)
class Case:
    """`call` fails. It is given what the context manager from `target` yields, usually a URL."""

    group: str
    name: str
    label: Label
    call: Callable
    target: Callable = nullcontext

    def provoke(self):
        with self.target() as target:
            return error_from(self.call, *([] if target is None else [target]))


def error_from(call, *args):
    try:
        if inspect.iscoroutine(result := call(*args)):
            asyncio.run(result)
    except Exception as error:
        return error
    raise AssertionError("the call did not fail")
