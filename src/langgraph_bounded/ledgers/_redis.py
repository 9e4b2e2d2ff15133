"""A ledger in Redis: a string per write and a set of the unfinished ones, changed only by scripts."""

from __future__ import annotations

import hashlib
import logging
import math
import re
from collections.abc import Sequence
from typing import Any

import redis
from redis.connection import parse_url
from redis.exceptions import NoPermissionError, NoScriptError

from .._errors import LedgerError
from .._shared.log import log_event, printable
from ._ledger import Ledger
from ._process import PerProcess
from ._record import FORMAT, Row, check_format
from ._threads import CONNECT_SECONDS, REQUEST_SECONDS, Permits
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
}

# Managed hosts forbid CONFIG, but seldom INFO. Before Redis 7, INFO takes one section at a time.
_ASK_SETTINGS = (("INFO", "persistence"), ("INFO", "memory"))
_FIELDS = {
    "appendonly": (b"aof_enabled:", b"aof_enabled:1"),
    "maxmemory-policy": (b"maxmemory_policy:", b"maxmemory_policy:noeviction"),
}
_RISKS = {
    "appendonly": "Without persistence, a restart loses records: set appendonly yes and appendfsync always.",
    "maxmemory-policy": "With eviction, a full server drops records: set maxmemory-policy noeviction.",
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
# KEYS are the writes' keys, and ARGV their tokens.
_RENEW = _Script(f"""{_NOW}
    local renewed = {{}}
    for index, key in ipairs(KEYS) do
        local value = redis.call('GET', key)
        if value and value:sub(37, 68) == ARGV[index] then
            redis.call('SET', key, value:sub(1, 18) .. now .. value:sub(37))
            renewed[#renewed + 1] = ARGV[index]
        end
    end
    return renewed""")
# Tries each command that the ledger uses, and leaves nothing behind. It returns those that fail, each with its error.
_TRY_COMMANDS = _Script("""
    local key, set, failed = KEYS[1], KEYS[2], {}
    local function try(name, ...)
        local reply = redis.pcall(name, ...)
        if type(reply) == 'table' and reply.err then failed[#failed + 1] = {name, reply.err} end
    end
    try('TIME') try('SMEMBERS', key) try('GET', key)
    if ARGV[1] == 'and writing' then
        try('GETRANGE', key, '0', '0') try('SET', key, '', 'XX') try('DEL', key) try('SREM', set, key)
        if #failed == 0 then try('SADD', set, key) redis.pcall('SREM', set, key) end
    end
    return failed""")
_NO_PERMISSION = re.compile(r"NOPERM|ACL|can't (run|access)|unknown (redis )?command", re.IGNORECASE)
_CLUSTER = re.compile(r"cluster|crossslot|moved", re.IGNORECASE)


class RedisLedger(Ledger):
    _requests_at_once = 32
    _leases_per_request = 500

    def __init__(self, url: ServerUrl, *, create: bool, accept_loss: bool) -> None:
        self._url, self._address, self._accept_loss = url, url.full, accept_loss
        if not (url.path.strip("/") or "0").isdecimal():
            raise ValueError(f"A Redis URL ends with the database's number, such as /0, but not {url.shown}.")
        try:
            self._settings: dict[str, Any] = _DEFAULTS | parse_url(url.full) | {"decode_responses": False}
            self._connection_class = self._settings.pop("connection_class", redis.Connection)
            self._most_connections = min(max(int(self._settings.pop("max_connections")), 1), 1000)
            self._seconds_for_a_connection = float(self._settings.pop("timeout", CONNECT_SECONDS))
            self._connection_class(**self._settings)
        except (TypeError, ValueError, redis.RedisError):
            raise url.refused() from None
        # These are plain connections, because redis-py's client and pool cost more per command than the round trip.
        self._pool = PerProcess[tuple[Permits, list[redis.Connection]]](lambda: (Permits(self._most_connections), []))
        try:
            self._ask(self._prepare, create)
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<Ledger {self._url.shown}>"

    def insert(self, row: Row) -> Row:
        # A row that is not done is a guarded write's claim. The others are quotas' counts, and outcomes.
        is_checked = not (row.done or self._accept_loss)
        insert = ("EVAL", _INSERT.text, 2, _WRITE_PREFIX + row.id, _UNFINISHED_KEY, *_content(row))
        # Settings change with a restart, a failover or CONFIG SET, so each claim asks, in its own round trip.
        *info, reply = self._send_all(*(_ASK_SETTINGS if is_checked else ()), insert)
        if unsafe := [_RISKS[name] for name, is_safe in _settings_in(info).items() if not is_safe]:
            self.delete(row.id, row.token)
            raise LedgerError(
                f"The write did not run, because {self._url.shown} can forget it, and it could then run twice. "
                f"{' '.join(unsafe)} To take that risk, use open_ledger(url, accept_loss=True)."
            )
        now, _, found = reply.partition(b" ")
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
        _, idle = self._pool.get()
        for connection in idle.copy():
            connection.disconnect()

    def _renew_leases(self, rows: Sequence[Row]) -> set[str]:
        keys, tokens = [_WRITE_PREFIX + row.id for row in rows], [row.token for row in rows]
        return {token.decode() for token in self._evaluate(_RENEW, len(keys), *keys, *tokens)}

    def _run(self, script: _Script, id: str, *values: bytes) -> Any:
        return self._evaluate(script, b"2", (_WRITE_PREFIX + id).encode(), _UNFINISHED_KEY, *values)

    def _evaluate(self, script: _Script, *arguments: object) -> Any:
        try:
            return self._send(b"EVALSHA", script.sha, *arguments)
        except NoScriptError:
            return self._send(b"EVAL", script.text, *arguments)

    def _send(self, *command: Any) -> Any:
        return self._send_all(command)[0]

    def _send_all(self, *commands: tuple[Any, ...]) -> list[Any]:
        permits, idle = self._pool.get()
        if not permits.acquire(self._seconds_for_a_connection):
            raise TimeoutError(f"all {self._most_connections} connections are waiting for the server")
        try:
            connection = idle.pop()
        except IndexError:
            connection = self._connection_class(**self._settings)
        try:
            try:
                return _exchange(connection, commands)
            except (redis.ConnectionError, redis.ReadOnlyError):
                # The server has restarted or failed over. Each change is conditional, so it is safe to send twice.
                connection.disconnect()
                return _exchange(connection, commands)
        except BaseException:
            connection.disconnect()  # Otherwise a reply that was not read would answer the next command.
            raise
        finally:
            idle.append(connection)
            permits.release()

    def _prepare(self, create: bool) -> None:
        try:
            version = self._send("GET", _FORMAT_KEY)
            self._check_commands(writing=create)
        except redis.RedisError as error:
            if isinstance(error, redis.ResponseError) and _CLUSTER.search(f"{type(error).__name__} {error}"):
                raise LedgerError(
                    f"{self._url.shown} is a Redis Cluster, which cannot hold a ledger: a write changes two keys "
                    "at once. Use a Redis without cluster mode, or Postgres."
                ) from error
            raise
        if version is None:
            if not create:
                raise LedgerError(f"There is no ledger in {self._url.shown}. Check the database's number.")
            self._send("SET", _FORMAT_KEY, FORMAT, "NX")
            version = self._send("GET", _FORMAT_KEY)
        check_format(int(version), repr(self))
        if not self._accept_loss:
            self._warn_of_hidden_settings()

    def _check_commands(self, *, writing: bool) -> None:
        """Load the scripts, and refuse a user who may not run them, so that this does not first show in a write."""
        arguments = (2, _WRITE_PREFIX + "trial", _UNFINISHED_KEY, "and writing" if writing else "only reading")
        try:
            for script in (_GET, _INSERT, _REPLACE, _DELETE, _RENEW, _TRY_COMMANDS):
                self._send("SCRIPT", "LOAD", script.text)
            self._send("EVAL", _TRY_COMMANDS.text, *arguments)  # This is used after the server has restarted.
            failed = self._send("EVALSHA", _TRY_COMMANDS.sha, *arguments)
        except redis.ResponseError as error:
            if isinstance(error, NoPermissionError) or _NO_PERMISSION.search(str(error)):
                raise self._not_allowed(f"SCRIPT LOAD, EVAL and EVALSHA ({printable(error)})") from error
            raise
        # A server that is full or read-only fails too, but that may pass.
        if refused := [
            name.decode() for name, error in failed if _NO_PERMISSION.search(error.decode(errors="replace"))
        ]:
            raise self._not_allowed(", ".join(refused))

    def _not_allowed(self, commands: str) -> LedgerError:
        return LedgerError(
            f"The ledger needs {commands}, which {self._url.shown} does not allow this user. "
            "Allow that, on the keys bounded:*, with ACL SETUSER."
        )

    def _warn_of_hidden_settings(self) -> None:
        told = _settings_in(self._send_all(*_ASK_SETTINGS, ("GET", _FORMAT_KEY))[:-1])
        for name in sorted(_RISKS.keys() - told):
            message = f"Redis does not say whether it can forget a write, so check it yourself. {_RISKS[name]}"
            log_event(logging.WARNING, "ledger_unsafe", message, ledger=self._url.shown, setting=name)


def _settings_in(info: list[Any]) -> dict[str, bool]:
    """Whether each setting is safe, of those that the replies to `_ASK_SETTINGS` tell."""
    text = b"".join(reply for reply in info if isinstance(reply, bytes))
    return {name: safe in text for name, (field, safe) in _FIELDS.items() if field in text}


def _exchange(connection: redis.Connection, commands: Sequence[tuple[Any, ...]]) -> list[Any]:
    """The replies, in one round trip. Only the last command must succeed: any other may give `None`."""
    connection.send_packed_command(connection.pack_commands(commands))
    replies = []
    for _ in commands[:-1]:
        try:
            replies.append(connection.read_response())
        except redis.ResponseError:
            replies.append(None)
    return [*replies, connection.read_response()]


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
