from langchain_core.runnables.config import var_child_runnable_config


def is_answering_interrupt() -> bool:
    """Whether the running task, or a subgraph or task inside it, may have been given a person's answer."""
    conf = (var_child_runnable_config.get() or {}).get("configurable", {})
    if (scratchpad := conf.get("__pregel_scratchpad")) is None:
        return False
    # The flag is set in the first step of any resume, and on a retry.
    has_answer = conf.get("__pregel_resume_map") or scratchpad.get_null_resume(False) is not None
    return bool(scratchpad.resume or (conf.get("__pregel_resuming") and has_answer))
