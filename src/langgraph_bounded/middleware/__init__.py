"""Middleware for LangChain's `create_agent`. It needs the extra `agents`."""

import importlib.util

from .._errors import MissingExtra

if importlib.util.find_spec("langchain") is None:
    raise MissingExtra("langgraph_bounded.middleware needs LangChain. Install langgraph-bounded[agents].")

from ._bounded import BoundedMiddleware
from ._retry import TransientRetryMiddleware

__all__ = ["BoundedMiddleware", "TransientRetryMiddleware"]
