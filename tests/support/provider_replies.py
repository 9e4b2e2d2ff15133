"""One scripted reply, as each provider sends it: whole, or as the events of a stream. See `Provider` for its keys."""

import json
from uuid import uuid4

from .provider_rules import signature

INPUT, OUTPUT = 80, 20
THOUGHT = "Let me think."


def _calls(reply, prefix):
    return [(reply.get("call_id", f"{prefix}_{uuid4().hex}"), name, args) for name, args in reply.get("calls", ())]


def _halves(text):
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _parsed(arguments):
    """Providers that send arguments as an object send an empty one for a call that they cut off."""
    try:
        return json.loads(arguments)
    except ValueError:
        return {}


def _chat_usage(reply, output=OUTPUT):
    counts = {"prompt_tokens": INPUT, "completion_tokens": output, "total_tokens": INPUT + output}
    return reply.get("usage", counts | {"prompt_tokens_details": {"cached_tokens": reply.get("cached", 0)}})


def _chat_message(reply):
    calls = [
        {"index": index, "id": id, "type": "function", "function": {"name": name, "arguments": args}}
        for index, (id, name, args) in enumerate(_calls(reply, "call"))
    ]
    message = {"role": "assistant", "content": reply.get("text"), "refusal": reply.get("refusal")}
    return message | ({"tool_calls": calls} if calls else {})


def _chat_head(reply, kind):
    return {"id": uuid4().hex, "object": kind, "created": 1, "model": "gpt-4o-2024-08-06"} | reply.get("fields", {})


def chat_body(reply, request):
    choice = {"index": 0, "message": _chat_message(reply), "finish_reason": reply.get("finish", "stop")}
    return _chat_head(reply, "chat.completion") | {"choices": [choice], "usage": _chat_usage(reply)}


def chat_events(reply, request):
    head, message = _chat_head(reply, "chat.completion.chunk"), _chat_message(reply)
    usage = reply.get("stream_usage") or ("once" if request.get("stream_options", {}).get("include_usage") else None)
    for delta in reply.get("deltas", ()):
        yield head | {"choices": [{"index": 0, "delta": {"role": "assistant"} | delta, "finish_reason": None}]}
    rest = []
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"], *later = _halves(call["function"]["arguments"]) or [""]
        rest += [{"index": call["index"], "function": {"arguments": half}} for half in later]
    second = {"tool_calls": rest} if rest else {"content": " " if reply.get("text") else ""}
    for delta, finish, so_far in [(message, None, 5), (second, None, 12), ({}, reply.get("finish", "stop"), OUTPUT)]:
        chunk = head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        yield chunk | ({"usage": _chat_usage(reply, so_far)} if usage == "running" else {})
    if usage == "once":
        yield head | {"choices": [], "usage": _chat_usage(reply)}


def responses_body(reply, request):
    finish = reply.get("finish")
    status = reply.get("status", "incomplete" if finish else "completed")
    custom = {tool["name"] for tool in request.get("tools", ()) if tool["type"] == "custom"}
    items = [{"type": "reasoning", "id": f"rs_{uuid4().hex}", "summary": []}] if reply.get("thinking") else []
    content = [{"type": "output_text", "text": reply["text"], "annotations": []}] if "text" in reply else []
    content += [{"type": "refusal", "refusal": reply["refusal"]}] if "refusal" in reply else []
    if content:
        message = {"type": "message", "id": f"msg_{uuid4().hex}", "role": "assistant", "status": status}
        items.append(message | {"content": content})
    for id, name, args in _calls(reply, "call"):
        kind, key = ("custom_tool_call", "input") if name in custom else ("function_call", "arguments")
        items.append(
            {"type": kind, "id": f"fc_{uuid4().hex}", "call_id": id, "name": name, key: args, "status": status}
        )
    usage = {"input_tokens": INPUT, "output_tokens": OUTPUT, "total_tokens": INPUT + OUTPUT}
    usage |= {"input_tokens_details": {"cached_tokens": reply.get("cached", 0), "cache_write_tokens": 0}}
    usage |= {"output_tokens_details": {"reasoning_tokens": 0}}
    head = {"id": f"resp_{uuid4().hex}", "object": "response", "created_at": 1, "model": "gpt-4o-2024-08-06"}
    head |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "text": {"format": {"type": "text"}}}
    ending = {"status": status, "incomplete_details": finish and {"reason": finish}}
    return head | ending | {"output": items, "usage": usage}


