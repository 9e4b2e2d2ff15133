"""A loopback server that speaks six providers' APIs to their real clients, and enforces their rules for a history."""

import json
import ssl
import struct
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock

from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

from . import provider_replies as replies
from . import provider_rules as rules
from .provider_replies import INPUT, OUTPUT
from .provider_rules import openai_fault

__all__ = ["CLIENTS", "INPUT", "OUTPUT", "Provider", "openai_fault"]

CLIENTS = ["openai", "responses", "anthropic", "gemini", "bedrock", "ollama"]


def _server_sent(event):
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def _json_line(event):
    return json.dumps(event).encode() + b"\n"


def _aws_frame(event):
    [(name, payload)] = event.items()
    fields = {":event-type": name, ":message-type": "event"}
    headers = b"".join(
        bytes([len(k)]) + k.encode() + struct.pack(">BH", 7, len(v)) + v.encode() for k, v in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    frame = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + body
    return frame + struct.pack(">I", zlib.crc32(frame))


# By a part of the path: the rules, a whole reply, a streamed one, and how an event is sent.
_APIS = {
    "/chat/completions": (rules.chat_fault, replies.chat_body, replies.chat_events, _server_sent),
    "/responses": (rules.responses_fault, replies.responses_body, replies.responses_events, _server_sent),
    "/messages": (rules.anthropic_fault, replies.anthropic_body, replies.anthropic_events, _server_sent),
    "/models/": (rules.gemini_fault, replies.gemini_body, replies.gemini_events, _server_sent),
    "/converse": (rules.bedrock_fault, replies.bedrock_body, replies.bedrock_events, _aws_frame),
    "/api/chat": (rules.ollama_fault, replies.ollama_body, replies.ollama_events, _json_line),
}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        fault_in, whole, events, framed = next(api for part, api in _APIS.items() if part in self.path)
        if fault := fault_in(request):
            server.faults.append(fault)
            error = {"type": "invalid_request_error", "code": 400, "message": fault}
            return self._send(400, _json_line({"error": error, "message": fault}))
        server.requests.append(request)
        reply = {"stream_usage": server.stream_usage} | server.reply(request)
        if not (request.get("stream") or "stream" in self.path):
            return self._send(200, _json_line(whole(reply, request)))
        return self._send(200, b"".join(map(framed, events(reply, request))), "text/event-stream")

    def _send(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Provider(ThreadingHTTPServer):
    """`requests` has the bodies that were accepted, and `faults` says why each other one was not.

    `reply` gives a dict for each request, with any of these keys:

    - `text`, and `calls` as pairs of a name and its arguments as text. `call_id` is the id of all of them.
    - `finish`: the provider's own word for the ending. With `None`, a stream just stops.
    - `thinking`: whether the model thinks first. `refusal` is OpenAI's, and `blocked` Gemini's reason for a prompt.
    - `cached` input tokens, or the provider's whole `usage`. `first_usage` is that of Gemini's first chunk.
    - `blocks`: more of Anthropic's content, and `use`: more fields of its tool uses.
    - `fields`: more fields of OpenAI's chat completion, and `deltas`: what its stream sends first.
    - `status`: that of a reply of the Responses API. `searches`: the queries that ground Gemini's reply.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self.faults = []
        self.reply = lambda request: {"text": "Fine."}
        self.stream_usage = None
        # Each new client reads all the root certificates, which is most of a test's time. Plain HTTP needs none.
        self._no_certificates = mock.patch.object(ssl.SSLContext, "load_verify_locations", lambda *args, **kwargs: None)

    def __enter__(self):
        self._no_certificates.start()
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._no_certificates.stop()
        self.shutdown()
        self.server_close()

    def script(self, *replies):
        """Serve `replies` in turn from now on, and the last one for ever."""
        first = len(self.requests) + 1
        self.reply = lambda request: replies[min(len(self.requests) - first, len(replies) - 1)]

    def openai(self, model="gpt-4o", **fields):
        return ChatOpenAI(model=model, **{"base_url": self.url, "api_key": "unused", "max_retries": 0} | fields)

    def responses(self, **fields):
        return self.openai(use_responses_api=True, **fields)

    def anthropic(self, **fields):
        return ChatAnthropic(model="claude-sonnet-4-5", base_url=self.url, api_key="unused", max_retries=0, **fields)

    def gemini(self, model="gemini-2.5-flash", **fields):
        from langchain_google_genai import ChatGoogleGenerativeAI

        address = {"base_url": self.url, "api_key": "unused", "vertexai": False}
        return ChatGoogleGenerativeAI(model=model, max_retries=1, **address, **fields)

    def bedrock(self, **fields):
        import boto3
        from langchain_aws import ChatBedrockConverse

        keys = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}
        client = boto3.client("bedrock-runtime", "us-east-1", endpoint_url=self.url, **keys)
        model = "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
        return ChatBedrockConverse(model=model, client=client, bedrock_client=client, **fields)

    def ollama(self, model="deepseek-r1:8b", **fields):
        from langchain_ollama import ChatOllama

        return ChatOllama(model=model, base_url=self.url, **fields)
