"""Postgres as people run it: behind a pooler, across a failover, with odd encodings and a schema for each role."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from uuid import uuid4

import psycopg
import pytest

from langgraph_bounded import LedgerError, NotApplied, open_ledger
from langgraph_bounded.testing import check_ledger

from ..support.servers import PgBouncer, PostgresServer, server_or_skip
from .relay import Relay
from .support import Shop, events, guard

SETTINGS = ("synchronous_commit", "statement_timeout", "transaction_isolation")
READ_SETTINGS = ", ".join(f"current_setting('{name}')" for name in SETTINGS)
# A deferred trigger runs at the commit, and so sees the settings that decide how durable it is.
RECORD_SETTINGS = f"""
    CREATE TABLE seen ({", ".join(f"{name} text" for name in SETTINGS)});
    CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN INSERT INTO seen SELECT {READ_SETTINGS}; RETURN NULL; END $$;
    CREATE CONSTRAINT TRIGGER see AFTER INSERT OR UPDATE OR DELETE ON bounded_writes
        INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION see()"""


def run(url, script):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(script)
        return cursor.fetchall() if cursor.description else None


def set_default(url, setting):
    run(url.rpartition("/")[0] + "/postgres", f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}")


@pytest.mark.parametrize("pool_size", [1, 4])
def test_a_pooler_gets_durable_commits_and_keeps_none_of_our_settings(new_url, postgres_server, pool_size):
    direct = new_url("postgres")
    set_default(direct, "synchronous_commit = off")
    set_default(direct, "default_transaction_isolation = serializable")
    with server_or_skip(PgBouncer, postgres=postgres_server, default_pool_size=pool_size) as pooler:
        url, paid = pooler.in_front_of(direct), []
        with open_ledger(url) as ledger, open_ledger(url) as other:
            run(direct, RECORD_SETTINGS)

            async def pay(order_id):
                paid.append(order_id)
                return order_id

            async def crowd():
                refunds = [guard(ledger)(pay), guard(other)(pay)]
                return await asyncio.gather(*(refund(number) for number in range(40) for refund in refunds))

            assert asyncio.run(crowd()) == sorted([*range(40)] * 2)
            check_ledger(ledger)
            left = {run(url, f"SELECT {READ_SETTINGS}, count(*) FROM pg_prepared_statements")[0] for _ in range(8)}
    assert sorted(paid) == [*range(40)]
    assert run(direct, "SELECT DISTINCT * FROM seen") == [("on", "10s", "read committed")]
    assert left == {("off", "0", "serializable", 0)}


@pytest.mark.parametrize("store", ["postgres", "pgbouncer"])
def test_a_refused_statement_spoils_no_connection(new_url, store, mode):
    with open_ledger(url := new_url(store)) as ledger:
        shop = Shop(ledger, mode)
        run(url, "ALTER TABLE bounded_writes ADD CHECK (body NOT LIKE '%refused%')")
        for number in range(12):
            with pytest.raises(LedgerError, match="CheckViolation"):
                shop.refund()("refused")
            shop.refund()(number)
    assert shop.paid == [*range(12)]


def test_connections_that_were_opened_on_a_read_only_server_are_replaced(new_url, mode):
    with Relay(url := new_url("postgres")) as relay, open_ledger(relay.url) as ledger:
        shop = Shop(ledger, mode)
        refund = shop.refund()
        refund("before")
        set_default(url, "default_transaction_read_only = on")
        relay.lose_next_reply = True
        assert ledger.unknown() == []  # It has reconnected, to a server that only reads.
        with pytest.raises(LedgerError, match="read-only"):
            refund("during")
        assert ledger.unknown() == []
        set_default(url, "default_transaction_read_only = off")
        assert refund("during") == refund("during") == "receipt 2"


def test_of_several_hosts_the_one_that_takes_writes_is_used(new_url):
    with PostgresServer(default_transaction_read_only="on", fsync="off") as standby:
        url = new_url("postgres").rpartition("/")[0].replace("@", f"@127.0.0.1:{standby.port},")
        with open_ledger(f"{url}/postgres") as ledger:
            assert guard(ledger)(lambda order_id: "paid")(uuid4()) == "paid"


@pytest.mark.parametrize(("encoding", "pooled"), [("SQL_ASCII", True), ("LATIN1", False)])
def test_the_databases_encoding_does_not_matter(postgres_server, pgbouncer, encoding, pooled):
    name = f"test_{uuid4().hex}"
    run(postgres_server.url, f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    with open_ledger(f"{(pgbouncer if pooled else postgres_server).url.rpartition('/')[0]}/{name}") as ledger:
        refund = guard(ledger, compare=(), wait=0)(lambda order_id, text: text)
        assert refund("注文", "返金 💸") == refund("注文", "again") == "返金 💸"
        check_ledger(ledger)


def roles_with_schemas(url, count):
    """The names of new roles, and a URL for each."""
    roles = [f"Role {uuid4().hex}" for _ in range(count)]
    for role in roles:
        run(url, f'CREATE ROLE "{role}" LOGIN SUPERUSER; CREATE SCHEMA AUTHORIZATION "{role}"')
    return roles, [url.replace("postgres@", f"{role}@") for role in roles]


def in_schema(url, schema):
    return url + '?options=-csearch_path="' + schema.replace(" ", "\\ ") + '"'


def schemas_with_a_ledger(url):
    return {name for (name,) in run(url, "SELECT schemaname FROM pg_tables WHERE tablename LIKE 'bounded%'")}


def test_a_second_role_begins_no_second_ledger_and_the_named_fix_works(new_url, mode, caplog):
    (first, second), urls = roles_with_schemas(url := new_url("postgres"), 2)
    with open_ledger(urls[0]) as ledger:
        assert Shop(ledger, mode).refund()("A1") == "receipt 1"
    # The role that has no schema of its own would fall through to `public`.
    for other, schema in ((urls[1], second), (url, "public")):
        with pytest.raises(LedgerError, match=rf"'{schema}'.*'{first}'.*\?options=-csearch_path%3D"):
            open_ledger(other)
    assert schemas_with_a_ledger(url) == {first}
    for each in (urls[0], in_schema(urls[1], first)):
        with open_ledger(each) as ledger:
            shop = Shop(ledger, mode)
            assert (shop.refund()("A1"), shop.paid) == ("receipt 1", [])
    assert events(caplog, "ledger_unsafe") == []


def test_a_second_ledger_can_be_asked_for_and_one_that_exists_opens(new_url, caplog):
    roles, urls = roles_with_schemas(url := new_url("postgres"), 2)
    run(url, "CREATE SCHEMA app")
    open_ledger(in_schema(url, "app")).close()
    with pytest.raises(LedgerError, match=f"'{roles[0]}'.*'app'"):
        open_ledger(urls[0])
    open_ledger(url).close()
    open_ledger(urls[0]).close()  # Its search path now leads to the ledger in `public`.
    assert (schemas_with_a_ledger(url), events(caplog, "ledger_unsafe")) == ({"app", "public"}, [])
    open_ledger(in_schema(url, roles[1])).close()
    open_ledger(urls[1]).close()
    assert [warning.bounded_setting for warning in events(caplog, "ledger_unsafe")] == ["search_path"]


def test_a_role_that_may_not_use_the_named_schema_begins_no_ledger_in_the_next(new_url):
    [role], [own_url] = roles_with_schemas(url := new_url("postgres"), 1)
    run(url, "CREATE SCHEMA app")
    open_ledger(in_schema(url, "app")).close()
    run(url, f'ALTER ROLE "{role}" NOSUPERUSER; ALTER ROLE "{role}" SET search_path = app, "{role}"')
    with pytest.raises(LedgerError, match=f"'{role}'.*'app'.*USAGE"):
        open_ledger(own_url)
    assert schemas_with_a_ledger(url) == {"app"}


def test_of_roles_that_start_together_one_begins_a_ledger(new_url):
    _, urls = roles_with_schemas(url := new_url("postgres"), 6)
    with ThreadPoolExecutor(6) as threads:
        openings = [threads.submit(lambda each: open_ledger(each).close(), each) for each in urls]
    assert sum("second ledger" in str(opening.exception()) for opening in openings) == 5
    assert len(schemas_with_a_ledger(url)) == 1


@pytest.mark.parametrize(("given", "used"), [("local", "on"), ("remote_write", "on"), ("remote_apply", "remote_apply")])
def test_no_default_makes_a_commit_less_durable(new_url, postgres_server, given, used):
    set_default(direct := new_url("postgres"), f"synchronous_commit = {given}")
    open_ledger(direct).close()
    run(direct, RECORD_SETTINGS)
    with server_or_skip(PgBouncer, postgres=postgres_server) as pooler:
        for url in (direct, pooler.in_front_of(direct)):
            with open_ledger(url) as ledger:
                guard(ledger)(lambda order_id: "paid")(url)
    assert run(direct, "SELECT synchronous_commit FROM seen") == [(used,)] * 4


def test_an_insert_that_commits_inside_its_guard_agrees_with_the_ledger(new_url, mode):
    """The recipe in docs/writes.md, with a caller that rolls back and a failure on each side of the commit."""
    with open_ledger(url := new_url("postgres")) as ledger:
        run(url, "CREATE TABLE invoices (number serial, order_id text UNIQUE)")
        failures = {"lost request": "before", "lost reply": "after"}

        def find_invoice(order_id):
            if number := dict(run(url, "SELECT order_id, number FROM invoices")).get(order_id):
                return number
            raise NotApplied

        @guard(ledger, reconcile=find_invoice, lease=0.1)
        @mode.node
        def invoice(order_id):
            failure = failures.pop(order_id, None)
            with psycopg.connect(url) as connection:
                insert = "INSERT INTO invoices (order_id) VALUES (%s) RETURNING number"
                [(number,)] = connection.execute(insert, [order_id])
                if failure == "before":
                    raise TimeoutError
            if failure == "after":
                raise TimeoutError
            return number

        orders = ["rolled back", *failures]
        for order_id in orders:
            with psycopg.connect(url) as callers, callers.transaction(force_rollback=True), suppress(TimeoutError):
                mode.call(invoice, order_id)
        time.sleep(0.1)
        repeats = {order_id: mode.call(invoice, order_id) for order_id in orders}
        assert (repeats, ledger.unknown()) == (dict(run(url, "SELECT order_id, number FROM invoices")), [])
