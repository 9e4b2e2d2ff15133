"""How many tokens one model call used, from whatever its client reports."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from langchain_core.messages.utils import count_tokens_approximately
from langchain_core.outputs import LLMResult

_CHARACTERS_PER_TOKEN = 4


class Usage(NamedTuple):
    """Cached tokens are part of `input`, and reasoning tokens of `output`."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    estimated: bool = False

    @property
    def tokens(self) -> int:
        return self.input + self.output


def _reported(reported: Any) -> Usage | None:
    """From LangChain's `usage_metadata` or a provider's own `usage`. All zeros is how some hosts say nothing."""
    if not isinstance(reported, dict):
        return None
    read = written = 0
    for name, count in (reported.get("input_token_details") or reported.get("prompt_tokens_details") or {}).items():
        # OpenAI puts the service tier before the name, and Anthropic splits writes by lifetime.
        if name.endswith(("cache_read", "cached_tokens")):
            read += count or 0
        elif name.endswith("cache_creation") or name.startswith("ephemeral_"):
            written += count or 0
    sent = max(reported.get("input_tokens") or reported.get("prompt_tokens") or 0, read + written)
    received = reported.get("output_tokens") or reported.get("completion_tokens") or 0
    received = max(received, (reported.get("total_tokens") or 0) - sent)
    return Usage(sent, received, read, written) if sent or received else None


class ModelCall:
    """One call, from its start to its reply or error."""

    __slots__ = ("_characters", "_chunks", "_prompt", "_running_totals", "models", "provider")

    def __init__(self, prompt: Sequence[Any], metadata: Mapping[str, Any], class_name: str) -> None:
        self._prompt = prompt
        self._characters = 0
        self._chunks: Usage | None = None
        self._running_totals = False
        self.models: tuple[str, ...] = (metadata.get("ls_model_name") or class_name,)
        self.provider: str | None = metadata.get("ls_provider")

    def streamed(self, token: Any, chunk: Any) -> None:
        message = getattr(chunk, "message", None)
        arguments = [part["args"] or "" for part in getattr(message, "tool_call_chunks", ())]
        self._characters += len(str(token)) + sum(map(len, arguments))
        if (usage := _reported(getattr(message, "usage_metadata", None))) is None:
            return
        so_far = self._chunks
        # Only a running total counts the whole prompt again. LangChain adds such chunks up all the same.
        if so_far and usage.input >= so_far.input > 0:
            self._running_totals = True
        elif so_far:
            usage = Usage(*(a + b for a, b in zip(so_far[:4], usage[:4], strict=True)))  # type: ignore[arg-type]
        self._chunks = usage

    def replied(self, response: LLMResult) -> Usage | None:
        """`None` for a hit of LangChain's LLM cache, which replays the counts of the call that was paid for."""
        generations = response.generations[0] if response.generations else []
        message = getattr(generations[0], "message", None) if generations else None
        reported = getattr(message, "usage_metadata", None)
        if reported and reported.get("total_cost") == 0:
            return None
        about = {**(response.llm_output or {}), **getattr(message, "response_metadata", {})}
        if isinstance(served := about.get("model_name") or about.get("model"), str) and served:
            self.models = (served, *self.models)
        if self._running_totals:
            return self._chunks
        if usage := _reported(reported) or _reported(about.get("token_usage")) or _reported(about.get("usage")):
            return usage
        return self._estimate(count_tokens_approximately([getattr(g, "message", g.text) for g in generations]))

    def failed(self, error: BaseException | None, response: LLMResult | None) -> Usage | None:
        """`None` if there is no sign that the model served anything."""
        # A reply that OpenAI's client could not parse: on the exception if cut short, else in the body.
        cut_short = getattr(getattr(error, "completion", None), "usage", None)
        if cut_short is not None and (usage := _reported(cut_short.model_dump())):
            return usage
        for generations in response.generations if response else ():
            for generation in generations:
                body = getattr(getattr(generation, "message", None), "response_metadata", {}).get("body")
                if isinstance(body, Mapping) and (usage := _reported(body.get("usage"))):
                    return usage
        if self._chunks and self._chunks.output:
            return self._chunks
        if self._chunks or self._characters:
            return self._estimate(math.ceil(self._characters / _CHARACTERS_PER_TOKEN))
        return None

    def _estimate(self, output: int) -> Usage:
        sent = self._chunks.input if self._chunks else count_tokens_approximately(self._prompt)
        return Usage(sent, max(output, 1), estimated=True)
