"""What can go wrong under any HTTP client: statuses, connections, TLS, names, redirects and resends."""

import socket
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import httpx
import requests
from langchain_core.runnables import RunnableLambda
from urllib3 import Retry

from ..server import hang_up, never_accepting, raw, refusing, reply, reset, serving, stall, stream
from . import clients
from .case import SYSTEMIC, SYSTEMIC_SAFE, TRANSIENT, TRANSIENT_SAFE, Case

SDKS = clients.OPENAI | clients.ANTHROPIC | clients.GOOGLE | clients.BEDROCK | clients.OLLAMA
# Long enough to connect on a busy machine, so that it is the read that times out.
READ_TIMEOUT = 0.2


def answering(*args):
    return partial(serving, reply(*args))


@contextmanager
def redirecting_to(target):
    with target() as location, serving(reply(303, None, {"location": location})) as url:
        yield url


@contextmanager
def greeted_with(action):
    with serving(action) as url:
        yield url.replace("http:", "https:")


@contextmanager
def resolver_failing(code):
    """No name server is asked: the resolver is the one part here that is a stand-in."""
    with patch("socket.getaddrinfo", side_effect=socket.gaierror(code, "lookup failed")):
        yield "http://localhost:9"


STATUSES = {
    "400": (SYSTEMIC_SAFE, answering(400)),
    "401": (SYSTEMIC_SAFE, answering(401)),
    "403": (SYSTEMIC_SAFE, answering(403, None, {"x-ratelimit-remaining": "59"})),
    "403 with a wait": (TRANSIENT_SAFE.after(60), answering(403, None, {"Retry-After": "60"})),
    "403 with no requests left": (TRANSIENT_SAFE, answering(403, None, {"x-ratelimit-remaining": "0"})),
    "404": (SYSTEMIC_SAFE, answering(404)),
    "408": (TRANSIENT, answering(408)),
    "409": (SYSTEMIC, answering(409)),
    "413": (SYSTEMIC_SAFE, answering(413)),
    "424": (SYSTEMIC, answering(424)),
    "429": (TRANSIENT_SAFE.after(7), answering(429, None, {"Retry-After": "7"})),
    "499": (SYSTEMIC, answering(499)),
    "500": (TRANSIENT, answering(500)),
    "501": (SYSTEMIC, answering(501)),
    "502 in HTML": (TRANSIENT, answering(502, b"<h1>Bad Gateway</h1>", {"content-type": "text/html"})),
    "503": (TRANSIENT.after(2), answering(503, None, {"Retry-After": "2"})),
    "cut short": (TRANSIENT, partial(serving, stream(b"{", cut=True))),
    "not HTTP": (TRANSIENT, partial(serving, raw(b"nonsense\r\n\r\n"))),
    "no such host": (SYSTEMIC_SAFE, partial(resolver_failing, socket.EAI_NONAME)),
    "resolver down": (TRANSIENT_SAFE, partial(resolver_failing, socket.EAI_AGAIN)),
}
CONNECTIONS = {
    "refused": (TRANSIENT_SAFE, refusing),
    "reset after sending": (TRANSIENT, partial(serving, reset)),
    "closed after sending": (TRANSIENT, partial(serving, hang_up)),
    "bad certificate": (SYSTEMIC_SAFE, partial(serving, reply(200), tls=True)),
}
REDIRECTS = {
    "accepted, then redirected to a refusal": (TRANSIENT, partial(redirecting_to, refusing)),
    "accepted, then redirected to a 404": (SYSTEMIC, partial(redirecting_to, answering(404))),
}


def each(situations, callers, **options):
    return [
        Case("Connections and statuses", f"{client}: {name}", label, partial(call, **options), target)
        for name, (label, target) in situations.items()
        for client, call in callers.items()
    ]


def requests_with_retries(url):
    with requests.Session() as session:
        retries = Retry(total=1, allowed_methods=None, status_forcelist=[503])
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retries))
        session.post(url).raise_for_status()


def again_by_hand(url):
    try:
        clients.with_httpx(url)
    except httpx.HTTPError:
        clients.with_httpx(url)


def httpx_with_hook(url):
    with httpx.Client(verify=clients.TLS, event_hooks={"response": [httpx.Response.raise_for_status]}) as client:
        client.post(url)


