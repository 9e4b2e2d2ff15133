"""Estimates tokens from the length of text: before a call, and for one whose provider reports none."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import itemgetter, methodcaller
from typing import Any

from langchain_core.messages import BaseMessage, is_data_content_block
from langchain_core.messages.utils import count_tokens_approximately

from .._history.blocks import blocks_of

CHARACTERS_PER_TOKEN = 4
# The settings of a request that the model reads as part of its prompt.
_PROMPT_SETTINGS = ("tools", "functions", "toolConfig", "response_format", "system")
_MEDIA_BLOCKS = ("image", "document", "file", "media", "audio", "video", "input_audio", "input_file", "input_image")
# A block's fields that hold text for the model. Those of files and media, such as `base64` and `url`, are not here.
_TEXT_FIELDS = ("text", "thinking", "reasoning", "content", "json", "output")
_FILE_TYPES = ("file", "document", "text-plain")
_are_plain = {str}.issuperset


def text_tokens(prompt: Sequence[Any]) -> int:
    """About how many tokens the text of these messages, or strings, has. Files and media do not count."""
    if not prompt or isinstance(prompt[0], str):
        return sum(map(len, prompt)) // CHARACTERS_PER_TOKEN
    # This reads the whole history before every call, so its loops are left to builtins.
    fields = list(map(vars, prompt))
    contents = list(map(itemgetter("content"), fields))
    characters = sum(map(len if _are_plain(map(type, contents)) else _length, contents))
    calls = chain.from_iterable(filter(None, map(methodcaller("get", "tool_calls"), fields)))
    characters += sum(map(len, map(str, map(itemgetter("args"), calls))))
    return characters // CHARACTERS_PER_TOKEN


def _length(content: Any) -> int:
    if isinstance(content, str):
        return len(content)
    if isinstance(content, list):
        return sum(map(_length, content))
    if not isinstance(content, dict) or content.get("type") in _FILE_TYPES:
        return 0
    parts = [(name, content[name]) for name in _TEXT_FIELDS if name in content]
    return sum(len(str(part)) if name == "json" else _length(part) for name, part in parts)


def tokens_in_request(prompt: Sequence[Any], settings: Mapping[str, Any]) -> int:
    """Estimate the input of a call: its messages, and the tools and schemas among its settings."""
    read = [settings[name] for name in _PROMPT_SETTINGS if settings.get(name)]
    characters = sum(len(json.dumps(value, default=_described, skipkeys=True)) for value in read)
    return tokens_in(prompt) + math.ceil(characters / CHARACTERS_PER_TOKEN)


def characters_in(chunk: Any) -> int:
    """The text, reasoning and tool arguments of a streamed message chunk."""
    thoughts = [block.get("thinking") or block.get("reasoning") for block in blocks_of(chunk)]
    arguments = [part.get("args") for part in getattr(chunk, "tool_call_chunks", ())]
    parts = (chunk.text, chunk.additional_kwargs.get("reasoning_content"), *thoughts, *arguments)
    return sum(len(part) for part in parts if isinstance(part, str))


def tokens_in(messages: Sequence[Any]) -> int:
    """Estimate the tokens of messages. A file counts as a small image does, since its bytes are not read as text."""
    return count_tokens_approximately(map(_without_media, messages))


def _without_media(message: Any) -> Any:
    if not isinstance(message, BaseMessage) or isinstance(message.content, str):
        return message
    return message.model_copy(update={"content": [{"type": "image"} if _is_media(b) else b for b in message.content]})


def _is_media(block: Any) -> bool:
    if not isinstance(block, dict) or block.get("type") == "text-plain":
        return False
    return block.get("type") in _MEDIA_BLOCKS or is_data_content_block(block)


def _described(value: Any) -> Any:
    """What a model is told of a tool or a schema that is not plain data."""
    schema = getattr(value, "model_json_schema", None)
    return schema() if schema and isinstance(value, type) else str(value)
