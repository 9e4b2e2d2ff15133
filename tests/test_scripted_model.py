import pytest

from langgraph_bounded.testing import ScriptedModel, tool_call


def test_serves_the_script_then_repeats_its_last_reply(mode):
    model = ScriptedModel(["one", "two"])
    assert [mode.invoke(model, "hi").content for _ in range(3)] == ["one", "two", "two"]
    assert (model.calls, model.tokens_served) == (3, 300)


def test_each_tool_call_gets_a_new_id(mode):
    model = ScriptedModel([tool_call("search", query="x")])
    first, second = (mode.invoke(model, "hi").tool_calls[0] for _ in range(2))
    assert first["args"] == second["args"] == {"query": "x"}
    assert first["id"] != second["id"]


@pytest.mark.parametrize("error", [TimeoutError(), TimeoutError])
def test_a_scripted_exception_is_raised_and_serves_no_tokens(mode, error):
    model = ScriptedModel([error, "ok"])
    with pytest.raises(TimeoutError):
        mode.invoke(model, "hi")
    assert (model.calls, model.tokens_served) == (1, 0)


@pytest.mark.parametrize("script", [[], "text"])
def test_a_script_without_replies_is_refused(script):
    with pytest.raises(ValueError, match="at least one reply"):
        ScriptedModel(script)
