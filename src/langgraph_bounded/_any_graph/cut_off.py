"""The calls of replies that were cut off, for code that runs a reply's calls without putting it into a state."""

from __future__ import annotations

from langchain_core.messages import AIMessage

from .._history.calls import Call
from .._history.unfinished import why_unfinished


class CutOffCalls:
    def __init__(self) -> None:
        self._causes: list[tuple[Call, str]] = []

    def note(self, reply: AIMessage) -> None:
        """Remember the reply's calls if it was cut off. If it is whole, they may run, whoever made them before."""
        if (why := why_unfinished(reply)) and why.blocks_calls:
            self._causes += [(call, why.cause) for call in reply.tool_calls]
            return
        for again in reply.tool_calls if self._causes else ():
            self._causes = [each for each in self._causes if not _is(each[0], again["name"], again["args"])]

    def cause_for(self, name: str, call_id: str | None, arguments: object) -> str | None:
        """Why the tool must not start, if it is about to run such a call."""
        for call, cause in self._causes:
            if _is(call, name, arguments) and call_id in (None, call["id"]):
                return cause
        return None


def _is(call: Call, name: str, arguments: object) -> bool:
    return bool(call["name"] == name and call["args"] == arguments)
