"""Tells a result that a person had a hand in from one that was only computed."""

from langchain_core.runnables.config import var_child_runnable_config


def has_resumed_interrupt() -> bool:
    """Whether the running task has gone on from an interrupt: its own, or one in a subgraph or `@task`."""
    conf = (var_child_runnable_config.get() or {}).get("configurable", {})
    if (scratchpad := conf.get("__pregel_scratchpad")) is None:
        return False
    if scratchpad.resume:
        return True
    # The flag is set in the first step of any resume, and on a retry. A counter is made at its first use.
    counters = (scratchpad.subgraph_counter, scratchpad.call_counter)
    return bool(conf.get("__pregel_resuming")) and any(counter._counter is not None for counter in counters)
