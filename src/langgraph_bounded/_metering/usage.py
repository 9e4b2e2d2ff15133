"""What a model call used, and how to read that from the counts that LangChain or a provider reports."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from .._shared.fields import field_of, fields_of


class Usage(NamedTuple):
    """What a model call used. Cached tokens are part of `input`, and reasoning tokens of `output`."""

    input: int
    output: int
    cache_read: int = 0
    cache_write: int = 0
    estimated: bool = False
    priced_apart: Mapping[str, int] = MappingProxyType({})
    """Counts that may have a price of their own, such as audio tokens and searches, by genai-prices' names."""
    passes: tuple[tuple[str | None, Usage], ...] = ()
    """Where the provider ran a model several times for this call: each pass, with its model if that is known."""

    @property
    def tokens(self) -> int:
        return self.input + self.output


def reported_usage(reported: Any) -> Usage | None:
    """Read LangChain's `usage_metadata` or a provider's own `usage`. All zeros is how some hosts say nothing."""
    if not reported:
        return None
    sent = _number(reported, "input_tokens", "prompt_tokens")
    received = _number(reported, "output_tokens", "completion_tokens")
    inputs = _details(
        reported, "input_token_details", "prompt_tokens_details", "input_tokens_details", "cache_creation"
    )
    outputs = _details(reported, "output_token_details", "completion_tokens_details", "output_tokens_details")
    # OpenAI's client puts the service tier before a name, and Anthropic splits cache writes by their lifetime.
    read = sum(count for name, count in inputs.items() if name.endswith(("cache_read", "cached_tokens")))
    read = read or _number(reported, "cached_tokens", "prompt_cache_hit_tokens")  # Moonshot's and DeepSeek's own.
    by_lifetime = sum(count for name, count in inputs.items() if name.startswith("ephemeral_"))
    written = sum(count for name, count in inputs.items() if name.endswith(("cache_creation", "cache_write_tokens")))
    written = max(written, by_lifetime)
    if field_of(reported, "prompt_tokens") is None:
        # Anthropic's own `input_tokens` leaves out what was cached.
        own_read, own_written = (_number(reported, f"cache_{kind}_input_tokens") for kind in ("read", "creation"))
        sent, read, written = sent + own_read + own_written, read or own_read, written or own_written
    sent = max(sent, read + written)
    received = max(received, _number(reported, "total_tokens") - sent)
    apart = {
        "input_audio_tokens": _number(inputs, "audio", "audio_tokens"),
        "output_audio_tokens": _number(outputs, "audio", "audio_tokens"),
        "output_reasoning_tokens": _number(outputs, "reasoning", "reasoning_tokens"),
    }
    apart = {name: count for name, count in apart.items() if count}
    if by_lifetime:
        apart["cache_write_1h_tokens"] = _number(inputs, "ephemeral_1h_input_tokens")
    return Usage(sent, received, read, written, priced_apart=apart) if sent or received else None


def _number(holder: Any, *names: str) -> int:
    """The first of the named fields that holds a count, or 0."""
    for name in names:
        if isinstance(count := field_of(holder, name), int | float) and 0 < count < math.inf:
            return int(count)
    return 0


def _details(reported: Any, *names: str) -> dict[str, int]:
    """The counts in the first of the named breakdowns that there is."""
    for name in names:
        if details := fields_of(field_of(reported, name)):
            return {str(key): _number(details, key) for key in details}
    return {}


def usage_by_pass(raw: Any) -> Usage | None:
    """Anthropic lists each pass of a call. Its totals leave out compactions, and the passes of an advisor model."""
    if not isinstance(iterations := field_of(raw, "iterations"), list):
        return None
    passes = [(field_of(one, "model"), usage) for one in iterations if (usage := reported_usage(one))]
    return sum_of_passes(passes) if passes else None


def sum_of_passes(passes: Sequence[tuple[str | None, Usage]]) -> Usage:
    usages = [usage for _, usage in passes]
    return Usage(
        input=sum(usage.input for usage in usages),
        output=sum(usage.output for usage in usages),
        cache_read=sum(usage.cache_read for usage in usages),
        cache_write=sum(usage.cache_write for usage in usages),
        estimated=any(usage.estimated for usage in usages),
        passes=tuple(passes),
    )
