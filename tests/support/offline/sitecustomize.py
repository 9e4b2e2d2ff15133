"""Makes this process refuse to connect to, send to or look up any host but loopback.

Some clients ignore `base_url`, and would call the real service. tests/conftest.py imports this file, and puts its
folder on PYTHONPATH so that every Python process that a test starts imports it too. It sees Python's sockets, and not
those of C libraries such as libpq and gRPC.
"""

import ipaddress
import sys

# For each audit event of the socket module, the position of the address or host among its arguments.
_ADDRESS_AT = {"socket.connect": 1, "socket.sendto": 1, "socket.sendmsg": 1}
_HOST_AT = {"socket.getaddrinfo": 0, "socket.gethostbyname": 0, "socket.gethostbyaddr": 0}


def is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    if host in (None, "", "localhost"):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _refuse_other_hosts(event, arguments):
    if event in _HOST_AT:
        host = arguments[_HOST_AT[event]]
    elif event in _ADDRESS_AT and isinstance(address := arguments[_ADDRESS_AT[event]], tuple):  # Else it is a path.
        host = address[0]
    else:
        return
    if not is_loopback(host):
        raise PermissionError(f"The tests may reach loopback only, not {host!r}.")


sys.addaudithook(_refuse_other_hosts)
