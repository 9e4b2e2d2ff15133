"""Estimates tokens from the characters of text: before a call, during a stream, and where a provider reports none."""

from __future__ import annotations

import json
import math
import re
import string
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter, methodcaller
from typing import Any

from .._history.blocks import blocks_of

# The tokens that 100 bytes of UTF-8 come to, by their kind. `benchmarks/estimates.py` holds these against tokenizers.
_TOKENS_PER_100 = {
    string.ascii_lowercase.encode(): 25,
    (string.ascii_uppercase + string.punctuation).encode(): 40,
    string.digits.encode(): 110,
    b" \t": 10,
    b"\n": 50,
    # Any other character counts by its first byte, which tells its length.
    bytes(range(0xC0, 0xE0)): 35,  # Greek, Cyrillic, Arabic, and letters with accents
    bytes(range(0xE0, 0xF0)): 75,  # Chinese, Japanese and Korean
    bytes(range(0xF0, 0xF8)): 150,  # Emoji
}
_WEIGHTS = bytes(sum(weight for kind, weight in _TOKENS_PER_100.items() if byte in kind) for byte in range(256))
# Of a long text, the start is read whole and the rest by samples. They stay in place as a history grows.
_READ_WHOLE, _SAMPLE, _SAMPLE_EVERY = 4000, 32, 499

# The settings of a request that the model reads as part of its prompt.
_PROMPT_SETTINGS = ("tools", "functions", "toolConfig", "response_format", "system")
# A block's fields that hold text for the model. Those of files and media, such as `base64` and `url`, are not here.
_TEXT_FIELDS = ("text", "thinking", "reasoning", "reasoning_content", "summary", "content", "output", "value", "source")
_MEDIA = re.compile("image|audio|video|media|file|document")
# What frames a message, and what a small image takes. The size of a file says too little about its tokens.
_PER_MESSAGE, _PER_MEDIA_BLOCK = 4, 85
_are_plain = {str}.issuperset


def tokens_in_text(text: str) -> float:
    """About how many tokens `text` has."""
    if len(text) <= _READ_WHOLE:
        return _weigh(text)
    sample = "".join([text[start : start + _SAMPLE] for start in range(_READ_WHOLE, len(text), _SAMPLE_EVERY)])
    return _weigh(text[:_READ_WHOLE]) + _weigh(sample) * (len(text) - _READ_WHOLE) / len(sample)


def _weigh(text: str) -> float:
    return sum(text.encode(errors="replace").translate(_WEIGHTS)) / 100


def text_tokens(prompt: Sequence[Any]) -> int:
    """About how many tokens the text of these messages, or strings, has. Media and binary files do not count."""
    if not prompt or isinstance(prompt[0], str):
        return int(tokens_in_text("".join(prompt)))
    # This reads the whole history before every call, so its loops are left to builtins.
    fields = list(map(vars, prompt))
    contents = list(map(itemgetter("content"), fields))
    calls = chain.from_iterable(filter(None, map(methodcaller("get", "tool_calls"), fields)))
    text = "".join(contents if _are_plain(map(type, contents)) else map(text_in, contents))
    return int(tokens_in_text(text) + tokens_in_text("".join(map(str, map(itemgetter("args"), calls)))))


def text_in(content: Any) -> str:
    """The text and reasoning in a message's content, in a block, or in its `additional_kwargs`."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(map(text_in, content))
    if not isinstance(content, dict):
        return ""
    if "json" in content:
        return str(content["json"])
    if content.get("type") == "text":  # Anthropic has the text of a document under `data`.
        return text_in(content.get("text") or content.get("data"))
    return "".join([text_in(content[name]) for name in _TEXT_FIELDS if name in content])


def tokens_in_request(prompt: Sequence[Any], settings: Mapping[str, Any]) -> int:
    """Estimate the whole input of a call."""
    return text_tokens(prompt) + tokens_beside_text(prompt, settings, _PER_MEDIA_BLOCK) + len(prompt) * _PER_MESSAGE


def tokens_beside_text(prompt: Sequence[Any], settings: Mapping[str, Any], per_media_block: int) -> int:
    """Estimate the media of a call's messages, and the tools and schemas among its settings."""
    read = [settings[name] for name in _PROMPT_SETTINGS if settings.get(name)]
    schemas = json.dumps(read, default=_described, skipkeys=True, ensure_ascii=False)
    media = sum(bool(_MEDIA.search(str(block.get("type")))) for message in prompt for block in blocks_of(message))
    return text_tokens([schemas]) + media * per_media_block


def _described(value: Any) -> Any:
    """What a model is told of a tool or a schema that is not plain data."""
    schema = getattr(value, "model_json_schema", None)
    return schema() if schema and isinstance(value, type) else str(value)


class StreamedOutput:
    """The running estimate of one reply's output tokens. A chunk takes the same time however many came before it."""

    _by_chunks, _by_text = 0, 0.0

    @property
    def tokens(self) -> int:
        """What the text comes to, but at least one for each chunk."""
        return max(self._by_chunks, math.ceil(self._by_text))

    def add(self, text: str) -> None:
        """Count a chunk. One without text is a token too, since some clients drop the text of reasoning."""
        self._by_chunks += 1
        self._by_text += tokens_in_text(text) if text else 1

    def correct(self, tokens: int) -> None:
        """Go on from the provider's own count of the output so far."""
        self._by_chunks = self._by_text = tokens
