"""URLs as people write them, and stores that are not what they should be."""

import re
import sqlite3
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

import psycopg
import pytest
import redis

from langgraph_bounded import LedgerError, open_ledger
from langgraph_bounded.ledgers._open import open_existing_ledger
from langgraph_bounded.testing import check_ledger

from ..support.servers import RedisServer, free_port, server_or_skip
from .relay import Relay
from .support import events, eventually, guard

PASSWORD = "hun@ter/2#se:cr?et"


def are_one_ledger(*urls):
    results = set()
    for url in urls:
        with open_ledger(url) as ledger:
            results.add(guard(ledger, compare=())(lambda order_id, url: url)("A1", url))
    return len(results) == 1


def refusal(url, kind, message, opener=open_ledger):
    with pytest.raises(kind, match=message) as caught:
        opener(url)
    told = "".join(traceback.format_exception(caught.value))
    assert not any(part in told for part in ("hun", "ter/2", "cr?et", "cr%3Fet"))


def test_sqlite_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "my 100% #é?.db"
    starts = ["sqlite:///", "sqlite:///./", " SQLite+aiosqlite:///", "sqlite:///~/", f"sqlite:///{tmp_path}/"]
    assert are_one_ledger(*(f"{start}{name}\n" for start in starts), f"sqlite:///{quote(name)}")
    assert are_one_ledger("memory://", "sqlite:///:memory:") is False
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_relative_path_is_fixed_when_it_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_ledger("sqlite:///writes.db") as ledger:
        monkeypatch.chdir(tmp_path.parent)
        guard(ledger)(lambda order_id: "first")("A1")
    with open_ledger(f"sqlite:///{tmp_path}/writes.db") as ledger:
        assert guard(ledger)(lambda order_id: "second")("A1") == "first"


def test_postgres_urls(new_url):
    rest = new_url("postgres").removeprefix("postgresql")
    schemes = ["postgresql", "postgres", "postgresql+psycopg", "postgresql+asyncpg", "POSTGRES"]
    by_option = f"postgresql{rest.replace('postgres@', '')}?user=postgres&application_name=a@b"
    assert are_one_ledger(*(scheme + rest for scheme in schemes), by_option)


def test_a_postgres_ledger_in_a_schema_with_awkward_defaults_and_a_plain_role(new_url):
    url, role = new_url("postgres"), f"role_{uuid4().hex}"
    name = url.rpartition("/")[2]
    in_schema = "?options=-csearch_path%3Dapp"
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"""CREATE SCHEMA app; CREATE ROLE {role} LOGIN;
            ALTER DATABASE {name} SET default_transaction_isolation = serializable;
            ALTER DATABASE {name} SET synchronous_commit = off""")
        open_ledger(url + in_schema).close()
        admin.execute(f"GRANT USAGE ON SCHEMA app TO {role}; GRANT ALL ON ALL TABLES IN SCHEMA app TO {role}")
    with open_ledger(url.replace("postgres@", f"{role}@") + in_schema) as ledger:
        check_ledger(ledger)
        assert ledger._execute("SHOW synchronous_commit") == [("on",)]


