"""A TCP relay on loopback between a ledger and its test server. It counts, delays, falls silent or loses a reply."""

import select
import socket
import socketserver
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit


class Relay(socketserver.ThreadingTCPServer):
    """`latency` is the seconds that it adds to each round trip."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, url, latency=0):
        super().__init__(("127.0.0.1", 0), _Pipe)
        self.target = urlsplit(url).port
        self.url = url.replace(f":{self.target}/", f":{self.server_address[1]}/")
        self.latency = latency
        self.connections = self.round_trips = 0
        self.lose_next_reply = False
        self.passing = threading.Event()  # While it is clear, connections stay open and nothing gets through.
        self.passing.set()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.passing.set()
        self.shutdown()
        self.server_close()


def relay_until_told(url, latency, pipe):
    """For a process of its own. It sends the relay's URL, and ends at any answer."""
    with Relay(url, latency) as relay:
        pipe.send(relay.url)
        pipe.recv()


class _Pipe(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client, last = self.server, self.request, None
        relay.connections += 1
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", relay.target)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                relay.passing.wait()
                if source is server and relay.lose_next_reply:
                    relay.lose_next_reply = False
                    return
                if source is client and last is not client:
                    relay.round_trips += 1
                    time.sleep(relay.latency)
                (server if source is client else client).sendall(data)
                last = source
