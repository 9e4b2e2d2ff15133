"""What each provider asks of the history in a request, from its documentation and its error messages.

Each function gives the first fault that it finds, or `None`.
"""

import hashlib
import json
from collections import Counter


def signature(request, position):
    """What Claude signs a thinking block with: the system prompt, the tools, and the messages before `position`."""
    tools = request.get("tools") or request.get("toolConfig", {}).get("tools")
    prefix = [request.get("system") or None, tools or None, request["messages"][:position]]
    return hashlib.sha256(json.dumps(prefix, sort_keys=True).encode()).hexdigest()


def openai_fault(messages):
    """Each call is answered once, by the messages right after it, and nothing else is answered."""
    waiting = set()
    for message in [*messages, {"role": "end"}]:
        if message.get("content") == []:
            return "a message's content is an empty array"
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                return "a tool message answers no open call"
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return "a tool call has no answer right after it"
        else:
            waiting = {call["id"] for call in message.get("tool_calls") or ()}
    return None


def chat_fault(request):
    if "tool_choice" in request and not request.get("tools"):
        return "tool_choice is only allowed with tools"
    return openai_fault(request["messages"])


def responses_fault(request):
    """Each call has one output of its own kind, and each reasoning item is followed by what it led to."""
    items = request["input"]
    calls = Counter((item["type"] + "_output", item["call_id"]) for item in items if item["type"].endswith("_call"))
    outputs = Counter((item["type"], item["call_id"]) for item in items if item["type"].endswith("_call_output"))
    if calls != outputs:
        return "the tool outputs do not match the calls"
    for item, following in zip(items, [*items[1:], {}], strict=True):
        if item["type"] == "reasoning" and not following.get("id"):
            return "a reasoning item was provided without its required following item"
    return None


def anthropic_fault(request):
    """The results open the very next message, one for each use. Thinking and server tools have rules of their own."""
    waiting, on_server, started = [], set(), set()
    for position, message in enumerate(request["messages"]):
        if not message["content"]:
            return "a message is empty"
        blocks = message["content"] if isinstance(message["content"], list) else [{"type": "text"}]
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        if sorted(results) != sorted(waiting):
            return "the tool results do not match the tool uses before them"
        if any(block["type"] != "tool_result" for block in blocks[: len(results)]):
            return "something stands before a tool result"
        if on_server and message["role"] == "user" and len(results) < len(blocks):
            return "a server tool use was found without a corresponding result"
        if blocks[-1]["type"] == "thinking":
            return "the final block in an assistant message cannot be thinking"
        for block in blocks:
            if block["type"] not in _ANTHROPIC_BLOCKS:
                return f"a block has the unknown type {block['type']}"
            if block["type"] == "thinking" and block.get("signature") != signature(request, position):
                return "a thinking block is bound to a different conversation"
            if block.get("caller", {}).get("tool_id", "") not in {"", *started}:
                return "a tool use names a caller that is not there"
            if block["type"] == "server_tool_use":
                on_server.add(block["id"])
                started.add(block["id"])
            elif block["type"].endswith("_tool_result"):
                if block["tool_use_id"] not in on_server:
                    return "a server tool result answers no open use"
                on_server.remove(block["tool_use_id"])
        waiting = [block["id"] for block in blocks if block["type"] == "tool_use"]
    if message["role"] == "assistant" and not started:
        return "this model does not support prefill: the conversation must end with a user message"
    return "a tool use has no result" if waiting else None


_ANTHROPIC_BLOCKS = {
    *("text", "image", "document", "thinking", "redacted_thinking", "compaction"),
    *("tool_use", "tool_result", "server_tool_use", "web_search_tool_result"),
}


def gemini_fault(request):
    """A turn of calls follows a user's turn, and the next turn has as many responses. No part is empty."""
    waiting, role = 0, None
    for turn in request["contents"]:
        parts = turn.get("parts") or [{}]
        if not all(part.get("text") or part.keys() - {"text"} for part in parts):
            return "a part is empty"
        if sum("functionResponse" in part for part in parts) != waiting:
            return "the number of function responses is not that of the function calls"
        waiting = sum("functionCall" in part for part in parts)
        if waiting and role != "user":
            return "a function call turn must come right after a user turn or a function response turn"
        role = turn["role"]
    return None if role == "user" else "the request must end with a user turn"


def bedrock_fault(request):
    """Roles alternate, results match uses, tool blocks need a tool configuration, and thinking is bound."""
    waiting = []
    for position, message in enumerate(request["messages"]):
        blocks = message["content"]
        if message["role"] != ("user", "assistant")[position % 2]:
            return "the roles do not alternate"
        if not blocks or any(not block.get("text", "x").strip() for block in blocks):
            return "a message or a text is blank"
        if sorted(block["toolResult"]["toolUseId"] for block in blocks if "toolResult" in block) != sorted(waiting):
            return "the tool results do not match the tool uses before them"
        if "reasoningContent" in blocks[-1]:
            return "the final block in an assistant message cannot be thinking"
        thoughts = [block["reasoningContent"]["reasoningText"] for block in blocks if "reasoningContent" in block]
        if any(thought.get("signature") != signature(request, position) for thought in thoughts):
            return "a thinking block is bound to a different conversation"
        waiting = [block["toolUse"]["toolUseId"] for block in blocks if "toolUse" in block]
        if waiting and "toolConfig" not in request:
            return "toolConfig must be defined when using toolUse and toolResult blocks"
    return None if message["role"] == "user" else "the conversation must end with a user message"


def ollama_fault(request):
    """Ollama rejects nothing, but its templates pair results with calls by their order."""
    waiting = 0
    for message in [*request["messages"], {"role": "end"}]:
        if (message["role"] == "tool") != (waiting > 0):
            return "the tool messages do not match the calls before them"
        waiting = waiting - 1 if waiting else len(message.get("tool_calls") or ())
    return None
