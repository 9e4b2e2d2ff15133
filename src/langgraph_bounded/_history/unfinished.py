"""Tells whether a model's reply is unfinished: cut off, malformed, paused, filtered or refused."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, ToolMessage

from .._shared.fields import field_of
from .blocks import blocks_of
from .calls import INVALID, Call, error_answer, is_unparsed, last_batch

# The key of `response_metadata` by which the meter says that it heard a tool call's JSON break off.
INCOMPLETE_JSON = "bounded_incomplete_json"


class Unfinished(NamedTuple):
    """Why a reply is no answer, and what may be done about it."""

    cause: str
    """For `Report.detail`: `"length"`, or our kind with the provider's word, as in `"filtered: content_filter"`."""
    may_retry: bool
    """Whether another round can help."""
    blocks_calls: bool
    """Whether none of the reply's tool calls may run. Calls that did not parse never do."""

    @property
    def is_paused(self) -> bool:
        """Whether the provider goes on from this reply when it is sent back as it is."""
        return self.cause.startswith("paused")


# What providers' words for each kind of unfinished reply contain, without case or punctuation. Parts are matched, so
# that a new word that plainly tells of a failure is one. Any other new word counts as finished, since hosts also coin
# their own for a healthy end, such as `eos` and `normal`. A reply with several is of the first kind here.
_PARTS_BY_KIND = {
    "refused": "refus",
    "filtered": (
        "filter|guardrail|moderat|censor|sensitive|toxic"  # OpenAI, Bedrock, Zhipu, Cohere
        "|safety|recitation|language|blocklist|prohibited|spii|jailbreak|escalation|modelarmor|puplimited"  # Gemini
    ),
    "length": (
        "length|maxtoken|maxoutput|maxmessages|tokenlimit|contextwindow|contextexceeded"
        "|continuation|errorlimit"  # Gemini, Cohere
    ),
    "malformed": (
        "malformed|schemaenforcement"  # Bedrock, Gemini, Anthropic
        "|unexpectedtoolcall|toomanytoolcalls|missingthoughtsignature|noimage"  # Gemini
    ),
    "paused": "pauseturn|compaction",  # Anthropic
    "cut off": (
        "error|fail|abort|cancel|interrupt|incomplete|truncat|timeout|timelimit|deadline|overload|ratelimit"
        "|other|steered|insufficient|repetition"  # Gemini, OpenAI's Responses API, DeepSeek, vLLM
    ),
    "pending": "^queued$|^inprogress$",  # OpenAI's Responses API, in the background
}
# Another round would meet the same filter, or start a second job beside the one that is pending.
_FINAL_KINDS = ("refused", "filtered", "pending")

# Where clients put a provider's word in `response_metadata`.
FINISH_KEYS = ("finish_reason", "stop_reason", "stopReason", "done_reason", "native_finish_reason")
_VERDICT_KEYS = frozenset(
    {*FINISH_KEYS, "normalized_finish_reason", "incomplete_details", "prompt_feedback", "status", INCOMPLETE_JSON}
)

_SHORTER = "Make the call again, with shorter arguments or fewer calls at once."
_ANSWERS = {
    "length": f"Not run: your reply was cut off at the length limit, so this call may be incomplete. {_SHORTER}",
    "cut off": f"Not run: your reply was cut off, so this call may be incomplete. {_SHORTER}",
    "malformed": "Not run: your reply was malformed. Make the call again, with arguments that fit the tool's schema.",
    "filtered": "Not run: the provider's content filter stopped your reply. Do not repeat this call.",
    "refused": "Not run: your reply ended in a refusal. Do not repeat this call.",
}

# LangChain accepts raw line breaks in a string too.
_JSON = json.JSONDecoder(strict=False)


def why_unfinished(reply: AIMessage) -> Unfinished | None:
    """What is wrong with `reply`, or `None`.

    Two odd endings count as finished: an empty reply that its provider calls finished, and text without tool calls
    that reached the length limit.
    """
    if _is_plainly_finished(reply):
        return None
    kind, word = _provider_verdict(reply)
    if kind == "length":
        return None if _is_only_text(reply) else Unfinished("length", may_retry=True, blocks_calls=True)
    if kind and kind != "paused":
        return Unfinished(f"{kind}: {word}", may_retry=kind not in _FINAL_KINDS, blocks_calls=True)
    if INCOMPLETE_JSON in reply.response_metadata or any(map(is_incomplete_json, _repaired_arguments(reply))):
        return Unfinished("cut off: incomplete JSON", may_retry=True, blocks_calls=True)
    if reply.invalid_tool_calls:
        return Unfinished("malformed: invalid_tool_calls", may_retry=True, blocks_calls=False)
    return Unfinished(f"paused: {word}", may_retry=True, blocks_calls=False) if kind else None


def is_cut_off_text(reply: AIMessage) -> bool:
    """Whether `reply` is text, without tool calls, that reached the length limit."""
    return _is_only_text(reply) and _provider_verdict(reply)[0] == "length"


def ended_early(reply: AIMessage | None) -> bool:
    """Whether there is a reply, and it is unfinished or is text that was cut off."""
    return (
        reply is not None and not _is_plainly_finished(reply) and bool(why_unfinished(reply) or is_cut_off_text(reply))
    )


