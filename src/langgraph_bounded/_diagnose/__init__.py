"""Diagnosis: `check_graph` before a run, and `explain` after one."""

from .check import check_graph
from .explain import explain
from .problem import Problem

__all__ = ["Problem", "check_graph", "explain"]
