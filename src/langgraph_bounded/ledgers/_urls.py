"""Ledger URLs as people write them. No error here quotes what could be a password."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from .._shared.log import printable

FORMS = "memory://, sqlite:///path, postgresql://host/database or redis://host"

_QUERY = re.compile(r"\?(?=\w+=)")
_LOGIN = ("user", "username", "password")
_HOST = re.compile(r"(\[[^\]]+\]|[^:\[\]\s]*)(:\d{0,5})?")


class ServerUrl(NamedTuple):
    full: str
    """With the password. Only for the driver."""
    shown: str
    path: str
    options: tuple[str, ...]

    def __repr__(self) -> str:
        return self.shown

    def refused(self) -> ValueError:
        """For when the driver cannot read the URL. Its own message might quote the password."""
        return ValueError(
            f"The ledger URL {self.shown} is not valid. Check its host, port and options "
            f"({printable(', '.join(self.options)) or 'it has none'})."
        )


def split_scheme(url: object) -> tuple[str, str]:
    """The scheme, less any SQLAlchemy driver, and what follows `://`."""
    if not isinstance(url, str):
        raise TypeError(f"The ledger URL must be a str, not {type(url).__name__}. Use {FORMS}.")
    if not (found := re.fullmatch(r"([a-z][a-z0-9]*)(\+\w+)?://(.*)", url.strip(), re.I | re.S)):
        raise ValueError(f"The ledger URL has no scheme. Use {FORMS}.")
    scheme, driver = found[1].lower(), (found[2] or "").lower()
    # After "redis", a suffix asks for another kind of connection, and must not be dropped.
    return scheme + driver if scheme.startswith("redis") else scheme, found[3]


def sqlite_path(rest: str) -> Path:
    if not rest.startswith("/") or rest == "/":
        raise ValueError(
            "A SQLite URL is sqlite:///writes.db for a relative path, or sqlite:////data/writes.db for an absolute one."
        )
    if _QUERY.search(rest):
        raise ValueError("A SQLite ledger takes no options. Remove the URL's ? and what follows it.")
    return Path(unquote(rest[1:])).expanduser().resolve()


def server_url(scheme: str, rest: str) -> ServerUrl:
    """Escapes what a password has left unescaped, which a driver would take for the host and then print."""
    address, *query = _QUERY.split(rest, maxsplit=1)
    login, at, place = address.rpartition("@")
    hosts, slash, path = place.removesuffix("?").partition("/")
    options = [option.partition("=") for text in query for option in text.split("&")]
    # A password with a ? in it leaves its own start as the host, and the real host in an option.
    is_cut_short = not slash and any("@" in name + value and name not in _LOGIN for name, _, value in options)
    if is_cut_short or not all(_HOST.fullmatch(host) for host in hosts.split(",")):
        raise ValueError(
            f"The ledger URL's host or port is not valid. Write {scheme}://user:password@host:port/database, "
            "with special characters in the password percent-encoded."
        )
    user, colon, password = login.partition(":")
    pairs = [(name, _escaped(value)) for name, equals, value in options if equals]
    full = f"{scheme}://{_escaped(user)}{colon}{_escaped(password)}{at}{hosts}{slash}{path}"
    if pairs:
        full += "?" + "&".join(f"{name}={value}" for name, value in pairs)
    shown = printable(f"{scheme}://{hosts}{slash}{path}")
    if any(name and not equals for name, equals, _ in options):
        raise ValueError(f"Each option of the ledger URL {shown} must be name=value. Write a & in one as %26.")
    return ServerUrl(full, shown, path, tuple(name for name, _ in pairs))


def _escaped(text: str) -> str:
    return quote(unquote(text), safe="")
