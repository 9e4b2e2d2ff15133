"""What is in a checkpoint opens in another process, and in every later release."""

import base64
import json
import signal
from datetime import timedelta
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_bounded import Budget, Failure, report

from ..support.loops import QUESTION, figures, looping, runaway, thread
from ..writes.worker import processes
from . import worker

STORED = json.loads((Path(__file__).parent / "tally_v1.json").read_text())


@pytest.mark.parametrize(
    ("form", "kind"),
    [
        ("graph", "sync"),
        ("graph", "async"),
        ("agent", "sync"),
        ("wrapped", "async"),
        ("nested", "sync"),
        ("nested", "async"),
        ("own budget", "sync"),
    ],
)
def test_a_killed_run_resumes_with_what_was_left(tmp_path, form, kind):
    results = processes.SimpleQueue()
    for dies_at, exit_code in [(5, -signal.SIGKILL), (0, 0)]:
        process = processes.Process(target=worker.main, args=[str(tmp_path / "runs.db"), form, kind, dies_at, results])
        process.start()
        process.join()
        assert process.exitcode == exit_code
    tool_calls = 5 if form in ("graph", "agent") else 6  # Under `with_budget` the last round is whole.
    assert results.get() == [2, "limit_reached", "tokens", 6, 600, tool_calls]


def test_a_stored_tally_of_version_1_is_reported_whole():
    found = report({"bounded_tally": STORED["subgraph that was stopped"]})
    assert str(found) == "failed: write_unknown (refund), after 5 attempts, about 1,300 tokens, $0.7500, 12.4 s"
    assert (found.tool_calls, found.unpriced, found.nodes["llm"].tokens) == (4, ["local"], 300)
    assert [(loop.attempts, loop.outcome) for loop in found.loops.values()] == [
        (2, "failed"),
        (1, "completed"),
    ]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (Budget(attempts=5), ("attempts", 5, 500, 4)),
        (Budget(tokens=450), ("tokens", 4, 400, 3)),
        (Budget(repeats=4), ("no_progress", 5, 500, 4)),
        (Budget(deadline=30), ("deadline", 4, 400, 3)),
    ],
)
def test_a_run_stored_in_version_1_resumes(mode, budget, expected):
    saver, config = InMemorySaver(), thread()
    mode.invoke(looping(mode, runaway(), Budget(), checkpointer=saver), QUESTION, config, interrupt_before=["tools"])
    saved = saver.get_tuple(config)
    saved.checkpoint["channel_values"]["bounded_tally"] = STORED["three rounds in"]
    saver.put(saved.config, saved.checkpoint, saved.metadata, saved.checkpoint["channel_versions"])
    assert figures(mode.invoke(looping(mode, runaway(), budget, checkpointer=saver), None, config))[1:] == expected


def test_an_unfinished_step_stored_in_version_1_resumes(mode):
    saver, config = InMemorySaver(), thread()
    graph = looping(mode, runaway(), Budget(attempts=1), checkpointer=saver)
    mode.invoke(graph, QUESTION, config, interrupt_before=["llm"])
    paused = graph.get_state(config)
    note = json.loads(json.dumps(STORED["unfinished step"]).replace("TASK", paused.tasks[0].id))
    saver.put_writes(paused.config, [("__no_writes__", note)], "kept")
    assert report(mode.invoke(graph, None, config)).tokens == 140


def test_the_public_values_that_version_0_1_stored_load_as_their_classes():
    stored = json.loads((Path(__file__).parent / "values_0_1.json").read_text())
    serializer = JsonPlusSerializer(allowed_msgpack_modules=True)
    values = {name: serializer.loads_typed(("msgpack", base64.b64decode(data))) for name, data in stored.items()}
    assert [type(value).__name__ for value in values.values()] == list(stored)
    assert values["Report"] == report({"bounded_tally": STORED["subgraph that was stopped"]})
    assert values["Budget"] == Budget(attempts=3, deadline=timedelta(seconds=30), cost=0.5)
    assert (values["Remaining"], values["Remaining"].fraction) == ((1.5, 200), None)
    assert values["Failure"] == Failure(transient=True, retry_after=2)
    assert (str(values["Problem"]), values["WriteRecord"].key) == ("unbounded-loop: Bound it.", "A1")
    # They are still stored under the same paths, which a serializer's list of allowed classes may name.
    for name, value in values.items():
        assert type(value).__module__.encode() + bytes([0xA0 + len(name)]) + name.encode() in base64.b64decode(
            stored[name]
        )
