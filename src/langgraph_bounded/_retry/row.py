"""One row of the classifier's tables, and how it matches."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from functools import cache

from .facts import Facts, module_of

# A timeout, a conflict, a failed dependency and a client that hung up may each follow real work.
_REJECTIONS = frozenset(range(400, 500)) - {408, 409, 424, 499}


@cache
def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


@cache
def _lower_words(text: str) -> frozenset[str]:
    return _words(text.lower())


class Effect(Enum):
    """What a row says of `not_applied`."""

    UNKNOWN = auto()
    NONE = auto()
    NONE_IF_REJECTED = auto()


@dataclass(frozen=True)
class Row:
    """A verdict and its conditions. Every condition that is given must hold, by any one of its values.

    Attributes:
        types: `package.Name` of the class or of a base, or `*.Name` for any package; split on spaces.
        codes: Values of `Facts.codes`, in any case; split on spaces.
        statuses: HTTP statuses. `None` stands for an error without one.
        starts: How the message begins, in lower case.
        phrases: Parts of the message, in lower case.
        through: Modules that the traceback passes through, by prefix.
        raised_by: The qualified name of the function that raised the error.
        vague: The error only wraps another, so a cause that is known has the last word.
    """

    reason: str
    transient: bool
    effect: Effect = Effect.UNKNOWN
    _: KW_ONLY
    types: str = ""
    codes: str = ""
    statuses: Container[int | None] = ()
    starts: tuple[str, ...] = ()
    phrases: tuple[str, ...] = ()
    through: tuple[str, ...] = ()
    raised_by: str = ""
    vague: bool = False

    def matches(self, facts: Facts) -> bool:
        return (
            (not self.types or not facts.types.isdisjoint(_words(self.types)))
            and (not self.raised_by or any(f.f_code.co_qualname == self.raised_by for f in facts.frames[-1:]))
            and (not self.statuses or facts.status in self.statuses)
            and (not self.codes or not facts.codes.isdisjoint(_lower_words(self.codes)))
            and (not self.starts or facts.text.startswith(self.starts))
            and (not self.phrases or any(phrase in facts.text for phrase in self.phrases))
            and (not self.through or any(module_of(f).startswith(self.through) for f in facts.frames))
        )

    def proves_not_applied(self, facts: Facts) -> bool:
        if self.effect is Effect.NONE_IF_REJECTED:
            return facts.wire_status in _REJECTIONS
        return self.effect is Effect.NONE
