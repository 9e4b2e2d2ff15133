"""The tests reach loopback only. Other hosts appear here in simulated audit events, so no packet can leave."""

import socket
import subprocess
import sys

import pytest

from .support.offline import sitecustomize


@pytest.mark.parametrize("host", ["192.0.2.1", "2001:db8::1", "::ffff:192.0.2.1", "localhost.invalid", b"api.invalid"])
def test_another_host_is_refused(host):
    for event in ("socket.connect", "socket.sendto", "socket.sendmsg"):
        with pytest.raises(PermissionError, match="loopback only"):
            sys.audit(event, None, (host, 443))
    for event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        with pytest.raises(PermissionError, match="loopback only"):
            sys.audit(event, host)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_loopback_is_reached(host):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection((host, server.getsockname()[1])):
        server.accept()[0].close()


def test_a_refusal_comes_before_the_connection(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
        server.setblocking(False)
        with monkeypatch.context() as patch, pytest.raises(PermissionError):
            patch.setattr(sitecustomize, "is_loopback", lambda host: False)
            client.connect(server.getsockname())
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_process_that_a_test_starts_refuses_too():
    code = "import sys; sys.audit('socket.getaddrinfo', 'api.invalid')"
    assert "loopback only" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
