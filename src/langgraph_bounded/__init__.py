"""Budgets, at-most-once writes, retries and caching for LangGraph loops."""

from ._budget import *  # noqa: F403
from ._cache import *  # noqa: F403
from ._errors import *  # noqa: F403
from ._retry import *  # noqa: F403
from ._writes import *  # noqa: F403
