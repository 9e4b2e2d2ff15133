"""The path under which checkpoints store a `Remaining`, and import it again."""

from .remaining import Remaining

__all__ = ["Remaining"]
