"""With a LangGraph whose internals have moved, the library names the versions, and no loop goes on unbounded."""

import subprocess
import sys
from importlib.metadata import version

import pytest
from langgraph.pregel import _algo, _loop

from langgraph_bounded import Budget, UsageError

from .support.loops import QUESTION, as_agent, as_graph, runaway

VERSIONS = f"langgraph-bounded {version('langgraph-bounded')} cannot work with langgraph {version('langgraph')},"


def test_a_name_that_is_gone_fails_the_import():
    code = "import langgraph.graph, langgraph.pregel._io as io; del io.map_output_values; import langgraph_bounded"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert f"UsageError: {VERSIONS}" in imported.stderr


def writes_are_applied_elsewhere(monkeypatch):
    function = _algo.apply_writes
    monkeypatch.setattr(
        _loop,
        "apply_writes",
        type(function)(function.__code__.replace(co_name="apply"), vars(_algo), argdefs=function.__defaults__),
    )


def channels_are_opened_elsewhere(monkeypatch):
    for name in ("channels_from_checkpoint", "achannels_from_checkpoint"):
        function = getattr(_loop, name)
        monkeypatch.setattr(function, "__code__", function.__code__.replace(co_name="open_channels"))


def the_read_hook_has_another_shape(monkeypatch):
    partial = _algo.partial

    def by_closure(function, *args, **kwargs):
        bound = partial(function, *args, **kwargs)
        return (lambda *more, **named: bound(*more, **named)) if function is _algo.local_read else bound

    monkeypatch.setattr(_algo, "partial", by_closure)


@pytest.mark.parametrize("form", [as_graph, as_agent])
@pytest.mark.parametrize(
    "change", [writes_are_applied_elsewhere, channels_are_opened_elsewhere, the_read_hook_has_another_shape]
)
def test_a_changed_langgraph_fails_before_the_model_is_called(mode, form, change, monkeypatch):
    model = runaway()
    graph = form(mode, model, Budget(attempts=3))
    change(monkeypatch)
    with pytest.raises(UsageError) as raised:
        mode.invoke(graph, QUESTION, {"recursion_limit": 20})
    assert (VERSIONS in str(raised.value), model.calls) == (True, 0)
