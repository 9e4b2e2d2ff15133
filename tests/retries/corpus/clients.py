"""One request by each real client, with its own retries off, dummy credentials and a given URL."""

# ruff: noqa: ASYNC109

import ssl
import urllib.error
import urllib.request
from contextlib import closing
from functools import cache

import aiohttp
import anthropic
import boto3
import httpx
import httpx2
import ollama
import openai
import requests
from botocore.config import Config
from google import genai
from google.api_core.exceptions import from_http_response
from langchain_anthropic import ChatAnthropic
from langchain_aws import ChatBedrockConverse
from langchain_google_genai import ChatGoogleGenerativeAI
from langchain_ollama import ChatOllama
from langchain_openai import AzureChatOpenAI, ChatOpenAI

PATIENT = 30
MESSAGES = [{"role": "user", "content": "hi"}]
# Trusts nobody, and saves each client the time that it takes to load the system's certificates.
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def with_urllib(url, timeout=PATIENT):
    try:
        urllib.request.urlopen(url, b"{}", timeout, context=TLS).read()
    except urllib.error.HTTPError as error:
        error.close()  # It is also the response, and holds the socket.
        raise


def with_requests(url, timeout=PATIENT):
    requests.post(url, json={}, timeout=timeout).raise_for_status()


def with_httpx(url, timeout=PATIENT, library=httpx):
    library.post(url, timeout=timeout, verify=TLS, follow_redirects=True).raise_for_status()


def with_httpx2(url, timeout=PATIENT):
    with_httpx(url, timeout, httpx2)


async def with_async_httpx(url, timeout=PATIENT, library=httpx):
    async with library.AsyncClient(timeout=timeout, verify=TLS, follow_redirects=True) as client:
        (await client.post(url)).raise_for_status()


def with_async_httpx2(url, timeout=PATIENT):
    return with_async_httpx(url, timeout, httpx2)


async def with_aiohttp(url, timeout=PATIENT, method="POST"):
    limits = aiohttp.ClientTimeout(sock_connect=timeout, sock_read=timeout)
    async with aiohttp.ClientSession(timeout=limits, raise_for_status=True) as session:
        await (await session.request(method, url)).read()


def _stainless(url, timeout, **options):
    http_client = httpx2.Client(verify=TLS, follow_redirects=True)
    defaults = {"base_url": url, "api_key": "dummy", "max_retries": 0, "timeout": timeout}
    return defaults | {"http_client": http_client} | options


def _drain(result, stream):
    return list(result) if stream else result


def with_openai(url, timeout=PATIENT, stream=False, **options):
    with openai.OpenAI(**_stainless(url, timeout, **options)) as client:
        _drain(client.chat.completions.create(model="m", messages=MESSAGES, stream=stream), stream)


def with_anthropic(url, timeout=PATIENT, stream=False, **options):
    with anthropic.Anthropic(**_stainless(url, timeout, **options)) as client:
        _drain(client.messages.create(model="m", messages=MESSAGES, max_tokens=9, stream=stream), stream)


def with_google(url, timeout=PATIENT, stream=False, **options):
    shared = {"verify": TLS, "ssl": TLS}
    options |= {
        "base_url": url,
        "timeout": int(timeout * 1000),
        "client_args": shared,
        "async_client_args": shared,
    }
    with genai.Client(api_key="dummy", vertexai=False, http_options=options) as client:
        generate = client.models.generate_content_stream if stream else client.models.generate_content
        _drain(generate(model="m", contents="hi"), stream)


def with_google_api_core(url):
    """As the REST transport of a Google Cloud client does it."""
    raise from_http_response(requests.post(url, timeout=PATIENT))


@cache
def _aws():
    return boto3.Session(aws_access_key_id="dummy", aws_secret_access_key="dummy", region_name="us-east-1")


def _bedrock(url, timeout, attempts=1, service="bedrock-runtime"):
    retries = {"total_max_attempts": attempts, "mode": "standard"}
    config = Config(retries=retries, connect_timeout=timeout, read_timeout=timeout, defaults_mode="legacy")
    return _aws().client(service, endpoint_url=url, config=config)


def with_bedrock(url, timeout=PATIENT, stream=False, attempts=1):
    with closing(_bedrock(url, timeout, attempts)) as client:
        request = {"modelId": "m", "messages": [{"role": "user", "content": [{"text": "hi"}]}]}
        if not stream:
            return client.converse(**request)
        with closing(client.converse_stream(**request)["stream"]) as events:
            return list(events)


def with_ollama(url, timeout=PATIENT, stream=False):
    _drain(ollama.Client(url, timeout=timeout, verify=TLS).chat("m", MESSAGES, stream=stream), stream)


def chat_openai(url, timeout=PATIENT, **options):
    async_client = httpx2.AsyncClient(verify=TLS, follow_redirects=True)
    return ChatOpenAI(model="m", http_async_client=async_client, **_stainless(url, timeout, **options))


def chat_azure(url, timeout=PATIENT):
    options = _stainless(None, timeout, http_async_client=httpx2.AsyncClient(verify=TLS))
    return AzureChatOpenAI(azure_endpoint=url, azure_deployment="m", api_version="2024-10-21", **options)


def chat_anthropic(url, timeout=PATIENT):
    return ChatAnthropic(model="m", base_url=url, api_key="dummy", max_retries=0, timeout=timeout)


def chat_google(url, timeout=PATIENT):
    options = {"max_retries": 1, "timeout": timeout, "client_args": {"verify": TLS}}  # It counts attempts.
    return ChatGoogleGenerativeAI(model="m", base_url=url, api_key="dummy", vertexai=False, **options)


def chat_bedrock(url, timeout=PATIENT):
    clients = {"client": _bedrock(url, timeout), "bedrock_client": _bedrock(url, timeout, service="bedrock")}
    return ChatBedrockConverse(model="anthropic.claude-3", disable_streaming=False, **clients)


def chat_ollama(url, timeout=PATIENT):
    return ChatOllama(model="m", base_url=url, client_kwargs={"timeout": timeout, "verify": TLS})


def through(chat_model, *, is_async=False):
    """A client function like the others, for a LangChain chat model."""

    def call(url, timeout=PATIENT, stream=False):
        model = chat_model(url, timeout)
        _drain(model.stream("hi") if stream else model.invoke("hi"), stream)

    async def acall(url, timeout=PATIENT, stream=False):
        model = chat_model(url, timeout)
        return [chunk async for chunk in model.astream("hi")] if stream else await model.ainvoke("hi")

    return acall if is_async else call


def both_ways(name, chat_model):
    return {name: through(chat_model), f"{name} async": through(chat_model, is_async=True)}


HTTP = {
    "urllib": with_urllib,
    "requests": with_requests,
    "httpx": with_httpx,
    "httpx async": with_async_httpx,
    "httpx2": with_httpx2,
    "httpx2 async": with_async_httpx2,
    "aiohttp": with_aiohttp,
}
OPENAI = {"openai": with_openai, **both_ways("ChatOpenAI", chat_openai)}
AZURE = {"AzureChatOpenAI": through(chat_azure)}
ANTHROPIC = {"anthropic": with_anthropic, **both_ways("ChatAnthropic", chat_anthropic)}
GOOGLE = {"google-genai": with_google, **both_ways("ChatGoogleGenerativeAI", chat_google)}
BEDROCK = {"botocore": with_bedrock, "ChatBedrockConverse": through(chat_bedrock)}
OLLAMA = {"ollama": with_ollama, **both_ways("ChatOllama", chat_ollama)}
