from .classifier import classify, is_transient
from .decorator import retrying
from .failure import Failure
from .policy import retry_policy

__all__ = ["Failure", "classify", "is_transient", "retry_policy", "retrying"]
