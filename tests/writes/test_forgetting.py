"""A guarded write refuses a Redis that is known to forget."""

import pytest
import redis

from langgraph_bounded import LedgerError, Quota, open_ledger
from langgraph_bounded._cli import main

from ..support.servers import RedisServer, server_or_skip
from .support import Shop, events

STOCK = {"appendonly": "no", "appendfsync": "everysec", "save": "3600 1"}


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        (STOCK, "appendonly yes"),
        ({"maxmemory_policy": "volatile-lru", "maxmemory": "50mb"}, "maxmemory-policy noeviction"),
        (STOCK | {"maxmemory_policy": "allkeys-lfu"}, "appendonly yes.*maxmemory-policy noeviction"),
    ],
)
def test_it_is_refused_before_the_write_runs_also_where_config_is_denied(settings, fix, mode):
    with server_or_skip(RedisServer, **settings) as server, redis.Redis.from_url(server.url) as admin:
        admin.execute_command("ACL SETUSER app on >hunter2 ~bounded:* +@all -config")
        with open_ledger(server.url.replace("//", "//app:hunter2@")) as ledger:
            shop = Shop(ledger, mode)
            with pytest.raises(LedgerError, match=f"{fix}.*accept_loss=True") as refusal:
                shop.refund(on_unknown="retry")("A1")
        assert (shop.paid, admin.keys()) == ([], [b"bounded:format"])
        assert "hunter2" not in str(refusal.value)


def test_the_flag_allows_it_and_quotas_and_the_command_need_none(mode, caplog, capsys):
    with server_or_skip(RedisServer, **STOCK) as server:
        with open_ledger(server.url, accept_loss=True) as ledger:
            shop = Shop(ledger, mode)
            assert shop.refund()("A1") == shop.refund()("A1") == "receipt 1"
            shop.then.append(TimeoutError())
            with pytest.raises(TimeoutError):
                shop.refund()("B2")
        with open_ledger(server.url) as ledger:
            quota = Quota("daily", ledger=ledger, scope="global", calls=1)
            quota.reset()
            assert quota.status().calls == 0
            [record] = ledger.unknown()
        assert main(["ledger", "resolve", server.url, record.id, "--text", "by hand"]) == 0
    assert "Resolved" in capsys.readouterr().out
    assert events(caplog, "ledger_unsafe") == []


def test_the_settings_that_count_are_those_at_the_write(mode):
    with server_or_skip(RedisServer) as server, open_ledger(server.url) as ledger:
        shop, safe = Shop(ledger, mode), server.settings
        refund = shop.refund()
        refund("A1")
        server.settings = safe | STOCK
        server.restart(crash=True)
        with pytest.raises(LedgerError, match="appendonly"):
            refund("A1")

        server.stop(crash=True)
        with pytest.raises(LedgerError, match="refused"):
            open_ledger(server.url)
        server.settings = safe
        server.start()
        assert refund("A1") == "receipt 1"

        with redis.Redis.from_url(server.url) as admin:
            admin.config_set("maxmemory-policy", "allkeys-lru")
            for order_id in ("A1", "B2"):
                with pytest.raises(LedgerError, match="noeviction"):
                    refund(order_id)
            admin.config_set("maxmemory-policy", "noeviction")
        assert [refund("A1"), refund("B2")] == ["receipt 1", "receipt 2"]


def test_a_write_that_has_begun_is_still_saved(mode):
    with server_or_skip(RedisServer) as server, open_ledger(server.url) as ledger:
        shop = Shop(ledger, mode)
        with redis.Redis.from_url(server.url) as admin:
            shop.then.append(lambda: admin.config_set("maxmemory-policy", "allkeys-lru"))
            assert shop.refund()("A1") == "receipt 1"
        assert ledger.unfinished() == []


def test_the_flag_is_a_bool():
    with pytest.raises(TypeError, match="accept_loss"):
        open_ledger("memory://", accept_loss="false")
