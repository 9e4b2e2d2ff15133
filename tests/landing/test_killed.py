"""A landing whose process is killed goes on in another."""

import os
import signal
from pathlib import Path

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver

from langgraph_bounded import Budget, report, with_budget

from ..support.modes import Mode
from ..writes.worker import processes
from .test_landing import calls, chain


def run(directory, dies_in, given, results):
    def noting(name):
        def node(state):
            if name == dies_in:
                os.kill(os.getpid(), signal.SIGKILL)
            with (Path(directory) / "ran").open("a") as ran:
                ran.write(f"{name} ")
            return {"log": [name]}

        return node

    mode = Mode(False)
    inner = chain(
        mode, "work", "end", "tidy", loop=("work", "work"), **{name: noting(name) for name in ("work", "end", "tidy")}
    )
    nodes = {"inner": calls(mode, inner), "report": noting("report"), "send": noting("send")}
    with SqliteSaver.from_conn_string(f"{directory}/runs.db") as saver:
        graph = chain(mode, "inner", "other", "report", "send", checkpointer=saver, **nodes)
        graph = with_budget(graph, Budget(attempts=2), on_exhausted=["end", "report"])
        result = graph.invoke(given, {"configurable": {"thread_id": "one"}}, durability="sync")
    results.put((" ".join(result["log"]), report(result).reason))


@pytest.mark.parametrize("dies_in", ["end", "tidy", "report", "send"])
def test_no_finished_node_runs_again(tmp_path, dies_in):
    results = processes.SimpleQueue()
    for where, given, exit_code in [(dies_in, {"log": []}, -signal.SIGKILL), (None, None, 0)]:
        process = processes.Process(target=run, args=[str(tmp_path), where, given, results])
        process.start()
        process.join()
        assert process.exitcode == exit_code
    assert (
        results.get()
        == ((tmp_path / "ran").read_text().strip(), "attempts")
        == ("work work end tidy report send", "attempts")
    )