def responses_events(reply, request):
    body = responses_body(reply, request)
    is_dropped = reply.get("finish", "") is None
    yield {"type": "response.created", "response": body | {"output": [], "status": "in_progress", "usage": None}}
    for index, item in enumerate(body["output"]):
        at = {"output_index": index, "item_id": item["id"], "content_index": 0}
        blank = {key: type(item[key])() for key in ("arguments", "input", "content") if key in item}
        yield {"type": "response.output_item.added", "item": item | blank} | at
        for key, event in (("arguments", "function_call_arguments"), ("input", "custom_tool_call_input")):
            for half in _halves(item.get(key, "")):
                yield {"type": f"response.{event}.delta", "delta": half} | at
        for part in item.get("content", ()):
            if "refusal" in part:
                yield {"type": "response.refusal.done", "refusal": part["refusal"]} | at
            else:
                yield {"type": "response.output_text.delta", "delta": part["text"]} | at
                yield {"type": "response.output_text.done", "text": part["text"]} | at
        if not (is_dropped and item is body["output"][-1]):
            yield {"type": "response.output_item.done", "item": item} | at
    if not is_dropped:
        yield {"type": f"response.{body['status']}", "response": body}


def anthropic_body(reply, request):
    content = []
    if reply.get("thinking"):
        signed = signature(request, len(request["messages"]))
        content.append({"type": "thinking", "thinking": THOUGHT, "signature": signed})
    content += reply.get("blocks", ())
    content += [{"type": "text", "text": reply["text"]}] if "text" in reply else []
    for id, name, args in _calls(reply, "toolu"):
        content.append({"type": "tool_use", "id": id, "name": name, "input": _parsed(args)} | reply.get("use", {}))
    cached = reply.get("cached", 0)
    usage = {"input_tokens": INPUT - cached, "output_tokens": OUTPUT, "cache_read_input_tokens": cached}
    head = {"id": uuid4().hex, "type": "message", "role": "assistant", "model": "claude-sonnet-4-5"}
    finish = reply.get("finish", "tool_use" if reply.get("calls") else "end_turn")
    return head | {"content": content, "stop_reason": finish, "usage": reply.get("usage", usage)}


