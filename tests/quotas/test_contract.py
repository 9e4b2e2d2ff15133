"""`check_ledger` finds the faults that only quotas would meet."""

import pytest

from langgraph_bounded.ledgers._memory import MemoryLedger
from langgraph_bounded.testing import check_ledger


class InsertsAsRunning(MemoryLedger):
    def insert(self, row):
        return super().insert(row._replace(done=False))


class InsertsForEver(MemoryLedger):
    def insert(self, row):
        return super().insert(row._replace(ttl=None))


class KeepsTheFirstTtl(MemoryLedger):
    def replace(self, row, token, updated_at=None):
        stored = self.get(row.id)
        return super().replace(row._replace(ttl=row.ttl or (stored and stored.ttl)), token, updated_at)


class KeepsTheBodyOfWhatIsDone(MemoryLedger):
    def replace(self, row, token, updated_at=None):
        stored = self.get(row.id)
        return super().replace(row._replace(body=stored.body) if stored and stored.done else row, token, updated_at)


@pytest.mark.parametrize(
    ("kind", "complaint"),
    [
        (InsertsAsRunning, "insert dropped done"),
        (InsertsForEver, "insert ignored the ttl"),
        (KeepsTheFirstTtl, "although its ttl was taken away"),
        (KeepsTheBodyOfWhatIsDone, "a quota admits what fits"),
    ],
)
def test_the_suite_names_what_a_faulty_store_gets_wrong(kind, complaint):
    with kind() as ledger, pytest.raises(AssertionError, match=complaint):
        check_ledger(ledger)
