"""An agent in a process of its own, which is killed in the second call of its first batch if it is a new run."""

import os
import signal
import sys
import time
from pathlib import Path
from unittest.mock import patch

from langgraph.checkpoint.sqlite import SqliteSaver

from langgraph_bounded import Budget, ToolLimit, report

from ..support.loops import PAIR, QUESTION
from ..support.modes import Mode
from . import table

CONFIG = {"configurable": {"thread_id": "one"}}


def run(folder, front_end, given):
    """The cities that have been looked up in all, and the report."""
    log, mode = Path(folder, "calls"), Mode(is_async=False)

    def look_up(city):
        if given and city == "Rome":
            time.sleep(0.3)  # The other call's task is stored meanwhile.
            os.kill(os.getpid(), signal.SIGKILL)
        with log.open("a") as calls:
            print(city, file=calls)

    model = table.ScriptedModel(lambda messages: PAIR if len(messages) < 8 else "Done.")
    tools, budget = [table.World(mode, None).tool(look_up)], Budget(tools={"weather": ToolLimit(calls=3)})
    with (
        SqliteSaver.from_conn_string(f"{folder}/threads") as saver,
        patch.object(table, "InMemorySaver", lambda: saver),
    ):
        result = table.FRONT_ENDS[front_end](mode, model, tools, budget).invoke(given, CONFIG, durability="sync")
    return log.read_text().split(), report(result)


if __name__ == "__main__":
    run(*sys.argv[1:], QUESTION)
