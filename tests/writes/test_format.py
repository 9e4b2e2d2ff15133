"""Ledgers that were written in format 1 stay readable.

The files in `formats/` are dumps, with their times moved into the past. A new format adds its own.
"""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
import redis
from langchain_core.messages import AIMessage, ToolMessage

from langgraph_bounded import KeyConflict, LedgerError, OutcomeUnknown, ResultUnavailable, open_ledger
from langgraph_bounded.ledgers._open import open_existing_ledger
from langgraph_bounded.testing import check_ledger

from .support import guard

FORMATS = Path(__file__).parent / "formats"
DETAILS = {"amount": 19.99, "items": ["é", None, True, b"\0"], "due": datetime(2030, 1, 1, tzinfo=UTC)}
RECEIPT = {"total": Decimal("19.99"), "pair": (1, 2**70), "note": AIMessage("paid")}


def refund(ledger, body):
    return guard(ledger, key=("order_id", "line"), scope=lambda config: "acme")(
        lambda order_id, line=1, details=DETAILS: body()
    )


def execute(url, script):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
            connection.executescript(script)
    else:
        with psycopg.connect(url) as connection:
            connection.execute(script)


def restore(url):
    if url.startswith("redis"):
        with redis.Redis.from_url(url) as client:
            for line in (FORMATS / "1.redis.jsonl").read_text().splitlines():
                client.execute_command(*(word.encode("latin-1") for word in json.loads(line)))
    else:
        execute(url, (FORMATS / f"1.{url.partition(':')[0]}.sql").read_text())


def answer(ledger, *orders):
    @guard(ledger, key=lambda messages: "A1", compare=())
    def node(messages):
        return [
            ToolMessage(f"paid {call['args']['order']}", tool_call_id=call["id"]) for call in messages[0].tool_calls
        ]

    calls = [{"name": "refund", "args": {"order": order}, "id": f"call {n}"} for n, order in enumerate(orders)]
    return node([AIMessage("", tool_calls=calls)])


def test_a_format_1_result_that_answers_tool_calls_is_read(tmp_path):
    """The fixture is what `answer(ledger, "A", "B")` stored."""
    url = f"sqlite:///{tmp_path}/writes.db"
    with open_ledger(url) as ledger:
        answer(ledger, "C")
        execute(url, f"UPDATE bounded_writes SET result = X'{(FORMATS / '1.answers.hex').read_text().strip()}'")
        replay = answer(ledger, "B", "A")
    assert [(message.content, message.tool_call_id) for message in replay] == [
        ("paid A", "call 1"),
        ("paid B", "call 0"),
    ]
    assert "status" not in replay[0].model_fields_set


def test_format_1_is_read(url):
    restore(url)
    with open_existing_ledger(url) as ledger:
        write = refund(ledger, lambda: pytest.fail("it ran again"))
        replay = write("done")
        assert replay == RECEIPT | {"note": AIMessage("paid", id=replay["note"].id)}
        with pytest.raises(KeyConflict):
            write("done", details=DETAILS | {"amount": 20})
        with pytest.raises(ResultUnavailable):
            write("unstorable")
        with pytest.raises(OutcomeUnknown):
            write("failed")
        assert [(record.scope, record.key, record.error_type) for record in ledger.unknown()] == [
            ("tenant:acme", ("failed", "1"), "ZeroDivisionError"),
            ("tenant:acme", ("killed", "1"), None),
        ]
        check_ledger(ledger)


def test_a_newer_ledger_is_refused_and_left_alone(url):
    restore(url)
    if url.startswith("redis"):
        with redis.Redis.from_url(url) as client:
            client.set("bounded:format", 2)
    else:
        execute(url, "UPDATE bounded_format SET version = 2")
    for _ in range(2):
        with pytest.raises(LedgerError, match=r"format 2.*upgrade"):
            open_ledger(url)


@pytest.mark.parametrize(("body", "complaint"), [('{"format": 2}', "upgrade"), ("[", "damaged")])
def test_a_record_that_cannot_be_read_does_not_run(durable_ledger, body, complaint):
    with pytest.raises(ZeroDivisionError):
        refund(durable_ledger, lambda: 1 / 0)("A1")
    [row] = durable_ledger.unfinished()
    durable_ledger.replace(row._replace(body=body), row.token)
    with pytest.raises(LedgerError, match=complaint):
        refund(durable_ledger, lambda: pytest.fail("it ran again"))("A1")
