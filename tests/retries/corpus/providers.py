"""What model providers answer, through each SDK and its chat model. No live provider is called."""

import json
import struct
from binascii import crc32
from functools import partial

from ..server import event, reply, serving, stream
from . import clients
from .case import SYSTEMIC, SYSTEMIC_SAFE, TRANSIENT, TRANSIENT_SAFE, Case, Label


def cases(group, callers, answers, **options):
    return [
        Case(group, f"{client}: {name}", label, partial(call, **options), partial(serving, action))
        for name, (label, action) in answers.items()
        for client, call in callers.items()
    ]


def openai_body(code, message="No.", kind="error"):
    return {"error": {"code": code, "type": kind, "message": message, "param": None}}


def openai(status, code, message="No.", kind="error", headers=None):
    return reply(status, openai_body(code, message, kind), headers)


DELTA = {"index": 0, "delta": {"role": "assistant", "content": "He"}}
OPENAI_CHUNK = event({"id": "1", "object": "chat.completion.chunk", "model": "m", "choices": [DELTA]})
QUOTA_MESSAGE = "You exceeded your current quota, please check your plan and billing details."
NO_QUOTA = openai(429, "insufficient_quota", QUOTA_MESSAGE, "insufficient_quota")
PRECISE_WAIT = {"retry-after-ms": "1500", "retry-after": "2"}


def openai_stream(*args):
    return stream(OPENAI_CHUNK, event(openai_body(*args)))


