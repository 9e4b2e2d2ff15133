"""A ledger in Postgres. Each operation is one statement, committed in the same round trip."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import psycopg

from .._errors import LedgerError
from .._shared.log import log_event
from ._postgres_connections import MOST_CONNECTIONS, Connection, Connections, settings_of
from ._process import PerProcess
from ._record import FORMAT, Row, check_format
from ._sql import GET, INSERT, REPLACE, SWEEP_ROWS, SqlLedger
from ._urls import ServerUrl

_BEGIN_CREATING = f"BEGIN ISOLATION LEVEL READ COMMITTED; SELECT pg_advisory_xact_lock({int.from_bytes(b'bounded')})"
_SCHEMA = f"""
    CREATE TABLE IF NOT EXISTS bounded_format (version integer NOT NULL);
    INSERT INTO bounded_format SELECT {FORMAT} WHERE NOT EXISTS (SELECT FROM bounded_format);
    CREATE TABLE IF NOT EXISTS bounded_writes (
        id text COLLATE "C" PRIMARY KEY,
        token text NOT NULL,
        done boolean NOT NULL,
        created_at float8 NOT NULL,
        updated_at float8 NOT NULL,
        expires_at float8,
        body text NOT NULL,
        result bytea NOT NULL
    );
    CREATE INDEX IF NOT EXISTS bounded_writes_unfinished ON bounded_writes (created_at) WHERE NOT done;
    CREATE INDEX IF NOT EXISTS bounded_writes_expiry ON bounded_writes (expires_at)
        WHERE expires_at IS NOT NULL"""
# The schema whose ledger this role finds, if any, and the one in which it would begin a ledger.
_OWN_SCHEMA = """
    SELECT (
        SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE relname = 'bounded_format' AND nspname = ANY (current_schemas(false))
        ORDER BY array_position(current_schemas(false), nspname) LIMIT 1
    ), current_schema()::text"""
# The ledgers from which "$user" parts this role: it has led this role to its own schema, or other roles to theirs.
# Or one that its search path names, and that Postgres passes over without a word because the role may not use it.
_OTHER_SCHEMAS = """
    SELECT nspname::text FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
    WHERE relname = 'bounded_format' AND nspname::text <> $1 AND (
        $1 = current_user::text AND current_setting('search_path') ~* '[$]user'
        OR nspname IN (SELECT rolname FROM pg_roles) AND current_setting('search_path') ~* '^[ "]*[$]user'
        OR NOT has_schema_privilege(relnamespace, 'USAGE')
            AND nspname::text IN (SELECT btrim(unnest(string_to_array(current_setting('search_path'), ',')), ' "'))
    ) ORDER BY 1"""
_SHARE_A_SCHEMA = (
    "A write could run once in each. Name the schema that is meant: add ?options=-csearch_path%3DSCHEMA to the URL, "
    "or run ALTER ROLE ... SET search_path = SCHEMA. The role needs USAGE on it"
)

_NOW = "date_part('epoch', now())"
# These two are single statements, so that a claim and a save each take one round trip.
_FIND_OR_INSERT = f"WITH made AS ({INSERT}) {GET} UNION ALL SELECT * FROM made"
_SWEEP_AND_REPLACE = f"""
    WITH swept AS (
        DELETE FROM bounded_writes WHERE id = ANY (ARRAY(
            SELECT id FROM bounded_writes WHERE expires_at <= $now
            ORDER BY expires_at LIMIT {SWEEP_ROWS} FOR UPDATE SKIP LOCKED
        ))
    ) {REPLACE}"""
_RENEW = """
    UPDATE bounded_writes SET updated_at = $now FROM unnest($1::text[], $2::text[]) AS held (held_id, held_token)
    WHERE id = held_id AND token = held_token RETURNING token"""


class PostgresLedger(SqlLedger):
    _requests_at_once = MOST_CONNECTIONS
    _leases_per_request = 1000

    def __init__(self, url: ServerUrl, *, create: bool) -> None:
        self._url, self._address = url, url.full
        settings = settings_of(url)
        self._connections = PerProcess(lambda: Connections(settings))
        self._ask(self._prepare, settings, create)
        self._ask(self._connections.get().open)

    def __repr__(self) -> str:
        return f"<Ledger {self._url.shown}>"

    def close(self) -> None:
        super().close()
        self._connections.get().close()

    def _renew_leases(self, rows: Sequence[Row]) -> set[str]:
        return {token for (token,) in self._execute(_RENEW, [row.id for row in rows], [row.token for row in rows])}

    def _execute(self, statement: str, *values: object) -> list[Any]:
        return self._connections.get().execute(statement.replace("$now", _NOW), values)

    def _find_or_insert(self, *values: object) -> list[Any]:
        return self._execute(_FIND_OR_INSERT, *values)

    def _sweep_and_replace(self, *values: object) -> list[Any]:
        return self._execute(_SWEEP_AND_REPLACE, *values)

    def _prepare(self, settings: dict[str, Any], create: bool) -> None:
        with Connection.connect(**settings) as connection:
            connection.configure()
            # Looking first lets a role without CREATE use a ledger that is there.
            [(schema, _)] = connection.run(_OWN_SCHEMA)
            if schema is None and not create:
                raise LedgerError(f"There is no ledger in {self._url.shown}. Check the database and the search_path.")
            if schema is None:
                self._create(connection)
            elif clash := _clash(psycopg.RawCursor(connection), schema):
                log_event(logging.WARNING, "ledger_unsafe", clash, ledger=self._url.shown, setting="search_path")
            [(version,)] = connection.run("SELECT max(version) FROM bounded_format")
            check_format(version, repr(self))

    def _create(self, connection: Connection) -> None:
        """It looks again under a lock, so that of two roles that start together only one begins a ledger."""
        cursor = psycopg.RawCursor(connection)
        cursor.execute(_BEGIN_CREATING)
        [(found, schema)] = cursor.execute(_OWN_SCHEMA)
        if found is None:
            if clash := _clash(cursor, schema):
                raise LedgerError(f"A second ledger was not begun in {self._url.shown}. {clash}.")
            cursor.execute(_SCHEMA)
        cursor.execute("COMMIT")


def _clash(cursor: psycopg.RawCursor[Any], schema: str) -> str | None:
    """What is wrong with a ledger in `schema`, if other roles of the database would use another."""
    if others := ", ".join(repr(name) for (name,) in cursor.execute(_OTHER_SCHEMAS, [schema])):
        return f"This role's search_path leads to {schema!r}, but there is a ledger in {others}. {_SHARE_A_SCHEMA}"
    return None
