"""A loopback HTTP server that follows a script, down to the bytes, and counts the requests it read."""

import json
import socket
import socketserver
import ssl
import struct
import subprocess
import tempfile
import threading
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from http.client import parse_headers


def _head(status, headers):
    lines = [f"HTTP/1.1 {status} Scripted", "connection: close", *(f"{k}: {v}" for k, v in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode("latin-1")


def raw(data):
    return lambda connection: connection.sendall(data)


def reply(status, body=None, headers=None):
    content = body if isinstance(body, bytes) else json.dumps(body or {}).encode()
    standard = {"content-type": "application/json", "content-length": len(content)}
    return raw(_head(status, standard | (headers or {})) + content)


def stream(*chunks, kind="text/event-stream", cut=False):
    """A chunked 200. With `cut`, the connection closes before the last chunk."""
    body = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in chunks)
    head = _head(200, {"content-type": kind, "transfer-encoding": "chunked"})
    return raw(head + body + (b"" if cut else b"0\r\n\r\n"))


def event(data, name=None):
    return (f"event: {name}\n" if name else "").encode() + f"data: {json.dumps(data)}\n\n".encode()


def hang_up(connection):
    """Close without a word."""


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def stall(connection):
    """Say nothing until the client leaves."""
    connection.recv(1)


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(OSError):
            if self.rfile.peek(1)[:1] == b"\x16":  # A TLS greeting on a plain port.
                return self.server.next_action()(self.connection)
            if not self.rfile.readline():
                return None
            self.rfile.read(int(parse_headers(self.rfile).get("content-length", 0)))
            action = self.server.next_action()
            self.rfile.close()
            return action(self.connection)


class Server(socketserver.ThreadingTCPServer):
    """`with Server(*script) as server:` answers each request with the next action, the last one for ever.

    With `then_refuse`, it stops listening once the script is used up.
    """

    daemon_threads = True

    def __init__(self, *script, tls=False, then_refuse=False):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.then_refuse, self.requests = script, then_refuse, 0
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        if tls:
            self.socket = _self_signed().wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def next_action(self):
        self.requests += 1
        if self.then_refuse and self.requests == len(self.script):
            self.shutdown()
            self.socket.close()
        return self.script[min(self.requests, len(self.script)) - 1]


@cache
def _self_signed():
    with tempfile.TemporaryDirectory() as directory:
        command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out certificate"
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(f"{directory}/certificate", f"{directory}/key")
        return context


@contextmanager
def serving(*script, **options):
    with Server(*script, **options) as server:
        yield server.url


@contextmanager
def refusing():
    """The URL of a port that is held, so that nothing else takes it, but not listened on."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


@contextmanager
def never_accepting():
    """The URL of a port whose backlog is full, so that connecting to it times out."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener, ExitStack() as waiting:
        with suppress(TimeoutError):
            while True:
                waiting.enter_context(socket.create_connection(listener.getsockname(), timeout=0.02))
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