TOKEN_LIMIT = " For details, see: https://help.aliyun.com/zh/model-studio/error-code#token-limit"
# Whether each is transient, and its code, message and type. Each comes as a 429, and in mid-stream.
LIMITS_OF_HOSTS = {
    "Zhipu, no balance": (False, "1113", "余额不足"),
    "Zhipu, five hours used up": (False, "1308", "已达到使用上限"),
    "Zhipu, plan expired": (False, "1309", "套餐已到期"),
    "Zhipu, week used up": (False, "1310", "Limit Exhausted", "rate_limit_error"),
    "Zhipu, locked": (False, "1112"),
    "Zhipu, too many at once": (True, "1302"),
    "Zhipu, too often": (True, "1303"),
    "DashScope, bill overdue": (False, "PostpaidBillOverdue"),
    "DashScope, not purchased": (False, "CommodityNotPurchased"),
    "DashScope, burst": (True, "limit_burst_rate"),
    "Moonshot, no balance": (False, None, "Please recharge.", "exceeded_current_quota_error"),
    "Moonshot, day used up": (False, None, "It reached organization TPD rate limit", "rate_limit_reached_error"),
    "Moonshot, per minute": (True, None, "It reached organization max RPM: 3", "rate_limit_reached_error"),
    "Moonshot, overloaded": (True, None, "Try later.", "engine_overloaded_error"),
    "Ark, plan used up": (False, "AccountQuotaExceeded", "No.", "TooManyRequests"),
    "Ark, agent plan used up": (False, "QuotaExceeded.AgentPlanQuotaExceeded", "No.", "TooManyRequests"),
    "Ark, day used up": (False, "ModelAccountTpdRateLimitExceeded", "No.", "TooManyRequests"),
    "Ark, per minute": (True, "ModelAccountTpmRateLimitExceeded", "No.", "TooManyRequests"),
    "DashScope, per minute": (True, "insufficient_quota", QUOTA_MESSAGE + TOKEN_LIMIT, "insufficient_quota"),
    "DashScope, free quota": (False, "insufficient_quota", "Free allocated quota exceeded." + TOKEN_LIMIT),
    "DashScope, plan used up": (False, "throttling", "week allocated quota exceeded."),
}
OPENAI = {
    **{name: (Label(again, True), openai(429, *body)) for name, (again, *body) in LIMITS_OF_HOSTS.items()},
    "rate limit": (TRANSIENT_SAFE.after(1.5), openai(429, "rate_limit_exceeded", headers=PRECISE_WAIT)),
    "no quota": (SYSTEMIC_SAFE, NO_QUOTA),
    "no credit": (SYSTEMIC_SAFE, openai(429, "credit_balance_exhausted")),
    "spend limit": (SYSTEMIC_SAFE, openai(429, "project_spend_limit_exceeded")),
    "too large for the limit": (SYSTEMIC_SAFE, openai(429, "rate_limit_exceeded", "Request too large for m")),
    "context window": (SYSTEMIC_SAFE, openai(400, "context_length_exceeded")),
    "bad key": (SYSTEMIC_SAFE, openai(401, "invalid_api_key")),
    "500": (TRANSIENT, openai(500, None, kind="server_error")),
    "500, told not to retry": (SYSTEMIC, openai(500, None, headers={"x-should-retry": "false"})),
    "409, told to retry": (TRANSIENT, openai(409, None, headers={"x-should-retry": "true"})),
    "501, told to retry": (TRANSIENT, openai(501, None, headers={"x-should-retry": "true"})),
    "conversation locked": (TRANSIENT, openai(409, "conversation_locked")),
    "conversation locked, on 400": (TRANSIENT_SAFE, openai(400, "conversation_locked")),
    "LiteLLM, budget": (SYSTEMIC_SAFE, openai(429, "429", kind="budget_exceeded")),
    "LiteLLM, budget, with a wait": (
        SYSTEMIC_SAFE.after(5),
        openai(429, "429", "Budget has been exceeded! Max budget: 10", headers={"retry-after": "5"}),
    ),
    "Ark, rate limit": (TRANSIENT_SAFE, openai(429, "RateLimitExceeded.EndpointRPMExceeded")),
    "Ark, overloaded": (TRANSIENT_SAFE, openai(429, "ServerOverloaded", kind="TooManyRequests")),
    "Ark, set limit": (SYSTEMIC_SAFE, openai(429, "SetLimitExceeded", kind="TooManyRequests")),
    "Ark, trial over": (SYSTEMIC_SAFE, openai(429, "QuotaExceeded", "It has exhausted its free trial quota")),
    "Ark, overdue": (SYSTEMIC_SAFE, openai(403, "AccountOverdueError")),
    "DeepSeek, no balance": (SYSTEMIC_SAFE, openai(402, "invalid_request_error", "Insufficient Balance")),
    "DeepSeek, overloaded": (TRANSIENT, openai(503, None)),
    "OpenRouter, no credit": (SYSTEMIC_SAFE, openai(402, 402)),
    "OpenRouter, daily": (SYSTEMIC_SAFE, openai(429, 429, "Rate limit exceeded: free-models-per-day")),
}
OPENAI_STREAMS = {
    **{
        f"{name} in mid-stream": (Label(again, False), openai_stream(*body))
        for name, (again, *body) in LIMITS_OF_HOSTS.items()
    },
    "server error in mid-stream": (TRANSIENT, openai_stream(None, "Sorry.", "server_error")),
    "rate limit in mid-stream": (TRANSIENT, openai_stream("rate_limit_exceeded")),
    "no quota in mid-stream": (SYSTEMIC, openai_stream("insufficient_quota")),
    "too large in mid-stream": (SYSTEMIC, openai_stream("rate_limit_exceeded", "Request too large for m")),
    "context window in mid-stream": (SYSTEMIC, openai_stream("context_length_exceeded")),
    "Ark, rate limit in mid-stream": (TRANSIENT, openai_stream("RequestBurstTooFast", "", "TooManyRequests")),
    "Ark, trial over in mid-stream": (
        SYSTEMIC,
        openai_stream("QuotaExceeded", "No free trial quota", "TooManyRequests"),
    ),
    "OpenRouter, 502 in mid-stream": (TRANSIENT, openai_stream(502)),
    "OpenRouter, 400 in mid-stream": (SYSTEMIC, openai_stream(400)),
    "stream cut short": (TRANSIENT, stream(OPENAI_CHUNK, cut=True)),
    "half a chunk": (TRANSIENT, stream(OPENAI_CHUNK, b"data: {\n\n")),
}
ERRORS_IN_A_200 = {
    "OpenRouter, 502 in a 200": (TRANSIENT, openai(200, 502)),
    "OpenRouter, 429 in a 200": (TRANSIENT, openai(200, 429)),
    "OpenRouter, 402 in a 200": (SYSTEMIC, openai(200, 402)),
}
AZURE = {
    "rate limit": (TRANSIENT_SAFE.after(6), openai(429, "429", "Raise quota.", headers={"retry-after": "6"})),
    "content filter": (SYSTEMIC_SAFE, openai(400, "content_filter")),
    "no deployment": (SYSTEMIC_SAFE, openai(404, "DeploymentNotFound")),
}