def anthropic_events(reply, request):
    body = anthropic_body(reply, request)
    arguments = iter(args for _, args in reply.get("calls", ()))
    yield {"type": "message_start", "message": body | {"content": [], "stop_reason": None}}
    for index, block in enumerate(body["content"]):
        blank, deltas = {}, []
        if block["type"] == "text":
            blank, deltas = {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
        elif block["type"] == "compaction":
            blank, deltas = {"content": None}, [{"type": "compaction_delta", "content": block["content"]}]
        elif block["type"] == "thinking":
            blank, deltas = {"thinking": "", "signature": ""}, [{"type": "thinking_delta", "thinking": THOUGHT}]
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        elif "input" in block:
            text = next(arguments) if block["type"] == "tool_use" else json.dumps(block["input"])
            blank, deltas = {"input": {}}, [{"type": "input_json_delta", "partial_json": t} for t in _halves(text)]
        yield {"type": "content_block_start", "index": index, "content_block": block | blank}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    if body["stop_reason"]:
        # Only the first event says how long the cache writes live.
        usage = {name: count for name, count in body["usage"].items() if name != "cache_creation"}
        yield {"type": "message_delta", "delta": {"stop_reason": body["stop_reason"]}, "usage": usage}
        yield {"type": "message_stop"}


def gemini_body(reply, request):
    parts = [{"text": THOUGHT, "thought": True}] if reply.get("thinking") else []
    parts += [{"text": reply["text"]}] if "text" in reply else []
    parts += [{"functionCall": {"name": name, "args": _parsed(args)}} for name, args in reply.get("calls", ())]
    usage = {"promptTokenCount": INPUT, "candidatesTokenCount": OUTPUT, "totalTokenCount": INPUT + OUTPUT}
    usage["cachedContentTokenCount"] = reply.get("cached", 0)
    body = {"modelVersion": reply.get("model", "gemini-2.5-flash"), "usageMetadata": reply.get("usage", usage)}
    if "blocked" in reply:
        return body | {"promptFeedback": {"blockReason": reply["blocked"]}}
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": reply.get("finish", "STOP")}
    if "searches" in reply:
        candidate["groundingMetadata"] = {"webSearchQueries": reply["searches"]}
    return body | {"candidates": [candidate]}


def gemini_events(reply, request):
    body = gemini_body(reply, request)
    for candidate in body.get("candidates", ()):
        first = {"candidates": [{"content": candidate.pop("content")}]}
        yield body | first | {"usageMetadata": reply.get("first_usage", body["usageMetadata"])}
    yield body


def bedrock_body(reply, request):
    content = []
    if reply.get("thinking"):
        signed = signature(request, len(request["messages"]))
        content.append({"reasoningContent": {"reasoningText": {"text": THOUGHT, "signature": signed}}})
    content += [{"text": reply["text"]}] if "text" in reply else []
    for id, name, args in _calls(reply, "tooluse"):
        content.append({"toolUse": {"toolUseId": id, "name": name, "input": _parsed(args)}})
    usage = {"inputTokens": INPUT, "outputTokens": OUTPUT, "totalTokens": INPUT + OUTPUT}
    return {
        "output": {"message": {"role": "assistant", "content": content}},
        "stopReason": reply.get("finish", "tool_use" if reply.get("calls") else "end_turn"),
        "usage": reply.get("usage", usage),
        "metrics": {"latencyMs": 1},
    }


def bedrock_events(reply, request):
    body = bedrock_body(reply, request)
    arguments = iter(args for _, args in reply.get("calls", ()))
    yield {"messageStart": {"role": "assistant"}}
    for index, block in enumerate(body["output"]["message"]["content"]):
        at, deltas = {"contentBlockIndex": index}, [block]
        if use := block.get("toolUse"):
            start = {"toolUse": {"toolUseId": use["toolUseId"], "name": use["name"]}}
            yield {"contentBlockStart": {"start": start} | at}
            deltas = [{"toolUse": {"input": half}} for half in _halves(next(arguments)) or [""]]
        elif thought := block.get("reasoningContent"):
            deltas = [{"reasoningContent": {key: value}} for key, value in thought["reasoningText"].items()]
        yield from ({"contentBlockDelta": {"delta": delta} | at} for delta in deltas)
        yield {"contentBlockStop": at}
    yield {"messageStop": {"stopReason": body["stopReason"]}}
    yield {"metadata": {"usage": body["usage"], "metrics": body["metrics"]}}


def ollama_body(reply, request):
    calls = [{"function": {"name": name, "arguments": _parsed(args)}} for name, args in reply.get("calls", ())]
    message = {"role": "assistant", "content": reply.get("text", ""), "tool_calls": calls}
    ending = {"done": True, "done_reason": reply.get("finish", "stop")}
    return {"model": request["model"], "message": message, "prompt_eval_count": INPUT, "eval_count": OUTPUT} | ending


def ollama_events(reply, request):
    body = ollama_body(reply, request)
    yield {"model": body["model"], "message": body["message"], "done": False}
    yield body | {"message": {"role": "assistant", "content": ""}}
