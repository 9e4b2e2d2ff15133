"""Sockets, asyncio, groups, wrappers and plain bugs."""

import asyncio
import json
import socket
import subprocess
from functools import partial
from unittest.mock import patch
from urllib.parse import urlsplit

import requests

from ..server import never_accepting, refusing, reply, serving
from .case import SYSTEMIC, SYSTEMIC_SAFE, TRANSIENT, TRANSIENT_SAFE, Case
from .clients import with_async_httpx, with_requests, with_urllib


def address(url):
    return "127.0.0.1", urlsplit(url).port


def read_from_silence():
    near, far = socket.socketpair()
    with near, far:
        near.settimeout(0.01)
        near.recv(1)


def write_to_closed():
    near, far = socket.socketpair()
    far.close()
    with near:
        near.send(b"x")


async def two_addresses(url):
    hosts = ("127.0.0.1", "127.0.0.2")
    found = [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, address(url)[1])) for host in hosts]
    with socket.socket() as held, patch("socket.getaddrinfo", return_value=found):
        held.bind(found[1][-1])
        await asyncio.open_connection("localhost", address(url)[1])


async def read_past_the_end():
    reader = asyncio.StreamReader()
    reader.feed_eof()
    await reader.readexactly(1)


async def time_out():
    async with asyncio.timeout(0):
        await asyncio.Event().wait()


async def together(url):
    errors = await asyncio.gather(with_async_httpx(url), with_async_httpx(url), return_exceptions=True)
    raise ExceptionGroup("both", errors)


async def one_writes_and_one_is_rejected(url):
    async with asyncio.TaskGroup() as group:
        await group.create_task(with_async_httpx(url))
        group.create_task(with_async_httpx(url))


def wrapped(url):
    try:
        with_requests(url)
    except requests.RequestException as error:
        raise RuntimeError("lookup failed") from error


def bug_in_the_handler(url):
    try:
        with_requests(url)
    except requests.RequestException as error:
        return error.response.json()["missing"]


def fall_back(url):
    try:
        with refusing() as primary:
            with_requests(primary)
    except requests.ConnectionError:
        with_requests(url)


def simulated():
    raise requests.HTTPError("simulated")


def script(*statuses):
    return partial(serving, *map(reply, statuses))


case = partial(Case, "Standard library and wrappers")
CASES = [
    case("socket refused", TRANSIENT_SAFE, lambda url: socket.create_connection(address(url)), refusing),
    case("socket timeout", TRANSIENT, read_from_silence),
    case("broken pipe", TRANSIENT, write_to_closed),
    case("bad address", SYSTEMIC_SAFE, lambda: socket.getaddrinfo("localhost", 1, flags=socket.AI_NUMERICHOST)),
    # urllib raises the same error for a timeout while sending.
    case("urllib connect timeout", TRANSIENT, partial(with_urllib, timeout=0.05), never_accepting),
    case("asyncio refused", TRANSIENT_SAFE, lambda url: asyncio.open_connection(*address(url)), refusing),
    case("asyncio refused at two addresses", TRANSIENT_SAFE, two_addresses, refusing),
    case("asyncio incomplete read", TRANSIENT, read_past_the_end),
    case("asyncio timeout", TRANSIENT, time_out),
    case("subprocess timeout", TRANSIENT, lambda: subprocess.run(["sleep", "60"], timeout=0.01)),
    case("exit code 1", SYSTEMIC, lambda: subprocess.run(["false"], check=True)),
    case("group of two 503s", TRANSIENT, together, script(503)),
    case("group of a 503 and a 401", SYSTEMIC, together, script(503, 401)),
    case("group whose other task wrote", TRANSIENT, one_writes_and_one_is_rejected, script(200, 429)),
    case("wrapped 503", TRANSIENT, wrapped, script(503)),
    case("wrapped 401", SYSTEMIC_SAFE, wrapped, script(401)),
    case("bug while handling a 503", SYSTEMIC, bug_in_the_handler, script(503)),
    case("500 while handling a refusal", TRANSIENT, fall_back, script(500)),
    case("HTTPError without a response", TRANSIENT, simulated),
    case("missing file", SYSTEMIC, lambda: open("")),  # noqa: SIM115
    case("bad JSON", SYSTEMIC, lambda: json.loads("{")),
    case("attribute error", SYSTEMIC, lambda: None.missing),
]
