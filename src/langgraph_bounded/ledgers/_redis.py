"""A ledger in Redis: a string per write and a set of the unfinished ones, changed only by scripts."""

from __future__ import annotations

import hashlib
import logging
import math
from typing import Any

import redis
from redis.connection import parse_url
from redis.exceptions import NoScriptError

from .._errors import LedgerError
from .._log import log_event
from ._ledger import Ledger
from ._process import PerProcess
from ._record import FORMAT, Row, check_format
from ._urls import ServerUrl

_FORMAT_KEY = b"bounded:format"
_UNFINISHED_KEY = b"bounded:unfinished"
_WRITE_PREFIX = "bounded:write:"

_DEFAULTS = {"socket_timeout": 10, "socket_connect_timeout": 5, "socket_keepalive": True, "protocol": 2}

# A value is "<created_at> <updated_at> <token> <done> <length of body> <body><result>". The first four have
# fixed widths: 17, 17, 32 and 1. KEYS are the write's key and the unfinished set.
_NOW = """
    local time = redis.call('TIME')
    local now = time[1] .. '.' .. string.rep('0', 6 - #time[2]) .. time[2] .. ' '"""
# ARGV[1] is the value from its token on, and ARGV[2] its milliseconds to live.
_WRITE = """
    if ARGV[2] == '' then redis.call('SET', KEYS[1], created_at .. now .. ARGV[1])
    else redis.call('SET', KEYS[1], created_at .. now .. ARGV[1], 'PX', ARGV[2]) end
    redis.call(ARGV[1]:sub(34, 34) == '1' and 'SREM' or 'SADD', KEYS[2], KEYS[1])"""
# The last argument is what the value must have up to the end of its token: that alone, or updated_at too.
_MATCH = """
    local head = redis.call('GETRANGE', KEYS[1], '0', '67')
    if head:sub(-#ARGV[#ARGV]) ~= ARGV[#ARGV] then return 0 end"""


class _Script:
    def __init__(self, text: str) -> None:
        self.text = text
        self.sha = hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest().encode()


_GET = _Script(f"{_NOW} return now .. (redis.call('GET', KEYS[1]) or '')")
_INSERT = _Script(f"""{_NOW}
    local found = redis.call('GET', KEYS[1])
    if found then return now .. found end
    local created_at = now {_WRITE}
    return now""")
_REPLACE = _Script(f"{_MATCH} {_NOW} local created_at = head:sub(1, 18) {_WRITE} return 1")
_DELETE = _Script(f"{_MATCH} redis.call('SREM', KEYS[2], KEYS[1]) return redis.call('DEL', KEYS[1])")


class RedisLedger(Ledger):
    def __init__(self, url: ServerUrl, *, create: bool) -> None:
        self._url = url
        if not (url.path.strip("/") or "0").isdecimal():
            raise ValueError(f"A Redis URL ends with the database's number, such as /0, but not {url.shown}.")
        try:
            self._settings: dict[str, Any] = _DEFAULTS | parse_url(url.full) | {"decode_responses": False}
            self._connection_class = self._settings.pop("connection_class", redis.Connection)
            for pool_option in ("max_connections", "timeout"):
                self._settings.pop(pool_option, None)
            self._connection_class(**self._settings)
        except (TypeError, ValueError, redis.RedisError):
            raise url.refused() from None
        # Plain connections, because redis-py's client and pool cost more per command than the round trip.
        self._idle: PerProcess[list[redis.Connection]] = PerProcess(list)
        try:
            self._ask(self._prepare, create)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<Ledger {self._url.shown}>"

    def insert(self, row: Row) -> Row:
        now, _, found = self._run(_INSERT, row.id, *_content(row)).partition(b" ")
        return _row(row.id, found, now) if found else Row(*row[:5], float(now), float(now), float(now))

    def replace(self, row: Row, token: str, updated_at: float | None = None) -> bool:
        return bool(self._run(_REPLACE, row.id, *_content(row), _condition(token, updated_at)))

    def delete(self, id: str, token: str, updated_at: float | None = None) -> bool:
        return bool(self._run(_DELETE, id, _condition(token, updated_at)))

    def get(self, id: str) -> Row | None:
        now, _, found = self._run(_GET, id).partition(b" ")
        return _row(id, found, now) if found else None

    def unfinished(self) -> list[Row]:
        ids = [key.decode().removeprefix(_WRITE_PREFIX) for key in self._send("SMEMBERS", _UNFINISHED_KEY)]
        return [row for row in map(self.get, ids) if row and not row.done]

    def close(self) -> None:
        super().close()
        for connection in self._idle.get().copy():
            connection.disconnect()

    def _run(self, script: _Script, id: str, *values: bytes) -> Any:
        arguments = (b"2", (_WRITE_PREFIX + id).encode(), _UNFINISHED_KEY, *values)
        try:
            return self._send(b"EVALSHA", script.sha, *arguments)
        except NoScriptError:
            return self._send(b"EVAL", script.text, *arguments)

    def _send(self, *command: Any) -> Any:
        idle = self._idle.get()
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._connection_class(**self._settings)
        try:
            try:
                return _exchange(connection, command)
            except (redis.ConnectionError, redis.ReadOnlyError):
                # After a restart or a failover. Each change is conditional, so it is safe to send twice.
                connection.disconnect()
                return _exchange(connection, command)
        except BaseException:
            connection.disconnect()  # Or a reply that was not read would answer the next command.
            raise
        finally:
            idle.append(connection)

    def _prepare(self, create: bool) -> None:
        if (version := self._send("GET", _FORMAT_KEY)) is None:
            if not create:
                raise LedgerError(f"There is no ledger in {self._url.shown}. Check the database's number.")
            self._send("SET", _FORMAT_KEY, FORMAT, "NX")
            version = self._send("GET", _FORMAT_KEY)
        check_format(int(version), repr(self))
        for script in (_GET, _INSERT, _REPLACE, _DELETE):
            self._send("SCRIPT", "LOAD", script.text)
        try:
            info = self._send("INFO").decode(errors="replace").split()
        except redis.ResponseError:  # Some hosts forbid it.
            info = []
        for setting, (safe, risk) in _SETTINGS.items():
            if safe not in info:
                message = risk if info else f"Redis did not say how it is set up. Check {setting}. {risk}"
                log_event(logging.WARNING, "ledger_unsafe", message, ledger=self._url.shown, setting=setting)


_SETTINGS = {
    "appendonly": (
        "aof_enabled:1",
        "Without persistence, Redis loses records at a restart, and those writes can run again. "
        "Set appendonly yes and appendfsync always",
    ),
    "maxmemory-policy": (
        "maxmemory_policy:noeviction",
        "With eviction, Redis can drop records, and those writes can run again. Set maxmemory-policy noeviction",
    ),
}


def _exchange(connection: redis.Connection, command: tuple[Any, ...]) -> Any:
    connection.send_command(*command)
    return connection.read_response()


def _content(row: Row) -> tuple[bytes, bytes]:
    text = f"{row.token} {row.done:d} {len(row.body)} {row.body}"
    return text.encode() + row.result, b"" if row.ttl is None else b"%d" % math.ceil(row.ttl * 1000)


def _condition(token: str, updated_at: float | None) -> bytes:
    return (f" {token}" if updated_at is None else f" {updated_at:.6f} {token}").encode()


def _row(id: str, value: bytes, now: bytes) -> Row:
    created_at, updated_at, token, done, length, rest = value.split(b" ", 5)
    body, result = rest[: int(length)], rest[int(length) :]
    times = float(created_at), float(updated_at), float(now)
    return Row(id, token.decode(), done == b"1", body.decode(), result, *times)
