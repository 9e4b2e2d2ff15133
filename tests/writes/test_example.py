import runpy
from pathlib import Path


def test_each_mend_writes_one_row(capsys, caplog):
    caplog.set_level("WARNING", "langgraph_bounded")  # Restores the level that the example sets.
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "save_memory.py"), run_name="__main__")
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[1:]] == [
        "unguarded_tool 3 (completed) 3 (completed) 6 (completed)",
        "guarded_tool 1 (completed) 1 (failed) 1 (completed)",
        "save_node 1 (completed) 1 (completed) 1 (completed)",
    ]
