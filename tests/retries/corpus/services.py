"""The SDKs that tools call, with their own retries as they come. Each is pointed at a loopback server."""

import smtplib
import socket
import threading
import xmlrpc.client
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import aiohttp
import anyio
import groq
import grpc
import httplib2
import httpx
import mcp
import stripe
import tavily
from azure.core import PipelineClient
from azure.core.pipeline.policies import RedirectPolicy, RetryPolicy
from azure.core.rest import HttpRequest
from google import genai
from slack_sdk import WebClient, WebhookClient
from slack_sdk.web.async_client import AsyncWebClient
from twilio.rest import Client as Twilio

from ..server import hang_up, refusing, reply, serving, stall
from . import clients
from .case import SYSTEMIC, SYSTEMIC_SAFE, TRANSIENT, TRANSIENT_SAFE, Case
from .providers import aws, openai
from .transport import READ_TIMEOUT, answering, redirecting_to

case = partial(Case, "Services")
dies = partial(serving, hang_up, then_refuse=True)
silent = partial(serving, stall)


def drops_then(*answer):
    return partial(serving, hang_up, reply(*answer))


def _stripe(url, retries):
    return stripe.StripeClient("sk_test_dummy", base_addresses={"api": url}, max_network_retries=retries).v1


def with_stripe(url, retries=1):
    _stripe(url, retries).refunds.create({"charge": "ch_1"})


async def with_async_stripe(url):
    await _stripe(url, 1).refunds.create_async({"charge": "ch_1"})


def with_slack(url, **options):
    WebClient("xoxb-dummy", base_url=f"{url}/", **options).chat_postMessage(channel="c", text="hi")


async def with_async_slack(url):
    await AsyncWebClient("xoxb-dummy", base_url=f"{url}/").chat_postMessage(channel="c", text="hi")


def with_twilio(url):
    client = Twilio("ACdummy", "dummy")
    client.api.base_url = url
    with closing(client.http_client.session):
        client.messages.create(to="+15005550006", from_="+15005550006", body="hi")


def with_tavily(url, timeout=clients.PATIENT):
    with tavily.TavilyClient("tvly-dummy", api_base_url=url) as client:
        client.search("weather", timeout=timeout)


def with_groq(url):
    with groq.Groq(api_key="dummy", base_url=url, max_retries=0) as client:
        client.chat.completions.create(model="m", messages=clients.MESSAGES)


def with_azure(url, retries=0, **options):
    policies = [RedirectPolicy(), RetryPolicy(retry_total=retries, retry_backoff_factor=0)]
    with PipelineClient(url, policies=policies) as client:
        client.send_request(HttpRequest("PUT", url), **options).raise_for_status()


def with_rds(url, operation="execute_statement"):
    with closing(clients._bedrock(url, clients.PATIENT, service="rds-data")) as client:
        getattr(client, operation)(resourceArn="arn:dummy:cluster", secretArn="arn:dummy:secret", sql="INSERT")


def with_xmlrpc(url):
    with xmlrpc.client.ServerProxy(url) as proxy:
        proxy.pay()


def with_httplib2(url):
    with closing(httplib2.Http(proxy_info=None)) as client:
        client.request(url, "POST", b"{}")


async def aiohttp_checked_later(url, method):
    async with aiohttp.ClientSession() as session, session.request(method, url) as response:
        response.raise_for_status()


async def google_stream(url):
    async with genai.Client(api_key="dummy", vertexai=False, http_options={"base_url": url}).aio as client:
        with patch("random.randint", return_value=-1):  # It would wait for 1 to 10 seconds.
            return [chunk async for chunk in await client.models.generate_content_stream(model="m", contents="hi")]


def in_a_loop_by_hand(url):
    for attempt in range(2):
        try:
            return clients.with_httpx(url)
        except httpx.HTTPError:
            if attempt:
                raise
    return None


def with_grpc(url):
    with grpc.insecure_channel(url.removeprefix("http://"), [("grpc.enable_http_proxy", 0)]) as channel:
        channel.unary_unary("/shop/Pay")(b"", timeout=clients.PATIENT)


@contextmanager
def grpc_server(code):
    pay = grpc.unary_unary_rpc_method_handler(lambda request, context: context.abort(grpc.StatusCode[code], "No."))
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [grpc.method_handlers_generic_handler("shop", {"Pay": pay})])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            yield f"http://127.0.0.1:{port}"
        finally:
            server.stop(0).wait()


async def with_silent_mcp_server():
    to_client, from_server = anyio.create_memory_object_stream(1)
    to_server, from_client = anyio.create_memory_object_stream(1)
    with to_client, from_server, to_server, from_client:
        async with mcp.ClientSession(from_server, to_server, timedelta(milliseconds=20)) as session:
            await session.call_tool("search")


@contextmanager
def greeting(line):
    def greet():
        with listener.accept()[0] as connection:
            connection.sendall(line)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=greet, daemon=True).start()
        yield listener.getsockname()


def with_smtp(address):
    smtplib.SMTP(*address, local_hostname="localhost")


