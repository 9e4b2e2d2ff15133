"""A TCP relay on loopback between a ledger and its test server. It counts, and can lose a reply."""

import select
import socket
import socketserver
import threading
from urllib.parse import urlsplit


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), _Pipe)
        self.target = urlsplit(url).port
        self.url = url.replace(f":{self.target}/", f":{self.server_address[1]}/")
        self.connections = self.round_trips = 0
        self.lose_next_reply = False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Pipe(socketserver.BaseRequestHandler):
    def handle(self):
        relay, client, last = self.server, self.request, None
        relay.connections += 1
        with socket.create_connection(("127.0.0.1", relay.target)) as server:
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if source is server and relay.lose_next_reply:
                    relay.lose_next_reply = False
                    return
                relay.round_trips += source is client and last is not client
                (server if source is client else client).sendall(data)
                last = source