def response_error(code):
    return stream(event({"type": "error", "code": code, "message": "No.", "sequence_number": 1}, "error"))


def response_failed(code):
    response = {"id": "1", "status": "failed", "output": [], "error": {"code": code, "message": "No."}}
    return stream(event({"type": "response.failed", "response": response}, "response.failed"))


RESPONSES_API = {"ChatOpenAI, Responses": clients.through(partial(clients.chat_openai, use_responses_api=True))}
RESPONSES_STREAMS = {
    "server error event": (TRANSIENT, response_error("server_error")),
    "rate limit event": (TRANSIENT, response_error("rate_limit_exceeded")),
    "no quota event": (SYSTEMIC, response_error("insufficient_quota")),
    "failed on a rate limit": (TRANSIENT, response_failed("rate_limit_exceeded")),
    "failed on the prompt": (SYSTEMIC, response_failed("invalid_prompt")),
}


def anthropic_body(kind, message="No.", **more):
    return {"type": "error", "error": {"type": kind, "message": message, **more}}


def anthropic(status, kind, message="No.", headers=None, **more):
    return reply(status, anthropic_body(kind, message, **more), headers)


USAGE = {"input_tokens": 1, "output_tokens": 1}
MESSAGE = {"id": "1", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": USAGE}
ANTHROPIC_CHUNK = event({"type": "message_start", "message": MESSAGE}, "message_start")


def anthropic_stream(kind):
    return stream(ANTHROPIC_CHUNK, event(anthropic_body(kind), "error"))


ANTHROPIC = {
    "Zhipu, week used up": (SYSTEMIC_SAFE, anthropic(429, "rate_limit_error", "Limit Exhausted", code="1310")),
    "rate limit": (TRANSIENT_SAFE.after(9), anthropic(429, "rate_limit_error", headers={"retry-after": "9"})),
    "spend limit": (
        SYSTEMIC_SAFE,
        anthropic(429, "rate_limit_error", details={"error_code": "enforced_spend_limit_reached"}),
    ),
    "no credit": (SYSTEMIC_SAFE, anthropic(400, "invalid_request_error", "Your credit balance is too low")),
    "context window": (SYSTEMIC_SAFE, anthropic(400, "invalid_request_error", "prompt is too long")),
    "bad key": (SYSTEMIC_SAFE, anthropic(401, "authentication_error")),
    "too large": (SYSTEMIC_SAFE, anthropic(413, "request_too_large")),
    "500": (TRANSIENT, anthropic(500, "api_error")),
    "overloaded": (TRANSIENT, anthropic(529, "overloaded_error")),
}
ANTHROPIC_STREAMS = {
    "overloaded in mid-stream": (TRANSIENT, anthropic_stream("overloaded_error")),
    "server error in mid-stream": (TRANSIENT, anthropic_stream("api_error")),
    "bad request in mid-stream": (SYSTEMIC, anthropic_stream("invalid_request_error")),
    "stream cut short": (TRANSIENT, stream(ANTHROPIC_CHUNK, cut=True)),
    "half a chunk": (TRANSIENT, stream(ANTHROPIC_CHUNK, b"event: message_delta\ndata: {\n\n")),
}


def google_body(code, status, *details):
    message = QUOTA_MESSAGE if code == 429 else "No."
    return {"error": {"code": code, "status": status, "message": message, "details": details}}


def google(code, *args):
    return reply(code, google_body(code, *args))


def google_quota(period):
    violations = [{"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel-FreeTier"}]
    quota = {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": violations}
    wait = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "12.5s"}
    return google(429, "RESOURCE_EXHAUSTED", quota, wait)


GOOGLE_CHUNK = event({"candidates": [{"content": {"role": "model", "parts": [{"text": "He"}]}}]})
GOOGLE = {
    "per minute": (TRANSIENT_SAFE.after(12.5), google_quota("Minute")),
    "per day": (SYSTEMIC_SAFE.after(12.5), google_quota("Day")),
    "bad argument": (SYSTEMIC_SAFE, google(400, "INVALID_ARGUMENT")),
    "denied": (SYSTEMIC_SAFE, google(403, "PERMISSION_DENIED")),
    "aborted": (TRANSIENT, google(409, "ABORTED")),
    "exists": (SYSTEMIC, google(409, "ALREADY_EXISTS")),
    "unavailable": (TRANSIENT, google(503, "UNAVAILABLE")),
    "deadline": (TRANSIENT, google(504, "DEADLINE_EXCEEDED")),
}
GOOGLE_STREAMS = {
    "503 in mid-stream": (TRANSIENT, stream(GOOGLE_CHUNK, event(google_body(503, "UNAVAILABLE")))),
    "429 in mid-stream": (TRANSIENT, stream(GOOGLE_CHUNK, event(google_body(429, "RESOURCE_EXHAUSTED")))),
    "400 in mid-stream": (SYSTEMIC, stream(GOOGLE_CHUNK, event(google_body(400, "INVALID_ARGUMENT")))),
    "stream cut short": (TRANSIENT, stream(GOOGLE_CHUNK, cut=True)),
    "half a chunk": (TRANSIENT, stream(GOOGLE_CHUNK, b"data: {")),
}


def aws(status, code, message="No.", headers=None):
    return reply(status, {"message": message}, {"x-amzn-errortype": code, **(headers or {})})


def aws_frame(kind, name, payload):
    """One message of AWS's binary event stream."""
    fields = {":message-type": kind, f":{kind}-type": name, ":content-type": "application/json"}
    head = b"".join(
        bytes([len(key)]) + key.encode() + struct.pack(">BH", 7, len(value)) + value.encode()
        for key, value in fields.items()
    )
    body = json.dumps(payload).encode()
    prelude = struct.pack(">II", 16 + len(head) + len(body), len(head))
    frame = prelude + struct.pack(">I", crc32(prelude)) + head + body
    return frame + struct.pack(">I", crc32(frame))


def aws_stream(*frames, cut=False):
    first = aws_frame("event", "messageStart", {"role": "assistant"})
    rest = (aws_frame(kind, name, {"message": "No."}) for kind, name in frames)
    return stream(first, *rest, kind="application/vnd.amazon.eventstream", cut=cut)


BEDROCK = {
    "throttled": (TRANSIENT_SAFE, aws(429, "ThrottlingException")),
    "throttled on 400": (
        TRANSIENT_SAFE.after(2.5),
        aws(400, "ThrottlingException", headers={"x-amz-retry-after": "2500"}),
    ),
    "per day": (SYSTEMIC_SAFE, aws(429, "ThrottlingException", "Too many tokens per day")),
    "service quota": (SYSTEMIC_SAFE, aws(400, "ServiceQuotaExceededException")),
    "not ready": (TRANSIENT_SAFE, aws(429, "ModelNotReadyException")),
    "context window": (SYSTEMIC_SAFE, aws(400, "ValidationException", "Input is too long for this model")),
    "denied": (SYSTEMIC_SAFE, aws(403, "AccessDeniedException")),
    "model timeout": (TRANSIENT, aws(408, "ModelTimeoutException")),
    "model error": (TRANSIENT, aws(424, "ModelErrorException")),
    "unavailable": (TRANSIENT, aws(503, "ServiceUnavailableException")),
}
BEDROCK_STREAMS = {
    "throttled in mid-stream": (TRANSIENT, aws_stream(("exception", "throttlingException"))),
    "model error in mid-stream": (TRANSIENT, aws_stream(("exception", "modelStreamErrorException"))),
    "invalid in mid-stream": (SYSTEMIC, aws_stream(("exception", "validationException"))),
    "stream cut short": (TRANSIENT, aws_stream(cut=True)),
}
BEDROCK_EVENTS = {
    "throttle as an event": (TRANSIENT, aws_stream(("event", "throttlingException"))),
    "invalid as an event": (SYSTEMIC, aws_stream(("event", "validationException"))),
}

OLLAMA_CHUNK = b'{"model": "m", "message": {"role": "assistant", "content": "He"}, "done": false}\n'
OLLAMA = {
    "no such model": (SYSTEMIC_SAFE, reply(404, {"error": "model 'm' not found"})),
    "busy": (TRANSIENT.after(3), reply(503, {"error": "server busy"}, {"retry-after": "3"})),
    "rate limit": (TRANSIENT_SAFE, reply(429, {"error": "too many requests"})),
    "no memory": (SYSTEMIC, reply(500, {"error": "model requires more system memory than is available"})),
}
OLLAMA_STREAMS = {
    "crash in mid-stream": (TRANSIENT, stream(OLLAMA_CHUNK, b'{"error": "unexpected EOF"}\n')),
    "stream cut short": (TRANSIENT, stream(OLLAMA_CHUNK, cut=True)),
    "half a chunk": (TRANSIENT, stream(OLLAMA_CHUNK, b"{")),
}

EMPTY = {"empty stream": (TRANSIENT, stream())}
UNFINISHED = {"no finish signal": (TRANSIENT, stream(OPENAI_CHUNK))}
STRICT = {"ChatOpenAI": clients.through(partial(clients.chat_openai, require_finish_signal=True))}

COMPATIBLE = "OpenAI and compatible hosts"
CASES = [
    *cases(COMPATIBLE, clients.OPENAI, OPENAI),
    *cases(COMPATIBLE, clients.OPENAI, OPENAI_STREAMS, stream=True),
    *cases(COMPATIBLE, clients.both_ways("ChatOpenAI", clients.chat_openai), ERRORS_IN_A_200),
    *cases(COMPATIBLE, RESPONSES_API, RESPONSES_STREAMS, stream=True),
    *cases(COMPATIBLE, STRICT, EMPTY | UNFINISHED, stream=True),
    *cases(COMPATIBLE, clients.AZURE, AZURE),
    *cases("Anthropic", clients.ANTHROPIC, ANTHROPIC),
    *cases("Anthropic", clients.ANTHROPIC, ANTHROPIC_STREAMS, stream=True),
    *cases("Google", clients.GOOGLE | {"google-api-core": clients.with_google_api_core}, GOOGLE),
    *cases("Google", clients.GOOGLE, GOOGLE_STREAMS, stream=True),
    *cases("Bedrock", clients.BEDROCK, BEDROCK),
    *cases("Bedrock", clients.BEDROCK, BEDROCK_STREAMS, stream=True),
    *cases("Bedrock", {"ChatBedrockConverse": clients.through(clients.chat_bedrock)}, BEDROCK_EVENTS, stream=True),
    *cases("Ollama", clients.OLLAMA, OLLAMA),
    *cases("Ollama", clients.both_ways("ChatOllama", clients.chat_ollama), EMPTY),
    *cases("Ollama", clients.OLLAMA, OLLAMA_STREAMS, stream=True),
]