def test_redis_over_tls_with_an_awkward_password(tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", free_port()
    options = [
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=test",
        "-addext",
        "subjectAltName=IP:127.0.0.1",
    ]
    subprocess.run(["openssl", "req", *options, "-keyout", key, "-out", certificate], check=True)
    tls = {"tls_port": port, "tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}
    with server_or_skip(RedisServer, requirepass=PASSWORD, **tls) as server:
        plain = f"redis://:{PASSWORD}@127.0.0.1:{server.port}"
        secure = f"rediss://default:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
        assert are_one_ledger(plain, secure, f"{plain}/?decode_responses=true&protocol=3&max_connections=2")
        assert not are_one_ledger(plain, f"{plain}/1")
        with open_ledger(plain) as ledger:
            assert repr(ledger) == f"<Ledger redis://127.0.0.1:{server.port}>"
        refusal(plain.replace("2#", "2x"), LedgerError, "Authentication")


@pytest.mark.parametrize(
    ("url", "kind", "message"),
    [
        ("mysql://u:{password}@{host}/db", ValueError, "scheme mysql://.*postgresql://"),
        ("redis+sentinel://:{password}@{host}", ValueError, "scheme redis.sentinel"),
        ("host=127.0.0.1 password={password}", ValueError, "no scheme"),
        ("writes.db", ValueError, "sqlite:///path"),
        ("", ValueError, "no scheme"),
        ("sqlite://writes.db", ValueError, "sqlite:///writes.db"),
        ("sqlite:///", ValueError, "sqlite:///writes.db"),
        ("sqlite:///writes.db?mode=ro", ValueError, "no options"),
        ("sqlite:///no/such/writes.db", LedgerError, "does not exist"),
        ("sqlite:///.", LedgerError, "directory"),
        ("postgresql://u:{password}@{host}/db", LedgerError, "refused"),
        ("postgresql://u@{host}/db?password={password}", LedgerError, "refused"),
        ("postgresql://u:{password}%00@{host}/db", ValueError, "not valid"),
        ("postgresql://u:{password}@{host}/db?schema=x", ValueError, r"options \(schema\)"),
        ("postgresql://u@{host}/db?password=a&{password}", ValueError, "name=value"),
        ("postgresql://u:hunter/db", ValueError, "host or port"),
        ("redis://:{password}@{host}", LedgerError, "refused"),
        ("redis://:{password}@{host}/ledger", ValueError, "number"),
        ("redis://:{password}@{host}?colour=red", ValueError, r"options \(colour\)"),
    ],
)
def test_a_bad_url_is_explained_without_its_password(url, kind, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refusal(url.format(password=PASSWORD, host=f"127.0.0.1:{free_port()}"), kind, message)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("url", [None, Path("writes.db")])
def test_a_url_is_text(url):
    refusal(url, TypeError, "sqlite:///path")


@pytest.mark.parametrize(("extra", "module"), [("postgres", "psycopg_pool"), ("redis", "redis")])
def test_a_missing_extra_is_named(extra, module, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(f"langgraph_bounded.ledgers._{extra}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, module, None)
    refusal(f"{extra}://127.0.0.1:{free_port()}", LedgerError, rf"langgraph-bounded\[{extra}\]")


@pytest.mark.parametrize("content", ["text", "one byte", "other tables", "newer format"])
def test_a_file_that_is_no_ledger_is_left_alone(tmp_path, content):
    path = tmp_path / "file"
    if content in ("text", "one byte"):
        path.write_text("Dear diary\n" * 100 if content == "text" else "x")
    else:
        table = "orders" if content == "other tables" else "bounded_format"
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(f"CREATE TABLE {table} AS SELECT 2 AS version")
    before = path.read_bytes()
    refusal(f"sqlite:///{path}", LedgerError, "upgrade" if content == "newer format" else "not a ledger")
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_opening_an_existing_ledger_creates_nothing(url, tmp_path):
    for _ in range(2):
        refusal(url, LedgerError, "no ledger|does not exist", open_existing_ledger)
    assert list(tmp_path.iterdir()) == []
    open_ledger(url).close()
    with open_existing_ledger(url) as ledger:
        assert ledger.unknown() == []
    refusal("memory://", LedgerError, "only inside the process", open_existing_ledger)


def test_a_redis_that_forbids_info_or_is_full(caplog):
    with server_or_skip(RedisServer) as server, redis.Redis.from_url(server.url) as admin:
        admin.execute_command("ACL SETUSER app on nopass ~bounded:* +@all -info")
        with open_ledger(server.url.replace("//", "//app:any@")) as ledger:
            assert [w.bounded_setting for w in events(caplog, "ledger_unsafe")] == ["appendonly", "maxmemory-policy"]
            paid = []
            refund = guard(ledger)(lambda order_id: paid.append(order_id))
            refund("A1")
            admin.config_set("maxmemory", 1)
            refund("A1")
            with pytest.raises(LedgerError, match="maxmemory"):
                refund("B2")
            assert paid == ["A1"]


@pytest.mark.parametrize("scheme", ["postgresql", "redis"])
def test_a_password_that_reads_as_a_host_and_options_is_refused_unshown(scheme):
    with pytest.raises(ValueError, match="percent-encoded") as raised:
        open_ledger(f"{scheme}://me:p@127.0.0.1:1?hunter=2@127.0.0.1:2/0")
    assert "hunter" not in str(raised.value)
    assert "127.0.0.1:1" not in str(raised.value)


def test_a_redis_cluster_is_refused():
    def is_refused():
        for url, opener in product((server.url, server.url.replace("/0", "/1")), (open_ledger, open_existing_ledger)):
            refusal(url, LedgerError, "Redis Cluster", opener)

    settings = {"cluster_enabled": "yes", "cluster_port": free_port()}
    with server_or_skip(RedisServer, **settings) as server, redis.Redis.from_url(server.url) as admin:
        is_refused()
        admin.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
        eventually(lambda: "ok" in str(admin.execute_command("CLUSTER", "INFO"))[:40])
        is_refused()
        assert admin.dbsize() == 0


@pytest.mark.parametrize("command", ["TIME", "EVAL", "GET", "SET", "GETRANGE", "DEL", "SADD", "SREM", "SMEMBERS"])
def test_a_redis_user_who_lacks_a_command_is_refused(new_url, command):
    with redis.Redis.from_url(url := new_url("redis")) as admin:
        admin.execute_command(f"ACL SETUSER app reset on nopass ~bounded:* +@all -{command}")
        refusal(url.replace("//", "//app:any@"), LedgerError, rf"(?i)\b{command}\b")
        assert admin.keys() == []


def test_the_documented_redis_permissions_are_enough(new_url):
    [rules] = re.findall(
        r"ACL SETUSER app on >password (.*)", (Path(__file__).parents[2] / "docs/ledgers.md").read_text()
    )
    with redis.Redis.from_url(url := new_url("redis")) as admin:
        admin.execute_command(f"ACL SETUSER app reset on >password {rules}")
        with open_ledger(url.replace("//", "//app:password@")) as ledger:
            assert admin.keys() == [b"bounded:format"]
            check_ledger(ledger)


def test_a_redis_user_who_may_only_read_can_list_the_unknown_writes(new_url):
    with open_ledger(url := new_url("redis")) as ledger, pytest.raises(ZeroDivisionError):
        guard(ledger)(lambda order_id: 1 / 0)("A1")
    with redis.Redis.from_url(url) as admin:
        admin.execute_command("ACL SETUSER app reset on nopass ~bounded:* +eval +time +get +smembers")
    with open_existing_ledger(url.replace("//", "//app:any@")) as ledger:
        assert [record.key for record in ledger.unknown()] == ["A1"]


def test_a_full_redis_still_opens_for_replays():
    with server_or_skip(RedisServer) as server, redis.Redis.from_url(server.url) as admin:
        assert are_one_ledger(server.url)
        admin.config_set("maxmemory", 1)
        assert are_one_ledger(server.url, f"{server.url}?max_connections=1")


def test_redis_gets_no_more_connections_than_the_url_allows(new_url):
    with Relay(new_url("redis"), latency=0.005) as relay, open_ledger(f"{relay.url}?max_connections=3") as ledger:
        with ThreadPoolExecutor(20) as threads:
            assert list(threads.map(guard(ledger)(lambda order_id: order_id), range(60))) == [*range(60)]
        assert relay.connections == 3
