"""A ledger in Redis: a string per write and a set of the unfinished ones, changed only by scripts."""

from __future__ import annotations

import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis
from redis.connection import parse_url

from .._errors import LedgerError
from .._shared.log import log_event
from ._ledger import Ledger
from ._record import FORMAT, Row, check_format
from ._threads import CONNECT_SECONDS, REQUEST_SECONDS
from ._urls import ServerUrl

_FORMAT_KEY = b"bounded:format"
_UNFINISHED_KEY = b"bounded:unfinished"
_WRITE_PREFIX = "bounded:write:"

_DEFAULTS = {
    "socket_timeout": REQUEST_SECONDS,
    "socket_connect_timeout": CONNECT_SECONDS,
    "socket_keepalive": True,
    "protocol": 2,
    "max_connections": 50,
    "timeout": CONNECT_SECONDS,  # For a free connection.
}

# Managed hosts forbid CONFIG, but seldom INFO. Before Redis 7, INFO takes one section at a time.
_ASK_SETTINGS = (("INFO", "persistence"), ("INFO", "memory"))
# For each setting: its field in INFO, its safe value, and what to do about any other.
_SETTINGS = {
    "appendonly": (b"aof_enabled:", b"1", "A restart loses records without appendonly yes."),
    "maxmemory-policy": (
        b"maxmemory_policy:",
        b"noeviction",
        "A full server drops records without maxmemory-policy noeviction.",
    ),
}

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

_GET = f"{_NOW} return now .. (redis.call('GET', KEYS[1]) or '')"
_INSERT = f"""{_NOW}
    local found = redis.call('GET', KEYS[1])
    if found then return now .. found end
    local created_at = now {_WRITE}
    return now"""
_REPLACE = f"{_MATCH} {_NOW} local created_at = head:sub(1, 18) {_WRITE} return 1"
_DELETE = f"{_MATCH} redis.call('SREM', KEYS[2], KEYS[1]) return redis.call('DEL', KEYS[1])"
# KEYS are the writes' keys, and ARGV their tokens.
_RENEW = f"""{_NOW}
    local renewed = {{}}
    for index, key in ipairs(KEYS) do
        local value = redis.call('GET', key)
        if value and value:sub(37, 68) == ARGV[index] then
            redis.call('SET', key, value:sub(1, 18) .. now .. value:sub(37))
            renewed[#renewed + 1] = ARGV[index]
        end
    end
    return renewed"""
# Tries each command that the ledger uses, and leaves nothing behind. It returns those that fail, each with its error.
_TRY_COMMANDS = """
    local key, set, failed = KEYS[1], KEYS[2], {}
    local function try(name, ...)
        local reply = redis.pcall(name, ...)
        if type(reply) == 'table' and reply.err then failed[#failed + 1] = {name, reply.err} end
    end
    try('TIME') try('SMEMBERS', key) try('GET', key) try('GETRANGE', key, '0', '0')
    try('SET', key, '', 'XX') try('DEL', key) try('SREM', set, key)
    if #failed == 0 then try('SADD', set, key) redis.pcall('SREM', set, key) end
    return failed"""
_NO_PERMISSION = re.compile(rb"NOPERM|ACL|can't (run|access)|unknown (redis )?command", re.IGNORECASE)
_CLUSTER = re.compile(r"cluster|crossslot|moved", re.IGNORECASE)

_Command = tuple[Any, ...]


