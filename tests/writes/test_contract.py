import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from langgraph_bounded.ledgers._memory import MemoryLedger
from langgraph_bounded.testing import check_ledger


def test_every_store_keeps_the_contract(any_ledger):
    check_ledger(any_ledger)


class LooksThenInserts(MemoryLedger):
    def insert(self, row):
        if found := self.get(row.id):
            return found
        time.sleep(0.01)
        return self._write(row, time.time(), time.time())


class IgnoresTheToken(MemoryLedger):
    def _matches(self, id, token, updated_at):
        return id in self._rows


class IgnoresRenewals(MemoryLedger):
    def delete(self, id, token, updated_at=None):
        return super().delete(id, token)


class NeverExpires(MemoryLedger):
    def replace(self, row, token, updated_at=None):
        return super().replace(row._replace(ttl=None), token, updated_at)


class KeepsTheFirstTtl(MemoryLedger):
    def replace(self, row, token, updated_at=None):
        old = self.get(row.id)
        return super().replace(row._replace(ttl=(old and old.ttl) or row.ttl), token, updated_at)


class CutsResults(MemoryLedger):
    def replace(self, row, token, updated_at=None):
        return super().replace(row._replace(result=row.result[:65_535]), token, updated_at)


class ListsEverything(MemoryLedger):
    def unfinished(self):
        return list(map(self.get, list(self._rows)))


class HasNoClock(MemoryLedger):
    def get(self, id):
        return (row := super().get(id)) and row._replace(read_at=row.updated_at)


class InsertsAsRunning(MemoryLedger):
    def insert(self, row):
        return super().insert(row._replace(done=False))


class InsertsForEver(MemoryLedger):
    def insert(self, row):
        return super().insert(row._replace(ttl=None))


class KeepsSomeTtl(MemoryLedger):
    def replace(self, row, token, updated_at=None):
        stored = self.get(row.id)
        return super().replace(row._replace(ttl=row.ttl or (stored and stored.ttl)), token, updated_at)


class KeepsTheBodyOfWhatIsDone(MemoryLedger):
    def replace(self, row, token, updated_at=None):
        stored = self.get(row.id)
        return super().replace(row._replace(body=stored.body) if stored and stored.done else row, token, updated_at)


COMPLAINTS = {
    LooksThenInserts: "insert is not atomic",
    IgnoresTheToken: "replace accepted a wrong token",
    IgnoresRenewals: "delete ignored updated_at",
    NeverExpires: "get returned an expired row",
    KeepsTheFirstTtl: "only the latest ttl counts",
    KeepsSomeTtl: "although its ttl was taken away",
    InsertsAsRunning: "insert dropped done",
    InsertsForEver: "insert ignored the ttl",
    KeepsTheBodyOfWhatIsDone: "replace did not store all of the row",
    CutsResults: "changed a long binary result",
    ListsEverything: "did not list exactly",
    HasNoClock: "read_at is not the time",
}


def test_the_suite_names_what_a_faulty_store_gets_wrong():
    def check(kind):
        with kind() as ledger, pytest.raises(AssertionError, match=COMPLAINTS[kind]):
            check_ledger(ledger)

    with ThreadPoolExecutor(len(COMPLAINTS)) as threads:  # The suite mostly waits.
        list(threads.map(check, COMPLAINTS))
