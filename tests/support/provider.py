"""A loopback server that speaks OpenAI's and Anthropic's chat APIs, and enforces their rules for tool calls."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI

INPUT, OUTPUT = 80, 20


def openai_fault(messages):
    """Each call is answered once, by the messages right after it, and nothing else is answered."""
    waiting = set()
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return "a tool message answers no open call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return "a tool call has no answer right after it"
        else:
            waiting = {call["id"] for call in message.get("tool_calls") or ()}
    return None


def anthropic_fault(messages):
    """The results open the very next message, one for each use. No message is empty."""
    waiting = []
    for message in messages:
        if not message["content"]:
            return "a message is empty"
        blocks = message["content"] if isinstance(message["content"], list) else [{"type": "text"}]
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if sorted(results) != sorted(waiting):
            return "the tool results do not match the tool uses before them"
        if any(block["type"] != "tool_result" for block in blocks[: len(results)]):
            return "something stands before a tool result"
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
    return "a tool use has no result" if waiting else None


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        is_anthropic = self.path.endswith("/messages")
        if fault := (anthropic_fault if is_anthropic else openai_fault)(request["messages"]):
            return self._send(400, json.dumps({"error": {"type": "invalid_request_error", "message": fault}}))
        server.requests.append(request)
        reply = server.reply(request)
        if is_anthropic:
            return self._send(200, json.dumps(_anthropic_body(reply)))
        if not request.get("stream"):
            return self._send(200, json.dumps(_openai_body(reply)))
        asked = "once" if request.get("stream_options", {}).get("include_usage") else None
        events = [f"data: {json.dumps(chunk)}\n\n" for chunk in _openai_chunks(reply, server.stream_usage or asked)]
        return self._send(200, "".join([*events, "data: [DONE]\n\n"]), "text/event-stream")

    def _send(self, status, body, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(body.encode())))
        self.end_headers()
        self.wfile.write(body.encode())


def _usage(output=OUTPUT, cached=0):
    counts = {"prompt_tokens": INPUT, "completion_tokens": output, "total_tokens": INPUT + output}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def _openai_message(reply):
    calls = [
        {
            "index": i,
            "id": f"call_{uuid4().hex}",
            "type": "function",
            "function": {"name": name, "arguments": args},
        }
        for i, (name, args) in enumerate(reply.get("calls", ()))
    ]
    return {"role": "assistant", "content": reply.get("text")} | ({"tool_calls": calls} if calls else {})


def _openai_body(reply):
    choice = {"index": 0, "message": _openai_message(reply), "finish_reason": reply.get("finish", "stop")}
    head = {"id": uuid4().hex, "object": "chat.completion", "created": 1, "model": "gpt-4o-2024-08-06"}
    return head | {"choices": [choice], "usage": _usage(cached=reply.get("cached", 0))}


def _openai_chunks(reply, usage):
    head = {"id": uuid4().hex, "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o-2024-08-06"}
    parts = [(_openai_message(reply), None, 5), ({"content": " "}, None, 12), ({}, "stop", OUTPUT)]
    for delta, finish, so_far in parts:
        chunk = head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        yield chunk | ({"usage": _usage(so_far)} if usage == "running" else {})
    if usage == "once":
        yield head | {"choices": [], "usage": _usage()}


def _anthropic_body(reply):
    content = [{"type": "text", "text": reply["text"]}] if "text" in reply else []
    content += [
        {"type": "tool_use", "id": f"toolu_{uuid4().hex}", "name": name, "input": json.loads(args)}
        for name, args in reply.get("calls", ())
    ]
    cached = reply.get("cached", 0)
    usage = {"input_tokens": INPUT - cached, "output_tokens": OUTPUT, "cache_read_input_tokens": cached}
    head = {"id": uuid4().hex, "type": "message", "role": "assistant", "model": "claude-sonnet-4-5"}
    return head | {"content": content, "stop_reason": "end_turn", "usage": usage}


class Provider(ThreadingHTTPServer):
    """`reply` gives a dict for each request: `text`, `calls` as pairs of name and JSON, `finish`, `cached`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self.reply = lambda request: {"text": "Fine."}
        self.stream_usage = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def openai(self, **fields):
        return ChatOpenAI(model="gpt-4o", base_url=self.url, api_key="unused", max_retries=0, **fields)

    def anthropic(self):
        return ChatAnthropic(model="claude-sonnet-4-5", base_url=self.url, api_key="unused", max_retries=0)
