"""What LangGraph's server hands to a graph factory."""

from __future__ import annotations

from . import private


def reading_runtime() -> object:
    """The `ServerRuntime` that a factory is given when the server only wants the graph's shape."""
    from langgraph.store.memory import InMemoryStore

    return private._ReadRuntime(access_context="assistants.read", store=InMemoryStore())