def reply_that_broke_parsing(error: BaseException) -> AIMessage | None:
    """The unfinished or cut-off reply behind an error in parsing structured output, if that is what `error` is."""
    reply = getattr(error, "ai_message", None)
    # OpenAI's SDK raises before LangChain has made a message. Calls are left out, as they would not run.
    for choice in (field_of(getattr(error, "completion", None), "choices") or ())[:1]:
        text = "" if choice.message.tool_calls else choice.message.content or ""
        reply = AIMessage(text, response_metadata={"finish_reason": choice.finish_reason})
    return reply if isinstance(reply, AIMessage) and ended_early(reply) else None


def answer_to_unfinished(call: Call, why: Unfinished, reply: AIMessage | None = None) -> ToolMessage:
    """The error that tells the model why a call of its unfinished reply did not run, and what to do."""
    if is_unparsed(call) and not why.blocks_calls:
        return error_answer(call, INVALID, reply)
    return error_answer(call, _ANSWERS.get(why.cause.partition(":")[0], _ANSWERS["cut off"]), reply)


def answers_to_unparsed(state: Any, key: str) -> list[ToolMessage]:
    """Answers to the last reply's calls that did not parse, which `ToolNode` passes over."""
    batch = last_batch(state, key)
    if not (batch and batch.reply.invalid_tool_calls and (why := why_unfinished(batch.reply))):
        return []
    return [answer_to_unfinished(call, why, batch.reply) for call in batch.open if is_unparsed(call)]


def is_incomplete_json(text: str) -> bool:
    """Whether `text` does not begin with a whole JSON value. No text at all is a call without arguments."""
    try:
        _JSON.raw_decode(text.lstrip() or "{}")
    except (ValueError, RecursionError):
        return True
    return False


def _is_only_text(reply: AIMessage) -> bool:
    return not (reply.tool_calls or reply.invalid_tool_calls) and bool(reply.text.strip())


def _provider_verdict(reply: AIMessage) -> tuple[str | None, str | None]:
    """The kind of unfinished reply that the provider reports, and its word for it."""
    verdicts = [(kind, word) for word in _provider_words(reply) if (kind := _kind_of(word))]
    # Gemini says why it blocked a prompt in a field of its own, where every word means a filter.
    if blocked := field_of(reply.response_metadata.get("prompt_feedback"), "block_reason"):
        word = str(getattr(blocked, "name", blocked))
        if "UNSPECIFIED" not in word:
            verdicts.append(("filtered", word))
    if verdicts:
        return min(verdicts, key=lambda verdict: list(_PARTS_BY_KIND).index(verdict[0]))
    # LangChain's own word covers a provider's word that the table lacks. Its "other" says nothing.
    normalized = said_once(reply.response_metadata.get("normalized_finish_reason") or "")
    return (None if normalized == "other" else _kind_of(normalized)), normalized


def _is_plainly_finished(reply: AIMessage) -> bool:
    """A quick look that settles most replies, since several rules ask about each. It finds no odd word or part."""
    fields = vars(reply)
    metadata, extra = fields["response_metadata"], fields["additional_kwargs"]
    for key in _VERDICT_KEYS.intersection(metadata):
        if (word := metadata[key]) is not None and (type(word) is not str or _kind_of(word)):
            return False
    has_odd_part = fields["invalid_tool_calls"] or fields.get("tool_call_chunks") or any(extra.values())
    return type(fields["content"]) is str and not has_odd_part


@functools.lru_cache(maxsize=256)
def _kind_of(word: str) -> str | None:
    letters = re.sub("[^a-z]", "", said_once(word).lower())
    return next((kind for kind, parts in _PARTS_BY_KIND.items() if re.search(parts, letters)), None)


def _provider_words(reply: AIMessage) -> list[str]:
    metadata = reply.response_metadata
    # Beside a `finish_reason` of "stop", vLLM's `stop_reason` is the caller's own stop sequence.
    keys = [key for key in FINISH_KEYS if key != "stop_reason" or metadata.get("finish_reason") != "stop"]
    words = [field_of(metadata.get("incomplete_details"), "reason"), *map(metadata.get, keys)]
    if metadata.get("object") == "response":
        words.append(metadata.get("status"))
    if reply.additional_kwargs.get("refusal") or any(block.get("type") == "refusal" for block in blocks_of(reply)):
        words.append("refusal")
    return [said_once(word) for word in words if isinstance(word, str)]


def said_once(word: str) -> str:
    """Undo `"lengthlength"`, which LangChain makes of a word that comes in two chunks of a stream."""
    return word[: (word + word).find(word, 1)]


def _repaired_arguments(reply: AIMessage) -> Iterator[str]:
    """The arguments of the reply's parsed calls as they were streamed, where the reply still has that text."""
    raw_calls = reply.additional_kwargs.get("tool_calls") or ()
    parts = (*vars(reply).get("tool_call_chunks", ()), *blocks_of(reply), *raw_calls)
    parsed = {call["id"] for call in reply.tool_calls}
    for part in parts if parsed else ():
        if (field_of(part, "call_id") or field_of(part, "id")) in parsed:
            holder = field_of(part, "function") or part
            # The `input` of OpenAI's custom tools is free text, but that of a streamed Bedrock call is JSON.
            keys = ("args", "arguments", "partial_json", *(("input",) if field_of(part, "type") == "tool_use" else ()))
            yield from (text for key in keys if isinstance(text := field_of(holder, key), str))
