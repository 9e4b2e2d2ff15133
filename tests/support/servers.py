"""Throwaway Postgres, PgBouncer and Redis servers on loopback, as context managers and as session fixtures."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import pytest


class ProgramMissing(Exception):
    pass


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _server_port():
    """Below the range that the kernel hands out, where any client could take it before a start or restart."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", 10_000 + secrets.randbelow(22_000)))
            return probe.getsockname()[1]


class Server:
    """`with Server() as server:` runs it. `stop()` and `start()` keep its port and its data."""

    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGKILL
    user = None

    def __enter__(self):
        self.process = None
        self.directory = Path(tempfile.mkdtemp(prefix="bounded-server-"))
        try:
            self.prepare()
            self.port = _server_port()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self.stop(crash=True)
        shutil.rmtree(self.directory, ignore_errors=True)

    def prepare(self):
        pass

    def environment(self):
        return os.environ

    def start(self):
        log = self.directory / "server.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self.command(),
                stdout=output,
                stderr=output,
                cwd=self.directory,
                user=self.user,
                env=self.environment(),
            )
        deadline = time.monotonic() + 60
        while not self.is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{type(self).__name__} did not start:\n{log.read_text()}")
            time.sleep(0.01)

    def stop(self, *, crash=False):
        """With `crash`, the server gets no chance to save anything."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(self.crash_signal if crash else self.stop_signal)
            self.process.wait(60)

    def restart(self, *, crash=False):
        self.stop(crash=crash)
        self.start()


class PostgresServer(Server):
    """Keyword arguments are Postgres settings."""

    stop_signal = signal.SIGINT
    crash_signal = signal.SIGQUIT

    def __init__(self, **settings):
        self.settings = settings
        on_path = shutil.which("initdb")
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if not (on_path or debian):
            raise ProgramMissing("Postgres is not installed (apt-get install postgresql)")
        self.programs = Path(on_path or debian[-1]).resolve().parent
        # Postgres refuses to run as root.
        self.user = "nobody" if os.geteuid() == 0 else None

    @property
    def url(self):
        return f"postgresql://postgres@127.0.0.1:{self.port}/postgres"

    def new_database(self):
        """The URL of a new, empty database."""
        import psycopg

        name = f"test_{uuid4().hex}"
        with psycopg.connect(self.url, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    def emptied_database(self, name):
        """The URL of the one database of this name, with no tables or settings. This is far quicker than a new one."""
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            with suppress(psycopg.errors.DuplicateDatabase):
                connection.execute(f"CREATE DATABASE {name}")
            connection.execute(f"ALTER DATABASE {name} RESET ALL")
        with psycopg.connect(url := f"{self.url.rpartition('/')[0]}/{name}") as connection:
            own = "SELECT quote_ident(nspname) FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema)'"
            schemas = ", ".join(schema for (schema,) in connection.execute(own))
            connection.execute(f"DROP SCHEMA {schemas} CASCADE; CREATE SCHEMA public")
        return url

    def prepare(self):
        if self.user:
            shutil.chown(self.directory, self.user)
        options = ["-D", "data", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"]
        command = [self.programs / "initdb", *options]
        subprocess.run(command, check=True, capture_output=True, cwd=self.directory, user=self.user)

    def command(self):
        options = ["-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        return [self.programs / "postgres", *options, *(f"--{name}={value}" for name, value in self.settings.items())]

    def is_ready(self):
        command = [self.programs / "pg_isready", "-q", "-d", self.url]
        return subprocess.run(command, check=False).returncode == 0


class PgBouncer(Server):
    """In transaction mode, in front of a running `PostgresServer`. Keyword arguments are PgBouncer settings."""

    def __init__(self, postgres, **settings):
        self.program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
        if not self.program:
            raise ProgramMissing("PgBouncer is not installed (apt-get install pgbouncer)")
        self.postgres, self.user = postgres, postgres.user
        # Taking turns, the server connections make sure that a client's transactions do not stay on one of them.
        defaults = {"pool_mode": "transaction", "server_round_robin": 1, "max_client_conn": 500}
        self.settings = defaults | settings

    @property
    def url(self):
        return self.in_front_of(self.postgres.url)

    def in_front_of(self, url):
        """The URL that reaches the same database through this pooler."""
        return url.replace(f":{self.postgres.port}/", f":{self.port}/")

    def prepare(self):
        if self.user:
            shutil.chown(self.directory, self.user)

    def command(self):
        listening = {"listen_addr": "127.0.0.1", "listen_port": self.port, "unix_socket_dir": ""}
        # Idle connections to the many test databases would use up those that Postgres allows.
        settings = {**listening, "auth_type": "any", "server_idle_timeout": 3, **self.settings}
        lines = ["[databases]", f"* = host=127.0.0.1 port={self.postgres.port} user=postgres", "[pgbouncer]"]
        lines += [f"{name} = {value}" for name, value in settings.items()]
        (self.directory / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        return [self.program, "pgbouncer.ini"]

    def is_ready(self):
        command = [self.postgres.programs / "pg_isready", "-q", "-d", self.url]
        return subprocess.run(command, check=False).returncode == 0


class RedisServer(Server):
    """Durable by default. Keyword arguments are Redis settings, with `_` for `-`."""

    def __init__(self, **settings):
        if not shutil.which("redis-server"):
            raise ProgramMissing("Redis is not installed (apt-get install redis-server)")
        self.settings = {"appendonly": "yes", "appendfsync": "always", "save": "", **settings}

    @property
    def url(self):
        return f"redis://127.0.0.1:{self.port}/0"

    def command(self):
        settings = {"bind": "127.0.0.1", "port": self.port, **self.settings}
        pairs = ((f"--{name.replace('_', '-')}", str(value)) for name, value in settings.items())
        return ["redis-server", *(word for pair in pairs for word in pair)]

    def is_ready(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port), timeout=5) as connection:
                connection.sendall(b"PING\r\n")
                return connection.recv(64).startswith((b"+PONG", b"-NOAUTH"))
        except OSError:
            return False


def server_or_skip(kind, **settings):
    try:
        return kind(**settings)
    except ProgramMissing as missing:
        pytest.skip(str(missing))


# No test cuts the power, so the shared servers do not wait for the disk.
@pytest.fixture(scope="session")
def postgres_server():
    with server_or_skip(PostgresServer, fsync="off") as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres_server):
    with server_or_skip(PgBouncer, postgres=postgres_server) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with server_or_skip(RedisServer, appendfsync="no") as server:
        yield server
