from .budget import Budget
from .command import bounded_command
from .metering import bounded, metered, remaining, spend
from .nodes import continue_node, failure_handler, start_node, stop_node, tool_node
from .prices import set_price
from .report import Report, report
from .router import bounded_router
from .state import BoundedDataclassState, BoundedPydanticState, BoundedState

__all__ = [
    "BoundedDataclassState",
    "BoundedPydanticState",
    "BoundedState",
    "Budget",
    "Report",
    "bounded",
    "bounded_command",
    "bounded_router",
    "continue_node",
    "failure_handler",
    "metered",
    "remaining",
    "report",
    "set_price",
    "spend",
    "start_node",
    "stop_node",
    "tool_node",
]
