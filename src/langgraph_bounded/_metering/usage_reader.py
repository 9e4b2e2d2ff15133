"""Follows one model call from its start to its reply or error, to tell what it used."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.messages.ai import UsageMetadata, add_usage
from langchain_core.outputs import ChatGenerationChunk, LLMResult

from .._history.blocks import Block, blocks_of
from .._history.streamed_calls import StreamedCalls
from .._history.unfinished import said_once
from .._shared.fields import field_of
from .estimates import StreamedOutput, text_in, text_tokens, tokens_beside_text, tokens_in_request
from .usage import Usage, reported_usage, sum_of_passes, usage_by_pass


class UsageReader:
    """Reads what one model call used. Tell it of each chunk or event, and then of the reply or the error.

    Attributes:
        client: LangChain's description of the chat model.
        provider: LangChain's name for the model's provider, or empty text.
        models: The model's names. The one in the reply comes first, once there is one.
        reply_metadata: What the provider said about its reply.
        output: The estimate of what has been streamed so far.
        last_prose: The text and reasoning of the latest chunk.
    """

    reply_metadata: Mapping[str, Any] = {}
    last_prose = ""
    has_replied = _has_chunks = _has_events = _has_running_totals = False
    _chunk_usage: UsageMetadata | None = None

    def __init__(self, prompt: Sequence[Any], serialized: Any, details: Mapping[str, Any]) -> None:
        """`details` are the keywords that LangChain gives a callback at the start of the call."""
        metadata = details.get("metadata") or {}
        self._prompt, self.output = prompt, StreamedOutput()
        self._settings: Mapping[str, Any] = details.get("invocation_params") or {}
        self.client: Mapping[str, Any] = serialized or {}
        self.provider = str(metadata.get("ls_provider") or "")
        self.models: tuple[str, ...] = (str(metadata.get("ls_model_name") or self.client.get("name", "model")),)

    @cached_property
    def _calls(self) -> StreamedCalls:
        return StreamedCalls()

    def assume_name(self, served: str) -> None:
        """Go by this name too, until a reply gives the model's own."""
        self.models = (served, self.models[-1])

    def setting(self, name: str) -> Any:
        """What the provider says that it served the call with, or else what the request asked for."""
        served = self.reply_metadata
        return served.get(name) or field_of(served.get("usage"), name) or self._settings.get(name)

    def tokens_beside_text(self, per_media_block: int) -> int:
        """The estimate of the request's tools, schemas and media."""
        return tokens_beside_text(self._prompt, self._settings, per_media_block)

    def streamed(self, token: Any, chunk: Any) -> bool:
        """Take note of one chunk of a stream. Return whether it is output, and not a part of the stream's ending."""
        self._has_chunks = True
        chunk = chunk if hasattr(chunk, "message") else ChatGenerationChunk(message=AIMessageChunk(content=str(token)))
        message = chunk.message
        self._calls.add(chunk)
        prose = text_in(message.content) or text_in(message.additional_kwargs)
        arguments = "".join([part.get("args") or "" for part in getattr(message, "tool_call_chunks", ())])
        has_ended = self._calls.has_finished or getattr(message, "chunk_position", None) == "last"
        if is_output := bool(prose or arguments or not has_ended):
            self.last_prose = prose
            self.output.add(prose + arguments)
        reported = getattr(message, "usage_metadata", None)
        if reported and (reported["input_tokens"] or reported["output_tokens"]):
            self._has_running_totals = self._has_running_totals or self._repeats_totals(reported)
            is_total = self._has_running_totals and reported["input_tokens"] > 0
            self._chunk_usage = reported if is_total else add_usage(self._chunk_usage, reported)
            if reported["output_tokens"]:
                self.output.correct(self._chunk_usage["output_tokens"])
        return is_output

    def _repeats_totals(self, reported: UsageMetadata) -> bool:
        """Some hosts repeat the totals so far in each chunk, and LangChain adds those up all the same."""
        # Google's clients work out the differences themselves, and a prompt can grow there, by a server-side tool.
        if not (so_far := self._chunk_usage) or self.provider.startswith("google"):
            return False
        repeats_prompt = reported["input_tokens"] >= so_far["input_tokens"] > 0
        return repeats_prompt and reported["output_tokens"] >= so_far["output_tokens"]

    def streamed_event(self, event: Any) -> bool:
        """As `streamed`, for an event of LangChain's event protocol. Most clients send their chunks too, and first."""
        self._has_events = True
        if self._has_chunks or not (delta := field_of(event, "delta")):
            return False
        self.last_prose = text_in(delta)
        self.output.add(self.last_prose + (field_of(delta, "args") or ""))
        return True

    def replied(self, response: LLMResult) -> Usage | None:
        """What the call used. `None` for a hit of LangChain's LLM cache, which replays an earlier call's counts."""
        generations = response.generations[0] if response.generations else []
        message = getattr(generations[0], "message", None) if generations else None
        reported = getattr(message, "usage_metadata", None)
        if reported and reported.get("total_cost") == 0:
            return None
        self.has_replied = True
        if (self._has_chunks or self._has_events) and isinstance(message, AIMessage):
            self._calls.mark(message)
        about = self.reply_metadata = {**(response.llm_output or {}), **getattr(message, "response_metadata", {})}
        if isinstance(served := about.get("model_name") or about.get("model"), str) and served:
            self.models = (said_once(served), self.models[-1])
        # The event protocol keeps only the last chunk's count of cached tokens.
        if self._chunk_usage and (self._has_running_totals or self._has_events):
            reported = self._chunk_usage
        usage = reported_usage(reported)
        if "token_usage" in about or "usage" in about:
            usage = usage_by_pass(about.get("usage")) or self._with_own_counts(usage)
        if not usage:
            replies = [getattr(generation, "message", generation.text) for generation in generations]
            reasoning = text_in(getattr(message, "additional_kwargs", None))
            usage = self._estimate(text_tokens(replies) + text_tokens([reasoning]))
        elif usage.cache_write and not usage.passes:
            usage = self._with_cache_lifetime(usage)
        return self._with_server_work(usage, message)

    def failed(self, error: BaseException | None, response: LLMResult | None) -> Usage | None:
        """What the call used before it failed. `None` if there is no sign that the model served anything."""
        # A reply that OpenAI's client could not parse has its usage on the exception if cut off, else in the body.
        if usage := reported_usage(field_of(field_of(error, "completion"), "usage")):
            return usage
        for generations in response.generations if response else ():
            for generation in generations:
                body = getattr(getattr(generation, "message", None), "response_metadata", {}).get("body")
                if usage := reported_usage(field_of(body, "usage")):
                    return usage
        so_far = reported_usage(self._chunk_usage)
        if so_far and 0 < self.output.tokens <= so_far.output:
            return so_far
        return self._estimate() if so_far or self.output.tokens else None

    def _estimate(self, output: int = 0) -> Usage:
        usage = reported_usage(self._chunk_usage) or Usage(tokens_in_request(self._prompt, self._settings), 0)
        return usage._replace(output=max(output, self.output.tokens, 1), estimated=True)

    def _with_own_counts(self, usage: Usage | None) -> Usage | None:
        """Fill in from the provider's own counts. LangChain misses some hosts' names for cached tokens."""
        own = reported_usage(self.reply_metadata.get("token_usage")) or reported_usage(self.reply_metadata.get("usage"))
        if usage and own and usage.cache_read < own.cache_read <= usage.input:
            return usage._replace(cache_read=own.cache_read)
        return usage or own

    def _with_cache_lifetime(self, usage: Usage) -> Usage:
        """A stream does not say how long its cache writes live, which sets their price. The request does."""
        if "cache_write_1h_tokens" in usage.priced_apart:
            return usage
        blocks = [block for message in self._prompt for block in blocks_of(message)]
        holders = (self._settings, self._settings.get("model_kwargs"), *(self._settings.get("tools") or ()), *blocks)
        holders += tuple(field_of(holder, "extras") for holder in holders)
        if all(field_of(field_of(holder, "cache_control"), "ttl") != "1h" for holder in holders):
            return usage
        return usage._replace(priced_apart={**usage.priced_apart, "cache_write_1h_tokens": usage.cache_write})

    def _with_server_work(self, usage: Usage, reply: Any) -> Usage:
        """Add what the provider did on its own side and LangChain's counts leave out: more passes, and searches."""
        blocks, raw = blocks_of(reply), self.reply_metadata.get("usage")
        if not (blocks or raw or "grounding_metadata" in self.reply_metadata):
            return usage
        if raw is None and self.provider.startswith("anthropic") and (passes := list(self._passes_behind(blocks))):
            usage = sum_of_passes([*passes, (None, usage)])
        searches = field_of(field_of(raw, "server_tool_use"), "web_search_requests")
        if searches is None:
            searches = self._google_searches() or sum(map(_is_web_search, blocks))
        return usage._replace(priced_apart={**usage.priced_apart, "web_searches": searches}) if searches else usage

    def _passes_behind(self, blocks: Sequence[Block]) -> Iterator[tuple[str | None, Usage]]:
        """Anthropic's client drops `iterations` from a stream, where a pass shows only as what it wrote."""
        tools = self._settings.get("tools") or ()
        advisor = next((field_of(tool, "model") for tool in tools if field_of(tool, "name") == "advisor"), None)
        models = {"compaction": None, "advisor_tool_result": advisor}
        for block in blocks:
            kind = field_of(block.get("extras"), "block_type") or block.get("type")  # In either form of block.
            if kind in models and not field_of(block.get("content") or block.get("output"), "error_code"):
                read, written = tokens_in_request(self._prompt, self._settings), text_tokens([text_in(block)])
                yield models[kind], Usage(read, written, estimated=True)

    def _google_searches(self) -> int:
        """Gemini bills each distinct query that is not empty. Before Gemini 3, it bills one for the whole prompt."""
        grounding = self.reply_metadata.get("grounding_metadata")
        queries = set(filter(None, field_of(grounding, "web_search_queries") or ()))
        return 1 if queries and re.search(r"gemini-[12]\b", self.models[0]) else len(queries)


def _is_web_search(block: Block) -> bool:
    kind = block.get("type")
    if kind != "web_search_call" and not (str(kind).startswith("server_tool_") and block.get("name") == "web_search"):
        return False
    # OpenAI's tool also opens and reads pages, which is no search.
    return field_of(block.get("action") or block.get("args"), "type") in (None, "search")
