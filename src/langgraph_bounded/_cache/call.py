"""One call of a `@cached` function: its key, the entry that is stored for it, and whether an entry answers it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig

from .._errors import UsageError
from .._history.fresh_ids import message_ids, messages_in, open_calls, paired_calls, refreshed
from .._shared.arguments import MISSING, Arguments
from .._shared.fields import field_of, fields_of
from .._shared.log import log_event
from .keys import Key, make_key
from .state import has_commands, is_copy, updates_in, with_library_keys_of, without_library_keys
from .whole import Watch

# It is part of each key, so that releases that store entries differently, or share them differently, can use one cache.
_ENTRY_FORMAT = 3

SCALARS = (str, bytes, int, float, type(None), tuple, frozenset)


class CacheEntry(TypedDict):
    """A stored result, and how it refers to the input that it was computed from."""

    result: Any
    echoed: list[str]
    """The fields of the state that are not in the key, but that the result hands back. A hit needs them equal too."""
    digest: str
    """The digest of the key's fields and the echoed ones together."""
    messages: dict[str, int]
    """For the id of each message that the result took from the input, its position among the input's messages."""
    kept_ids: list[str]
    """The ids of such messages that are dicts. They count in the key, so they are the same at a hit."""
    call_ids: list[str]
    """The ids of the input's tool calls, in order."""
    open_calls: dict[str, str]
    """The tool calls that were waiting in the state, if the result answers one that is not in the key."""
    instance: Callable[[], object] | None
    """Keeps a method's object alive. Its `id` is in the key, and must not pass to another object."""


class CachedCall:
    """What one call was given. It is read before the function runs, because the function may change its arguments.

    Args:
        name: What log records call the function.
        values: Those that make the key, by name.
        state: The first argument, unless it is itself in `values`.
        context: What else belongs in the key, such as the scope.
        is_node: Whether the result is an update to a graph's state, and not a tool's or a helper's data.
        arguments: All the arguments, of which a tool's have its call's id and the state that it was injected.
        instance: The object whose method this is, if it has results of its own.
        is_graph: Whether the function runs a graph, which hands back all the fields that it has, changed or not.
    """

    def __init__(
        self,
        name: str,
        values: dict[str, Any],
        *,
        state: object,
        context: list[object],
        is_node: bool,
        arguments: Arguments | None = None,
        instance: object = None,
        is_graph: bool = False,
    ) -> None:
        self._tool_call_id = (arguments.tool_call_id() or arguments.sent_tool_call_id()) if arguments else None
        self._name, self._values, self._state = name, values, state
        self._context = [_ENTRY_FORMAT, *context, None if instance is None else id(instance)]
        self._keep_instance = None if instance is None else lambda: instance  # The cache does not copy a function.
        self._is_node, self._is_graph = is_node, is_graph
        self.watch = Watch()
        fields = dict(fields_of(state))
        for parameter, given in (arguments.injected_states() if arguments else {}).items():
            if parameter not in values:
                fields.update(fields_of(given) or {parameter: given})
        self._unkeyed = {key: value for key, value in fields.items() if isinstance(key, str) and key not in values}
        self._keyed_fields = values.keys() & fields.keys()
        self.key = make_key(self._context, values.items())

    def _key_with(self, echoed: list[str]) -> tuple[Key, dict[str, Any]]:
        """The key if these fields count too, and the values that make it."""
        values = self._values | {name: self._unkeyed[name] for name in echoed}
        return make_key(self._context, values.items()) if echoed else self.key, values

    def entry(self, result: object, config: RunnableConfig) -> CacheEntry | None:
        """What to store for `result`, which was computed under `config`. `None` if it must not or cannot be stored."""
        with logging_errors(self._name, "store"):
            if not self.watch.is_whole(result, config):
                return None
            result = with_library_keys_of(None, without_library_keys(result) if self._is_node else result)
            messages, ids = messages_in(result), set(message_ids(result))
            echoed = self._echoed(result, ids)
            key, values = self._key_with(echoed)
            positions = {m.id: position for position, m in enumerate(key.messages) if m.id and m.id in ids}
            given_ids = message_ids(values) if any(isinstance(message, dict) for message in messages) else []
            answers = {field_of(message, "tool_call_id") for message in messages} - {None, *key.call_ids}
            waiting = open_calls(self._state) if answers and not self._tool_call_id else {}
            return CacheEntry(
                result=result,
                echoed=echoed,
                digest=key.digest,
                messages=positions,
                kept_ids=[id_ for id_ in given_ids if id_ in ids and id_ not in positions],
                call_ids=key.call_ids if messages else [],
                open_calls=waiting if answers.intersection(waiting) else {},
                instance=self._keep_instance,
            )
        return None

    def _echoed(self, result: object, ids: set[str]) -> list[str]:
        """The fields outside the key that `result` hands back.

        Without this, a hit on `{**state, "answer": ...}` would give one caller's other fields to the next.
        """
        unkeyed = without_library_keys(self._unkeyed) if self._is_node or has_commands(result) else self._unkeyed
        echoed = {name for name, value in unkeyed.items() if ids and ids & set(message_ids({name: value}))}
        required = without_library_keys(unkeyed).keys() | self._keyed_fields
        for update in updates_in(result):
            has_every_field = self._is_graph or required <= update.keys()
            for name, value in unkeyed.items():
                if has_every_field:
                    is_echo = name in update and is_copy(update[name], value)
                else:  # Python shares equal numbers and texts, so being the same object says nothing about those.
                    is_echo = update.get(name, MISSING) is value and not isinstance(value, SCALARS)
                if is_echo:
                    echoed.add(name)
        return sorted(echoed)

    def replay(self, entry: CacheEntry, result: Any) -> Any:
        """Fit `result`, a copy of the one in `entry`, to this call. It gives `MISSING` if the entry does not apply."""
        with logging_errors(self._name, "read"):
            try:
                key, _ = self._key_with(entry["echoed"])
            except (KeyError, UsageError):
                return MISSING
            answered = entry["open_calls"]
            waiting = open_calls(self._state) if answered else {}
            if key.digest != entry["digest"] or len(waiting) != len(answered):
                return MISSING
            ids = dict(zip(entry["call_ids"], key.call_ids, strict=False)) | paired_calls(answered, waiting)
            originals = {old_id: key.messages[position] for old_id, position in entry["messages"].items()}
            ids.update({old_id: message.id for old_id, message in originals.items() if message.id})
            ids.update({id_: id_ for id_ in entry["kept_ids"]})
            for message in messages_in(result):
                if isinstance(message, BaseMessage):
                    _reset_metadata(message, originals.get(message.id or ""))
            return with_library_keys_of(self._state, refreshed(result, self._tool_call_id, ids))
        return MISSING


def _reset_metadata(message: BaseMessage, original: BaseMessage | None) -> None:
    """A message from this call's input keeps its own metadata. A new one used no tokens."""
    if original is not None:
        message.response_metadata = dict(original.response_metadata)
    if isinstance(message, AIMessage) and original is not None:
        message.usage_metadata = getattr(original, "usage_metadata", None)
    elif isinstance(message, AIMessage) and message.usage_metadata:
        message.usage_metadata = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}


@contextmanager
def logging_errors(name: str, action: str) -> Iterator[None]:
    """Log an error of the block instead of raising it. A cache's trouble must not fail the call."""
    try:
        yield
    except Exception as error:
        fields = {"name": name, "action": action, "error": type(error).__name__}
        log_event(logging.WARNING, "cache_error", f"Could not {action} a cached result", **fields)
