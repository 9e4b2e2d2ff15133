"""A ledger in Redis: a hash per write and a set of the unfinished ones, changed only by scripts."""

from __future__ import annotations

import logging
import math
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry

from .._errors import LedgerError
from .._log import log_event
from ._ledger import Ledger
from ._process import PerProcess
from ._record import FORMAT, Row, check_format
from ._urls import ServerUrl

_FORMAT_KEY = "bounded:format"
_UNFINISHED_KEY = "bounded:unfinished"
_WRITE_PREFIX = "bounded:write:"

_DEFAULTS = {"socket_timeout": 10, "socket_connect_timeout": 5, "timeout": 10, "max_connections": 50}

# KEYS: the write's hash, the unfinished set. ARGV: id, token, done, body, result, ttl, and the condition.
# A row is returned as one string, which the client parses much faster than a list.
_SHARED = r"""
local time = redis.call('TIME')
local now = string.format('%s.%06d', time[1], time[2])
local function read()
    local row = redis.call('HMGET', KEYS[1], 'token', 'done', 'created_at', 'updated_at', 'body', 'result')
    return row[1] and table.concat({now, row[1], row[2], row[3], row[4], #row[5], row[5] .. row[6]}, '\0')
end
local function matching(token, updated_at)
    local row = redis.call('HMGET', KEYS[1], 'token', 'updated_at', 'created_at')
    return row[1] == token and (updated_at == '' or tonumber(updated_at) == tonumber(row[2])) and row[3]
end
local function write(created_at)
    redis.call('HSET', KEYS[1], 'token', ARGV[2], 'done', ARGV[3], 'body', ARGV[4], 'result', ARGV[5],
        'created_at', created_at, 'updated_at', now)
    redis.call(ARGV[3] == '1' and 'SREM' or 'SADD', KEYS[2], ARGV[1])
    if ARGV[6] ~= '' then redis.call('PEXPIRE', KEYS[1], ARGV[6]) end
end
"""
_SCRIPTS = {
    "get": "return read()",
    "insert": "local found = read() if found then return found end write(now) return read()",
    "replace": """
        local created_at = matching(ARGV[7], ARGV[8])
        if not created_at then return 0 end
        write(created_at)
        return 1""",
    "delete": """
        if not matching(ARGV[2], ARGV[3]) then return 0 end
        redis.call('SREM', KEYS[2], ARGV[1])
        return redis.call('DEL', KEYS[1])""",
}


class RedisLedger(Ledger):
    def __init__(self, url: ServerUrl, *, create: bool) -> None:
        self._url = url
        if not (url.path.strip("/") or "0").isdecimal():
            raise ValueError(f"A Redis URL ends with the database's number, such as /0, but not {url.shown}.")
        try:
            # Every script is conditional on a token, so it is safe to send twice.
            fixed = {"decode_responses": False, "retry": Retry(NoBackoff(), 1)}
            settings: dict[str, Any] = _DEFAULTS | parse_url(url.full) | fixed
            redis.BlockingConnectionPool(**settings).make_connection()
        except (TypeError, ValueError, redis.RedisError):
            raise url.refused() from None
        self._client = PerProcess(lambda: redis.Redis.from_pool(redis.BlockingConnectionPool(**settings)))
        self._scripts = {
            name: self._client.get().register_script(_SHARED + script) for name, script in _SCRIPTS.items()
        }
        try:
            self._ask(self._prepare, create)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<Ledger {self._url.shown}>"

    def insert(self, row: Row) -> Row:
        return _row(row.id, self._run("insert", row.id, *_fields(row)))

    def replace(self, row: Row, token: str, updated_at: float | None = None) -> bool:
        return bool(self._run("replace", row.id, *_fields(row), token, updated_at or ""))

    def delete(self, id: str, token: str, updated_at: float | None = None) -> bool:
        return bool(self._run("delete", id, token, updated_at or ""))

    def get(self, id: str) -> Row | None:
        found = self._run("get", id)
        return _row(id, found) if found else None

    def unfinished(self) -> list[Row]:
        ids = {id.decode() for id in self._client.get().sscan_iter(_UNFINISHED_KEY, count=1000)}
        return [row for row in map(self.get, ids) if row and not row.done]

    def close(self) -> None:
        super().close()
        self._client.get().close()

    def _run(self, script: str, id: str, *values: Any) -> Any:
        return self._scripts[script]((_WRITE_PREFIX + id, _UNFINISHED_KEY), (id, *values), self._client.get())

    def _prepare(self, create: bool) -> None:
        client: Any = self._client.get()
        if (version := client.get(_FORMAT_KEY)) is None:
            if not create:
                raise LedgerError(f"There is no ledger in {self._url.shown}. Check the database's number.")
            client.set(_FORMAT_KEY, FORMAT, nx=True)
            version = client.get(_FORMAT_KEY)
        check_format(int(version), repr(self))
        for script in self._scripts.values():
            client.script_load(script.script)
        try:
            info = client.info()
        except redis.ResponseError:  # Some hosts forbid INFO.
            info = {}
        for setting, risk in _risks(info).items():
            log_event(logging.WARNING, "ledger_unsafe", risk, ledger=self._url.shown, setting=setting)


def _risks(info: dict[str, Any]) -> dict[str, str]:
    risks = {}
    if not info.get("aof_enabled"):
        verb = "will" if "aof_enabled" in info else "may"
        risks["appendonly"] = (
            f"Redis {verb} lose records at a restart without persistence, and those writes can then "
            "run again. Set appendonly yes and appendfsync always"
        )
    if info.get("maxmemory_policy") != "noeviction":
        risks["maxmemory-policy"] = (
            "Redis may evict records, and those writes can then run again. Set maxmemory-policy noeviction"
        )
    return risks


def _fields(row: Row) -> tuple[Any, ...]:
    milliseconds = "" if row.ttl is None else math.ceil(row.ttl * 1000)
    return row.token, int(row.done), row.body, row.result, milliseconds


def _row(id: str, reply: bytes) -> Row:
    now, token, done, created_at, updated_at, body_length, rest = reply.split(b"\0", 6)
    body, result = rest[: int(body_length)], rest[int(body_length) :]
    times = float(created_at), float(updated_at), float(now)
    return Row(id, token.decode(), done == b"1", body.decode(), result, *times)