STRIPE_LIMIT = {"error": {"type": "invalid_request_error", "code": "rate_limit", "message": "Slow down."}}
SLACK_LIMIT = (429, {"ok": False, "error": "ratelimited"}, {"Retry-After": "3"})
RESENDING = {
    "Stripe": with_stripe,
    "Stripe async": with_async_stripe,
    "Slack": with_slack,
    "Slack async": with_async_slack,
    "Slack webhook": lambda url: WebhookClient(url).send(text="hi"),
    "aiohttp GET": partial(clients.with_aiohttp, method="GET"),
    "azure-core": partial(with_azure, retries=1),
    "xmlrpc": with_xmlrpc,
    "httplib2": with_httplib2,
    "a loop by hand": in_a_loop_by_hand,
}
SENDING_ONCE = {
    "Stripe": partial(with_stripe, retries=0),
    "Slack": partial(with_slack, retry_handlers=[]),
    "aiohttp GET": RESENDING["aiohttp GET"],
    "azure-core": with_azure,
    "xmlrpc": with_xmlrpc,
    "httplib2": with_httplib2,
    "Twilio": with_twilio,
}
GRPC = {
    "UNAVAILABLE": TRANSIENT,
    "DEADLINE_EXCEEDED": TRANSIENT,
    "RESOURCE_EXHAUSTED": TRANSIENT,
    "ABORTED": TRANSIENT,
    "ALREADY_EXISTS": SYSTEMIC,
    "INVALID_ARGUMENT": SYSTEMIC,
    "UNIMPLEMENTED": SYSTEMIC,
}
RDS = {
    "StatementTimeoutException": TRANSIENT,
    "UnsupportedResultException": SYSTEMIC,
    "DatabaseResumingException": TRANSIENT_SAFE,
    "DatabaseErrorException": SYSTEMIC_SAFE,
}

CASES = [
    *(case(f"{name}: taken, resent, refused", TRANSIENT, call, dies) for name, call in RESENDING.items()),
    *(case(f"{name}: refused at once", TRANSIENT_SAFE, call, refusing) for name, call in SENDING_ONCE.items()),
    *(case(f"gRPC: {code}", label, with_grpc, partial(grpc_server, code)) for code, label in GRPC.items()),
    *(case(f"RDS: {code}", label, with_rds, partial(serving, aws(400, code))) for code, label in RDS.items()),
    case(
        "RDS: late in a batch",
        SYSTEMIC,
        partial(with_rds, operation="batch_execute_statement"),
        partial(serving, aws(400, "DatabaseErrorException")),
    ),
    case("gRPC: refused", TRANSIENT, with_grpc, refusing),
    case("httpx: a 400 that says partial", SYSTEMIC, clients.with_httpx, answering(400, {"code": "partial_failure"})),
    case("httpx: a 422 that says timed out", SYSTEMIC, clients.with_httpx, answering(422, {"message": "It timed out"})),
    case("aiohttp: taken, resent, 404", SYSTEMIC, partial(aiohttp_checked_later, method="DELETE"), drops_then(404)),
    case("aiohttp: 404 to a POST", SYSTEMIC_SAFE, partial(aiohttp_checked_later, method="POST"), answering(404)),
    case("httplib2: redirected to a refusal", TRANSIENT, with_httplib2, partial(redirecting_to, refusing)),
    case("google-genai stream: taken, resent, 400", SYSTEMIC, google_stream, drops_then(400)),
    case("xmlrpc: 503", TRANSIENT, with_xmlrpc, answering(503)),
    case("Stripe: 429", TRANSIENT, with_stripe, answering(429, STRIPE_LIMIT)),
    case("Stripe: taken, resent, 429", TRANSIENT, with_stripe, drops_then(429, STRIPE_LIMIT)),
    case("Stripe: 503", TRANSIENT, SENDING_ONCE["Stripe"], answering(503, {"error": {"type": "api_error"}})),
    case("Stripe: declined", SYSTEMIC, with_stripe, answering(402, {"error": {"type": "card_error"}})),
    case("Slack: 429", TRANSIENT_SAFE.after(3), SENDING_ONCE["Slack"], answering(*SLACK_LIMIT)),
    case("Slack: taken, resent, 429", TRANSIENT.after(3), with_slack, drops_then(*SLACK_LIMIT)),
    case("Slack: failed in a 200", TRANSIENT, with_slack, answering(200, {"ok": False, "error": "internal_error"})),
    case("Slack: no channel", SYSTEMIC, with_slack, answering(200, {"ok": False, "error": "channel_not_found"})),
    case("Twilio: 429", TRANSIENT, with_twilio, answering(429, {"code": 20429, "message": "No."})),
    case("Twilio: 503", TRANSIENT, with_twilio, answering(503, {"code": 20503, "message": "No."})),
    case("Twilio: 400", SYSTEMIC, with_twilio, answering(400, {"code": 21211, "message": "No."})),
    case("Tavily: timeout", TRANSIENT, partial(with_tavily, timeout=READ_TIMEOUT), silent),
    case("Tavily: 429", TRANSIENT, with_tavily, answering(429)),
    case("Tavily: plan used up", SYSTEMIC, with_tavily, answering(432)),
    case("Groq: 498", TRANSIENT_SAFE, with_groq, partial(serving, openai(498, "capacity_exceeded"))),
    case("azure-core: closed after sending", TRANSIENT, with_azure, partial(serving, hang_up)),
    case("azure-core: read timeout", TRANSIENT, partial(with_azure, read_timeout=READ_TIMEOUT), silent),
    case("azure-core: bad certificate", SYSTEMIC_SAFE, with_azure, partial(serving, reply(200), tls=True)),
    case("azure-core: redirected to a refusal", TRANSIENT, with_azure, partial(redirecting_to, refusing)),
    case("azure-core: taken, resent, 404", SYSTEMIC, RESENDING["azure-core"], drops_then(404)),
    case("MCP: timeout", TRANSIENT, with_silent_mcp_server),
    case("smtplib: 421", TRANSIENT, with_smtp, partial(greeting, b"421 Try later\r\n")),
    case("smtplib: 554", SYSTEMIC, with_smtp, partial(greeting, b"554 No\r\n")),
]
