"""Whether the running task has been answered, and how far it has come through its questions.

LangGraph matches answers to `interrupt()` calls by their order. So code that is skipped on a resume must still use up
the answers that it took, or the next question gets one that was meant for another.
"""

from __future__ import annotations

from typing import Any

from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config
from langgraph.types import interrupt

from . import private


@private.fails_closed
def may_have_used_resume(config: RunnableConfig) -> bool:
    """Whether the task of `config` has gone on from an interrupt: its own, or one in a subgraph or `@task`."""
    configurable = config.get("configurable", {})
    if private.CONFIG_KEY_READ not in configurable:
        return False
    scratchpad = configurable[private.CONFIG_KEY_SCRATCHPAD]
    # The flag is set in the first step of a resume. A value that no task took then is on offer to a subgraph's later
    # steps too. A counter is made at its first use.
    is_resuming = configurable.get(private.CONFIG_KEY_RESUMING) or scratchpad.get_null_resume(False) is not None
    has_nested_work = any(counter._counter for counter in (scratchpad.subgraph_counter, scratchpad.call_counter))
    return bool(scratchpad.resume or (is_resuming and has_nested_work))


@private.fails_closed
def questions_asked() -> dict[str, int]:
    """How often the running task has called `interrupt()`, under the task's name. It is empty if it never has."""
    configurable = _configurable()
    scratchpad = configurable.get(private.CONFIG_KEY_SCRATCHPAD)
    if not (scratchpad and scratchpad.resume and (count := scratchpad.interrupt_counter._counter)):
        return {}
    # An `itertools.count` shows its value only in its repr.
    return {configurable["checkpoint_ns"]: int(repr(count.__self__).removeprefix("count(").removesuffix(")"))}


@private.fails_closed
def skip_answers(asked: dict[str, int]) -> None:
    """Use up answers until the task has come as far as `questions_asked` once said. Another task is left alone."""
    configurable = _configurable()
    if (task := configurable.get("checkpoint_ns", "")) not in asked:
        return
    scratchpad = configurable[private.CONFIG_KEY_SCRATCHPAD]
    for position in range(questions_asked().get(task, 0), asked[task]):
        if position < len(scratchpad.resume) or scratchpad.get_null_resume(False) is not None:
            interrupt(None)


def _configurable() -> dict[str, Any]:
    return (var_child_runnable_config.get() or {}).get("configurable", {})
