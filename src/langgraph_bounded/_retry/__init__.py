"""Retries: the classifier of errors, and the loop and the policy that ask it."""

from .classifier import classify, is_transient
from .failure import Failure
from .loop import retrying
from .policy import retry_policy

__all__ = ["Failure", "classify", "is_transient", "retry_policy", "retrying"]
