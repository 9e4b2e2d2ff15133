"""The library's errors, in a form that other middleware does not turn into a reply.

LangChain's retry and fallback middleware catch everything but LangGraph's control flow.
"""

from __future__ import annotations

from typing import Any

from langgraph.errors import GraphBubbleUp

from .._errors import BudgetExceeded, UsageError


class AgentUsageError(UsageError, GraphBubbleUp):
    pass


class AgentBudgetExceeded(BudgetExceeded, GraphBubbleUp):
    pass


class StaysLoud:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if type(error) is UsageError:
            raise AgentUsageError(*error.args).with_traceback(traceback) from None
