"""`langgraph-bounded ledger`."""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import pytest

from langgraph_bounded import idempotent, open_ledger, write_key
from tests.writes.support import eventually

URL = "sqlite:///writes.db"
WORKER = (sys.executable, Path(__file__).with_name("refund_worker.py"))
PASSWORD = "hunter2-swordfish"


def test_an_operator_settles_the_write_of_a_killed_worker(command, cli):
    assert command("die", "async", program=WORKER).code == -signal.SIGKILL
    eventually(lambda: json.loads(cli("ledger", "unknown", URL, "--json").out))

    heading, row, *_ = cli("ledger", "unknown", URL).out.splitlines()
    assert heading.split()[:4] == ["ID", "NAME", "SCOPE", "KEY"]
    id, *columns = row.split()
    assert columns[:3] + columns[-2:] == ["refund", "global", "A1", "worker", "lost"]
    resolved = cli("ledger", "resolve", URL, id, "--text", "receipt 77")
    assert resolved == (0, "Resolved refund for A1. Later calls get this result.\n", "")

    assert command("resume", "sync", program=WORKER).out == "completed receipt 77\n"
    assert Path("paid").read_text() == "A1\n"
    assert cli("ledger", "unknown", URL) == (0, "No write is unknown.\n", "")


class Shop:
    def __init__(self, ledger):
        self.paid, self.ids = [], []

        @idempotent("refund", ledger=ledger, key=("order", "line"), scope="global", compare=())
        def refund(order, line=1, then=None):
            self.paid.append(order)
            self.ids.append(write_key())
            return then() if then else "paid"

        self.refund = refund

    def lose(self, order="A1"):
        with pytest.raises(ZeroDivisionError):
            self.refund(order, then=lambda: 1 / 0)
        return self.ids[-1]


@pytest.fixture
def shop(cli):
    with open_ledger(URL) as ledger:
        yield Shop(ledger)


def test_json(cli, shop):
    id = shop.lose()
    [record] = json.loads(cli("ledger", "unknown", URL, "--json").out)
    assert list(record) == ["id", "name", "scope", "key", "started_at", "last_seen_at", "error_type"]
    assert (record["id"], record["key"], record["error_type"]) == (id, ["A1", "1"], "ZeroDivisionError")
    ran = cli("ledger", "resolve", URL, id, "--result", '{"receipt": 77}', "--json")
    assert json.loads(ran.out) == record | {"settled": "resolved"}
    assert (shop.refund("A1"), shop.paid) == ({"receipt": 77}, ["A1"])


def test_release_lets_the_write_run_and_the_url_may_be_in_the_environment(cli, shop):
    id = shop.lose()
    assert "LANGGRAPH_BOUNDED_LEDGER" in cli("ledger", "release", id).refusal()
    os.environ["LANGGRAPH_BOUNDED_LEDGER"] = URL
    assert cli("ledger", "release", f" {id.upper()}\n").code == 0
    assert "There is no write" in cli("ledger", "release", id).refusal()
    assert (shop.refund("A1"), shop.paid) == ("paid", ["A1", "A1"])


@pytest.mark.parametrize("action", [["release"], ["resolve", "--result", "null"]])
def test_a_write_that_is_running_or_done_is_refused(cli, shop, action):
    def settle():
        return cli("ledger", *action, URL, shop.ids[0]).refusal()

    first = shop.refund("A1", then=settle)
    assert "still running" in first
    assert "already done" in settle()
    assert (shop.refund("A1"), shop.paid) == (first, ["A1"])


def test_a_result_must_be_given_and_readable(cli, shop):
    id = shop.lose()
    assert "--result --text" in cli("ledger", "resolve", URL, id).refusal()
    assert "use --text" in cli("ledger", "resolve", URL, id, "--result", "receipt 77").refusal()
    assert id in cli("ledger", "unknown", URL).out


def test_an_option_may_stand_between_the_url_and_the_id(cli, shop):
    assert cli("ledger", "resolve", URL, "--text", "receipt 77", shop.lose()).code == 0
    assert shop.refund("A1") == "receipt 77"
    assert "a write's ID" in cli("ledger", "release").refusal()


def test_keys_stay_text(cli, shop):
    id = shop.lose("A\x1b[2J\n\u202e1")
    for ran in (cli("ledger", "unknown", URL), cli("ledger", "release", URL, id)):
        assert r"A\x1b[2J\n\u202e1" in ran.out
        assert all(line.isprintable() for line in ran.out.split("\n"))


@pytest.mark.parametrize("url", ["sqlite:///wirtes.db", "sqlite:///no/writes.db", "writes.db", "memory://", "x://"])
def test_a_mistyped_ledger_is_an_error_and_creates_nothing(cli, url):
    assert "error" in cli("ledger", "unknown", url).refusal()
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize("content", [b"", b"not a database, but long enough to have a header"])
def test_a_file_that_is_no_ledger_is_left_as_it_is(cli, content):
    Path("writes.db").write_bytes(content)
    assert "writes.db" in cli("ledger", "unknown", URL).refusal()
    assert Path("writes.db").read_bytes() == content


@pytest.mark.parametrize("scheme", ["postgresql", "redis"])
def test_an_unreachable_ledger_gives_one_message_and_no_password(cli, scheme):
    with socket.socket() as bound_but_deaf:
        bound_but_deaf.bind(("127.0.0.1", 0))
        url = f"{scheme}://me:{PASSWORD}@127.0.0.1:{bound_but_deaf.getsockname()[1]}/0"
        unreachable = cli("ledger", "unknown", url).refusal()
    assert "127.0.0.1" in unreachable
    misplaced = [("ledger", url), ("ledger", "release", url), ("ledger", "unknown", "a", url), (url,)]
    assert PASSWORD not in unreachable + "".join(cli(*arguments).refusal() for arguments in misplaced)