class RedisLedger(Ledger):
    _requests_at_once = 32
    _leases_per_request = 500

    def __init__(self, url: ServerUrl, *, create: bool, accept_loss: bool) -> None:
        self._url, self._address, self._accept_loss = url, url.full, accept_loss
        if not (url.path.strip("/") or "0").isdecimal():
            raise ValueError(f"A Redis URL ends with the database's number, such as /0, but not {url.shown}.")
        try:
            self._pool = redis.BlockingConnectionPool(**_DEFAULTS | parse_url(url.full) | {"decode_responses": False})
            self._pool.connection_class(**self._pool.connection_kwargs)  # This refuses an option that is not known.
        except (TypeError, ValueError, redis.RedisError):
            raise url.refused() from None
        try:
            self._ask(self._prepare, create)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<Ledger {self._url.shown}>"

    def insert(self, row: Row) -> Row:
        # A row that is not done is a guarded write's claim. The others are quotas' counts, and outcomes.
        # Settings change with a restart, a failover or CONFIG SET, so each claim asks for them.
        questions = () if row.done or self._accept_loss else _ASK_SETTINGS
        reply, info = self._send_with(questions, _script(_INSERT, row.id, *_content(row)))
        if risks := [risk for field, safe, risk in _SETTINGS.values() if field in info and field + safe not in info]:
            self.delete(row.id, row.token)
            raise LedgerError(
                f"The write did not run, because {self._url.shown} can forget it, and it could then run twice. "
                f"{' '.join(risks)} Set Redis up so, or take the risk with open_ledger(url, accept_loss=True)."
            )
        now, _, found = reply.partition(b" ")
        return _row(row.id, found, now) if found else Row(*row[:5], float(now), float(now), float(now))

    def replace(self, row: Row, token: str, updated_at: float | None = None) -> bool:
        return bool(self._send(*_script(_REPLACE, row.id, *_content(row), _condition(token, updated_at))))

    def delete(self, id: str, token: str, updated_at: float | None = None) -> bool:
        return bool(self._send(*_script(_DELETE, id, _condition(token, updated_at))))

    def get(self, id: str) -> Row | None:
        now, _, found = self._send(*_script(_GET, id)).partition(b" ")
        return _row(id, found, now) if found else None

    def unfinished(self) -> list[Row]:
        ids = [key.decode().removeprefix(_WRITE_PREFIX) for key in self._send("SMEMBERS", _UNFINISHED_KEY)]
        return [row for row in map(self.get, ids) if row and not row.done]

    def close(self) -> None:
        super().close()
        self._pool.disconnect()

    def _renew_leases(self, rows: Sequence[Row]) -> set[str]:
        keys, tokens = [_WRITE_PREFIX + row.id for row in rows], [row.token for row in rows]
        return {token.decode() for token in self._send("EVAL", _RENEW, len(keys), *keys, *tokens)}

    def _send(self, *command: Any) -> Any:
        return self._send_with((), command)[0]

    def _send_with(self, questions: Sequence[_Command], command: _Command) -> tuple[Any, bytes]:
        """The reply to `command`, and the text of those `questions` that the server answers, in one round trip."""
        connection = self._pool.get_connection()
        try:
            try:
                return _exchange(connection, questions, command)
            except (redis.ConnectionError, redis.ReadOnlyError):
                # The server has restarted or failed over. Each change is conditional, so it is safe to send twice.
                connection.disconnect()
                return _exchange(connection, questions, command)
        except BaseException:
            connection.disconnect()  # Otherwise a reply that was not read would answer the next command.
            raise
        finally:
            self._pool.release(connection)

    def _prepare(self, create: bool) -> None:
        try:
            version, info = self._send_with(_ASK_SETTINGS, ("GET", _FORMAT_KEY))
            failed = self._send(*_script(_TRY_COMMANDS, "trial"))
        except redis.ResponseError as error:
            if _CLUSTER.search(f"{type(error).__name__} {error}"):
                raise LedgerError(
                    f"{self._url.shown} is a Redis Cluster, which cannot hold a ledger: a write changes two keys "
                    "at once. Use a Redis without cluster mode, or Postgres."
                ) from error
            raise
        # A missing permission must not first show in a write. A full or read-only server fails too, but that may pass.
        if create and (refused := b", ".join(name for name, error in failed if _NO_PERMISSION.search(error))):
            raise LedgerError(
                f"The ledger needs {refused.decode()}, which {self._url.shown} does not allow this user. "
                "Allow that, on the keys bounded:*, with ACL SETUSER."
            )
        if version is None:
            if not create:
                raise LedgerError(f"There is no ledger in {self._url.shown}. Check the database's number.")
            self._send("SET", _FORMAT_KEY, FORMAT, "NX")
            version = self._send("GET", _FORMAT_KEY)
        check_format(int(version), repr(self))
        for name, (field, _, risk) in _SETTINGS.items():
            if field not in info and not self._accept_loss:
                message = f"Redis does not say whether it can forget a write, so check it yourself. {risk}"
                log_event(logging.WARNING, "ledger_unsafe", message, ledger=self._url.shown, setting=name)


def _exchange(connection: redis.Connection, questions: Sequence[_Command], command: _Command) -> tuple[Any, bytes]:
    connection.send_packed_command(connection.pack_commands([*questions, command]))
    answers = b""
    for _ in questions:
        with suppress(redis.ResponseError):
            answers += connection.read_response()
    return connection.read_response(), answers


def _script(text: str, id: str, *values: bytes) -> _Command:
    return "EVAL", text, 2, _WRITE_PREFIX + id, _UNFINISHED_KEY, *values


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
