from .classify import classify, is_transient
from .failure import Failure

__all__ = ["Failure", "classify", "is_transient"]
