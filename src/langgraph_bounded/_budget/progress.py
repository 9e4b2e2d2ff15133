"""Is the loop stuck? Keeps digests of its latest rounds, never their content."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

from langchain_core.messages import LC_AUTO_PREFIX, AIMessage, BaseMessage, ToolMessage
from pydantic import BaseModel

from .._replay import UNMISTAKABLE_ID
from .tally import LoopRecord

LONGEST_CYCLE = 5

_SCALARS, _SEQUENCES, _MAPPINGS = (str, int, float, type(None)), (list, tuple), (dict, Mapping)


def _has_new_id(part: Mapping[Any, Any]) -> bool:
    """A tool call, or a content block whose id LangChain made up."""
    return part.get("type") == "tool_call" or ("type" in part and str(part["id"]).startswith(LC_AUTO_PREFIX))


def _canonical(value: Any) -> str:
    """Text that is the same for equal values in every process, whatever their order of keys or their ids."""
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, _SEQUENCES):
        return f"[{','.join(map(_canonical, value))}]"
    if isinstance(value, _MAPPINGS):
        pairs = [f"{_canonical(k)}:{_canonical(v)}" for k, v in value.items() if k != "id" or not _has_new_id(value)]
        return f"{{{','.join(sorted(pairs))}}}"
    if isinstance(value, set | frozenset):
        return f"{{{','.join(sorted(map(_canonical, value)))}}}"
    if isinstance(value, BaseMessage):
        return _canonical([value.type, value.text, value.tool_calls if isinstance(value, AIMessage) else ()])
    if isinstance(value, BaseModel):
        return _canonical(dict(value))
    if dataclasses.is_dataclass(value):
        return _canonical({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    return repr(value)


def content_of(result: ToolMessage) -> Any:
    """Less the id of its call, which a rejected approval quotes."""
    if isinstance(result.content, str) and len(result.tool_call_id) >= UNMISTAKABLE_ID:
        return result.content.replace(result.tool_call_id, "")
    return result.content


def digest(*values: Any) -> str:
    """Of the values in any order."""
    text = "\n".join(sorted(map(_canonical, values)))
    return hashlib.blake2b(text.encode(errors="backslashreplace"), digest_size=5).hexdigest()


def watched(before: LoopRecord, latest: str) -> LoopRecord:
    """The loop's `recent` and `streaks` after a round whose digest is `latest`."""
    recent, streaks = before.get("recent", []), before.get("streaks", [])
    return {
        "recent": [latest, *recent[: LONGEST_CYCLE - 1]],
        "streaks": [
            (streaks[back] if back < len(streaks) else 0) + 1 if earlier == latest else 0
            for back, earlier in enumerate(recent)
        ],
    }


def is_stuck(loop: LoopRecord, repeats: int | None) -> bool:
    """A cycle of `n` rounds has come `repeats` times once `n * (repeats - 1)` rounds matched the one `n` back."""
    if repeats is None or "recent" not in loop:
        return False
    streaks = loop["streaks"]
    return repeats == 1 or (any(streaks) and any(streak >= n * (repeats - 1) for n, streak in enumerate(streaks, 1)))
