"""One call of a `@cached` function: its key, what is stored for it, and whether an entry answers it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from langchain_core.messages import AIMessage, BaseMessage

from .. import _clock
from .._arguments import MISSING, Arguments
from .._errors import UsageError
from .._replay import Message, message_ids, messages_in, open_calls, paired_calls, refreshed
from .keys import Key, make_key
from .state import fields_of, is_copy, is_own, updates_in, with_own_payloads, without_own_keys

_SCALARS = (str, bytes, int, float, type(None), tuple, frozenset)


class Entry(TypedDict):
    """A stored result, and how it refers to its input. All but `result` is plain data."""

    result: Any
    stored_at: float
    echoed: list[str]
    """Fields outside the key that the result hands back. It answers only where they are the same."""
    digest: str
    """Of the key's fields and the echoed ones."""
    messages: dict[str, int]
    """The result's messages that came from the input: for each id, its position there."""
    kept_ids: list[str]
    """The same for messages in the form of dicts, whose ids count in the key."""
    call_ids: list[str]
    open_calls: dict[str, str] | None
    """The tool calls that were waiting in the state, if the result answers one that the key lacks."""


class Call:
    """Made before the function runs, which may change its arguments."""

    def __init__(self, arguments: Arguments, values: dict[str, Any], state: object, context: object) -> None:
        self._tool_call_id = arguments.tool_call_id() or arguments.sent_tool_call_id()
        self._values = values
        self._state = state
        self._context = context
        fields = dict(fields_of(state))
        for name, given in arguments.injected_states().items():
            if name not in values:
                fields.update(fields_of(given) or {name: given})
        self._others = {
            name: value
            for name, value in fields.items()
            if isinstance(name, str) and name not in values and not is_own(name)
        }
        self._keyed_fields = values.keys() & fields.keys()
        self.key = self._key(())

    def _key(self, echoed: Iterable[str]) -> Key:
        return make_key(self._context, self._keyed(echoed).items(), list_messages=True)

    def _keyed(self, echoed: Iterable[str]) -> dict[str, Any]:
        return self._values | {name: self._others[name] for name in echoed}

    def entry(self, result: object, frozen: object) -> Entry:
        messages = messages_in(result)
        ids = set(message_ids(result))
        echoed = self._echoed(result, ids)
        key = self._key(echoed) if echoed else self.key
        positions = {m.id: position for position, m in enumerate(key.messages) if m.id and m.id in ids}
        has_dicts = any(isinstance(message, dict) for message in messages)
        keyed = self._keyed(echoed) if has_dicts else {}
        answers = {_field(message, "tool_call_id") for message in messages} - {None, *key.call_ids}
        waiting = open_calls(self._state) if answers and not self._tool_call_id else {}
        return Entry(
            result=frozen,
            stored_at=_clock.now(),
            echoed=echoed,
            digest=key.digest,
            messages=positions,
            kept_ids=[id_ for id_ in message_ids(keyed) if id_ in ids and id_ not in positions],
            call_ids=key.call_ids if messages else [],
            open_calls=waiting if answers.intersection(waiting) else None,
        )

    def _echoed(self, result: object, ids: set[str]) -> list[str]:
        """Replaying `{**state, "answer": ...}` would hand one caller's other fields to the next."""
        echoed = {name for name, value in self._others.items() if ids and ids & set(message_ids({name: value}))}
        for update in updates_in(result):
            is_whole_state = self._others.keys() <= update.keys() and self._keyed_fields <= update.keys()
            for name, value in self._others.items():
                if is_whole_state:
                    is_echo = is_copy(update[name], value)
                else:  # That a number or a text is the same object proves nothing.
                    is_echo = update.get(name, MISSING) is value and not isinstance(value, _SCALARS)
                if is_echo:
                    echoed.add(name)
        return sorted(echoed)

    def replay(self, entry: Entry, result: Any) -> Any:
        """`result`, a copy from `entry`, fitted to this call. `MISSING` if it does not answer this call."""
        try:
            key = self._key(entry["echoed"]) if entry["echoed"] else self.key
        except (KeyError, UsageError):
            return MISSING
        if key.digest != entry["digest"]:
            return MISSING
        ids = dict(zip(entry["call_ids"], key.call_ids, strict=False))
        if entry["open_calls"] is not None:
            waiting = open_calls(self._state)
            if len(waiting) != len(entry["open_calls"]):
                return MISSING
            ids.update(paired_calls(entry["open_calls"], waiting))
        originals = {old_id: key.messages[position] for old_id, position in entry["messages"].items()}
        ids.update({old_id: message.id for old_id, message in originals.items() if message.id})
        ids.update({id_: id_ for id_ in entry["kept_ids"]})
        for message in messages_in(result):
            if isinstance(message, BaseMessage):
                _reset_metadata(message, originals.get(message.id or ""))
        return with_own_payloads(refreshed(result, self._tool_call_id, ids), self._state)


def key_values(arguments: Arguments, names: Iterable[str], states: frozenset[str]) -> dict[str, Any]:
    """The named values. `states` are the parameters that hold a whole state."""
    values = {name: arguments.require(name) for name in names}
    return {name: without_own_keys(value) if name in states else value for name, value in values.items()}


def is_failure(result: object) -> bool:
    """Whether `result` reports an error to the model in place of raising it."""
    messages = messages_in(result)
    latest = []
    while messages and _field(messages[-1], "tool_call_id"):  # Earlier ones are history, passed through.
        latest.append(messages.pop())
    return any(_field(message, "status") == "error" for message in latest)


def _field(message: Message, name: str) -> Any:
    return message.get(name) if isinstance(message, Mapping) else getattr(message, name, None)


def _reset_metadata(message: BaseMessage, original: BaseMessage | None) -> None:
    """A message from this call's input keeps its own metadata. A new one used no tokens."""
    if original is not None:
        message.response_metadata = dict(original.response_metadata)
    if not isinstance(message, AIMessage):
        return
    if original is not None:
        message.usage_metadata = getattr(original, "usage_metadata", None)
    elif message.usage_metadata:
        message.usage_metadata = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
