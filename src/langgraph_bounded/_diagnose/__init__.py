from .check import check_graph
from .explain import explain
from .problem import Problem

__all__ = ["Problem", "check_graph", "explain"]