def pool_is_empty(url):
    limits, timeout = httpx.Limits(max_connections=1), httpx.Timeout(clients.PATIENT, pool=0.01)
    with (
        httpx.Client(verify=clients.TLS, limits=limits, timeout=timeout) as client,
        client.stream("GET", url),
    ):
        client.post(url)


# The proxy is the loopback server, and it never opens the tunnel.
PROXIED = {
    "httpx": lambda url: httpx.post("https://127.0.0.1:9", proxy=url, verify=clients.TLS),
    "requests": lambda url: requests.post("https://127.0.0.1:9", proxies={"https": url}),
}
RESENDING = {
    "requests": requests_with_retries,
    "an except block": again_by_hand,
    "openai": partial(clients.with_openai, max_retries=1),
    "anthropic": partial(clients.with_anthropic, max_retries=1),
    "google-genai": partial(clients.with_google, retry_options={"attempts": 2, "max_delay": 0.01}),
    "Runnable.with_retry": RunnableLambda(clients.with_httpx)
    .with_retry(stop_after_attempt=2, wait_exponential_jitter=False)
    .invoke,
    "botocore": partial(clients.with_bedrock, attempts=2),
}
FAILED = reply(503, None, {"retry-after-ms": "1"})
RESENT = {
    "503, resent, refused": (TRANSIENT, partial(serving, FAILED, then_refuse=True)),
    "503, resent, 400": (SYSTEMIC, partial(serving, FAILED, reply(400))),
}
FOLLOWING = {name: call for name, call in (clients.HTTP | SDKS).items() if name not in clients.BEDROCK}
# These raise the same TLS error in the handshake as after sending.
BLUR_THE_PHASE = {name: clients.HTTP[name] for name in ("urllib", "requests")}
KNOW_THE_PHASE = {name: call for name, call in clients.HTTP.items() if name not in BLUR_THE_PHASE}
PLAIN_SDKS = {name: call for name, call in SDKS.items() if name.islower()}


def one(situation, label, target, callers, **options):
    return each({situation: (label, target)}, callers, **options)


CASES = [
    *each(STATUSES, clients.HTTP),
    *each(CONNECTIONS, clients.HTTP | SDKS),
    *each(REDIRECTS, FOLLOWING),
    *each(RESENT, RESENDING),
    *one("read timeout", TRANSIENT, partial(serving, stall), clients.HTTP | SDKS, timeout=READ_TIMEOUT),
    *one(
        "connect timeout",
        TRANSIENT_SAFE,
        never_accepting,
        {name: call for name, call in (clients.HTTP | PLAIN_SDKS).items() if name != "urllib"},
        timeout=0.05,
    ),
    *one("TLS to a plain port", SYSTEMIC_SAFE, partial(greeted_with, reply(400)), clients.OPENAI),
    *one(
        "TLS to a plain port",
        SYSTEMIC_SAFE,
        partial(greeted_with, reply(400)),
        {"aiohttp": clients.with_aiohttp},
    ),
    *one(
        "unknown scheme",
        SYSTEMIC_SAFE,
        partial(nullcontext, "htp://127.0.0.1"),
        {name: call for name, call in (clients.HTTP | clients.OPENAI).items() if name != "urllib"},
    ),
    *one("newline in the key", SYSTEMIC_SAFE, answering(200), {"openai": clients.with_openai}, api_key="k\n"),
    *one("pool timeout", TRANSIENT_SAFE, answering(200), {"httpx": pool_is_empty}),
    *one("proxy wants a password", SYSTEMIC_SAFE, answering(407), PROXIED),
    *one("proxy is down", TRANSIENT_SAFE, refusing, PROXIED),
    *one("proxy cannot reach the host", TRANSIENT, answering(502), PROXIED),
    *one("TLS handshake cut", TRANSIENT_SAFE, partial(greeted_with, hang_up), KNOW_THE_PHASE),
    *one("TLS handshake cut", TRANSIENT, partial(greeted_with, hang_up), BLUR_THE_PHASE),
    *one("401 from a hook", SYSTEMIC_SAFE, answering(401), {"httpx": httpx_with_hook}),
    *one("503 until its retries ran out", TRANSIENT, answering(503), {"requests": requests_with_retries}),
    *one(
        "PUT dropped, resent, refused",
        TRANSIENT,
        partial(serving, hang_up, then_refuse=True),
        {"aiohttp": clients.with_aiohttp},
        method="PUT",
    ),
    *one("PUT refused", TRANSIENT_SAFE, refusing, {"aiohttp": clients.with_aiohttp}, method="PUT"),
]
