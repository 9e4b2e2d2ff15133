"""What a model call used, and how to read that from the counts that LangChain or a provider reports."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from .._shared.fields import field_of, fields_of

# The breakdowns of a call's input and of its output, by LangChain's name and then by providers' own.
_OF_INPUT = ("input_token_details", "prompt_tokens_details", "input_tokens_details", "cache_creation")
_OF_OUTPUT = ("output_token_details", "completion_tokens_details", "output_tokens_details")
_BREAKDOWNS = frozenset(_OF_INPUT + _OF_OUTPUT)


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
    fields = fields_of(reported)
    counts = _counts_in(fields)
    sent = counts.get("input_tokens") or counts.get("prompt_tokens", 0)
    received = counts.get("output_tokens") or counts.get("completion_tokens", 0)
    read, written, apart = (0, 0, {}) if _BREAKDOWNS.isdisjoint(fields) else _read_breakdowns(fields)
    read = read or counts.get("cached_tokens") or counts.get("prompt_cache_hit_tokens", 0)  # Moonshot, DeepSeek
    own_read, own_written = counts.get("cache_read_input_tokens", 0), counts.get("cache_creation_input_tokens", 0)
    # Anthropic's own `input_tokens` leaves out what was cached.
    if (own_read or own_written) and fields.get("prompt_tokens") is None:
        sent, read, written = sent + own_read + own_written, read or own_read, written or own_written
    sent = max(sent, read + written)
    received = max(received, counts.get("total_tokens", 0) - sent)
    return Usage(sent, received, read, written, priced_apart=apart) if sent or received else None


def _read_breakdowns(fields: Mapping[Any, Any]) -> tuple[int, int, dict[str, int]]:
    """The tokens that were read from the cache, those written to it, and the counts that are priced apart."""
    inputs, outputs = _details(fields, _OF_INPUT), _details(fields, _OF_OUTPUT)
    read = written = by_lifetime = 0
    # OpenAI's client puts the service tier before a name, and Anthropic splits cache writes by their lifetime.
    for name, count in inputs.items():
        read += count if name.endswith(("cache_read", "cached_tokens")) else 0
        written += count if name.endswith(("cache_creation", "cache_write_tokens")) else 0
        by_lifetime += count if name.startswith("ephemeral_") else 0
    kinds = {
        "input_audio_tokens": inputs.get("audio") or inputs.get("audio_tokens"),
        "output_audio_tokens": outputs.get("audio") or outputs.get("audio_tokens"),
        "output_reasoning_tokens": outputs.get("reasoning") or outputs.get("reasoning_tokens"),
    }
    apart = {name: count for name, count in kinds.items() if count}
    if by_lifetime:
        apart["cache_write_1h_tokens"] = inputs.get("ephemeral_1h_input_tokens", 0)
    return read, max(written, by_lifetime), apart


def _counts_in(fields: Mapping[Any, Any]) -> dict[str, int]:
    """Those of the fields that hold a number above 0."""
    return {str(name): int(n) for name, n in fields.items() if isinstance(n, (int, float)) and 0 < n < math.inf}


def _details(fields: Mapping[Any, Any], names: Sequence[str]) -> dict[str, int]:
    """The counts in the first of the named breakdowns that there is."""
    details = next(filter(None, map(fields.get, names)), None)
    return _counts_in(fields_of(details)) if details else {}


def usage_by_pass(raw: Any) -> Usage | None:
    """Anthropic lists each pass of a call. Its totals leave out compactions, and the passes of an advisor model."""
    if not isinstance(iterations := field_of(raw, "iterations"), list):
        return None
    passes = [(field_of(one, "model"), usage) for one in iterations if (usage := reported_usage(one))]
    return sum_of_passes(passes) if passes else None


def sum_of_passes(passes: Sequence[tuple[str | None, Usage]]) -> Usage:
    usages = [usage for _, usage in passes]
    sent, received, read, written = (sum(counts) for counts in zip(*(usage[:4] for usage in usages), strict=True))
    return Usage(sent, received, read, written, any(usage.estimated for usage in usages), passes=tuple(passes))
