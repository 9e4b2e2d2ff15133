"""Sums that are kept up to date as tasks add to them, so that a step of n tasks does not take n * n additions."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .._budget.tally import COUNTERS, Amount, Tally, combined

SPENT_FIELDS = frozenset({*COUNTERS, "metered"})


class Spent:
    """The running totals of an account or of a graph, with those of its subgraphs.

    Each method spells out the `SPENT_FIELDS`, because it runs several times a round.
    """

    tokens = tool_calls = metered = 0
    cost = 0.0

    @classmethod
    def of(cls, entry: Tally) -> Spent:
        spent = cls()
        spent.tokens, spent.cost = entry.get("tokens", 0), entry.get("cost", 0.0)
        spent.tool_calls, spent.metered = entry.get("tool_calls", 0), entry.get("metered", 0)
        return spent

    def add(self, other: Spent) -> None:
        self.tokens += other.tokens
        self.cost += other.cost
        self.tool_calls += other.tool_calls
        self.metered += other.metered

    def negated(self) -> Spent:
        return Spent.of(
            {"tokens": -self.tokens, "cost": -self.cost, "tool_calls": -self.tool_calls, "metered": -self.metered}
        )

    @property
    def amount(self) -> Amount:
        return Amount(self.tokens, self.cost)


class StepSum:
    """The entries of a step's tasks as one. It keeps the sums of halves, quarters and so on, until they change."""

    __slots__ = ("_readers", "_sums")

    def __init__(self) -> None:
        self._readers: list[Callable[[], Tally]] = []
        self._sums: dict[tuple[int, int], Tally] = {}

    def append(self, read_entry: Callable[[], Tally]) -> int:
        """Add a task, and return its position."""
        self._readers.append(read_entry)
        position = len(self._readers) - 1
        if self._sums:
            self.invalidate(position)
        return position

    def invalidate(self, position: int) -> None:
        """Forget the sums that include this task, whose entry has changed."""
        for level in range(self._levels() + 1) if self._sums else ():
            self._sums.pop((level, position >> level), None)

    def total(self) -> Tally:
        if len(self._readers) > 2:
            return self._sum(self._levels(), 0)
        return _both(self._readers[0](), self._readers[1]()) if len(self._readers) == 2 else self._readers[0]()

    def _levels(self) -> int:
        return (len(self._readers) - 1).bit_length()

    def _sum(self, level: int, index: int) -> Tally:
        """The sum of the `index`th group of `2 ** level` tasks."""
        if index << level >= len(self._readers):
            return {}
        if (found := self._sums.get((level, index))) is None:
            if level == 0:
                found = self._readers[index]()
            else:
                found = _both(self._sum(level - 1, 2 * index), self._sum(level - 1, 2 * index + 1))
            self._sums[level, index] = found
        return found


def _both(first: Tally, second: Tally) -> Tally:
    return first | second if first.keys().isdisjoint(second) else combined(first, second)


class Peers:
    """The parallel tasks of one node that have not reached a router yet, and what they have spent so far."""

    __slots__ = ("_idle", "_spent", "_working")

    def __init__(self, task_ids: Iterable[str]) -> None:
        self._idle = set(task_ids)
        self._working: set[str] = set()
        self._spent = Spent()

    def add_spend(self, task_id: str, spent: Spent) -> None:
        if task_id in self._idle and (spent.tokens or spent.cost):
            self._idle.remove(task_id)
            self._working.add(task_id)
        if task_id in self._working:
            self._spent.add(spent)

    def remove(self, task_id: str, spent: Spent) -> None:
        self._idle.discard(task_id)
        if task_id in self._working:
            self._working.remove(task_id)
            self._spent.add(spent.negated())

    def yet_to_spend(self, each: Amount) -> Amount:
        """What they will still spend, if each spends `each` in all."""
        return each.times(len(self._idle)).plus(each.times(len(self._working)).beyond(self._spent.amount))
