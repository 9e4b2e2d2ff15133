"""Budgets, quotas, at-most-once writes, retries and caching for LangGraph loops."""

from ._any_graph.api import with_budget
from ._budget.budget import Budget
from ._budget.report import Report, report
from ._budget.tool_limit import ToolLimit
from ._cache import EvictingCache, cache_key, cache_policy, cached
from ._diagnose import Problem, check_graph, explain
from ._engine.mixins import BoundedDataclassState, BoundedPydanticState, BoundedState
from ._engine.remaining import remaining
from ._engine.repeats import watch_calls
from ._errors import (
    BoundedError,
    BudgetExceeded,
    KeyConflict,
    LedgerError,
    NotApplied,
    OutcomeUnknown,
    ResultUnavailable,
    RunFailed,
    UsageError,
    WriteInProgress,
)
from ._metering.prices import set_price
from ._nodes.decorators import bounded, metered, spend
from ._nodes.ready import continue_node, failure_handler, start_node, stop_node, tool_node
from ._quotas.quota import Quota
from ._retry import Failure, classify, is_transient, retry_policy, retrying
from ._routers.command import bounded_command
from ._routers.router import bounded_router
from ._writes import Ledger, WriteRecord, idempotent, open_ledger, write_key

__all__ = [
    "BoundedDataclassState",
    "BoundedError",
    "BoundedPydanticState",
    "BoundedState",
    "Budget",
    "BudgetExceeded",
    "EvictingCache",
    "Failure",
    "KeyConflict",
    "Ledger",
    "LedgerError",
    "NotApplied",
    "OutcomeUnknown",
    "Problem",
    "Quota",
    "Report",
    "ResultUnavailable",
    "RunFailed",
    "ToolLimit",
    "UsageError",
    "WriteInProgress",
    "WriteRecord",
    "bounded",
    "bounded_command",
    "bounded_router",
    "cache_key",
    "cache_policy",
    "cached",
    "check_graph",
    "classify",
    "continue_node",
    "explain",
    "failure_handler",
    "idempotent",
    "is_transient",
    "metered",
    "open_ledger",
    "remaining",
    "report",
    "retry_policy",
    "retrying",
    "set_price",
    "spend",
    "start_node",
    "stop_node",
    "tool_node",
    "watch_calls",
    "with_budget",
    "write_key",
]
