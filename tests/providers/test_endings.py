"""Replies that a provider cut off, paused, filtered or refused, as its real client hands them over."""

import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ProviderStrategy
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from langgraph.prebuilt import tools_condition
from pydantic import BaseModel

from langgraph_bounded import Budget, bounded_router, cached, metered, report, stop_node, tool_node
from langgraph_bounded.middleware import BoundedMiddleware

from ..support.loops import QUESTION, State, as_agent, as_graph, model_node, thread, verdict
from ..support.pairs import in_pairs
from .support import DELIVERIES, all_forms, known_warnings, run
from .test_histories import found, run_code, search, takes_more_turns

pytestmark = known_warnings

BUDGET = Budget(attempts=4)
CUT, WHOLE = ("refund", '{"order_id":"A17","amount":12'), ("refund", '{"order_id":"A17","amount":1250}')
DONE = {"text": "Done."}
NO_ANSWER = ("failed", "no_answer")
LENGTH = {
    "openai": "length",
    "responses": "max_output_tokens",
    "anthropic": "max_tokens",
    "gemini": "MAX_TOKENS",
    "bedrock": "max_tokens",
    "ollama": "length",
}
deliveries = pytest.mark.parametrize("delivery", DELIVERIES)


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool
    def refund(order_id: str = "A17", amount: int = 1) -> str:
        """Pay a refund."""
        paid.append(amount)
        return "Paid."

    return refund


def one_turn(mode, form, provider, model, tools, delivery="whole", budget=BUDGET):
    """The result of a first turn. The provider must accept all of that turn, and the next ones."""
    graph, config = form(mode, model, budget, tools, checkpointer=InMemorySaver()), thread()
    result = run(mode, delivery, graph, QUESTION, config)
    requests = len(provider.requests)
    takes_more_turns(mode, delivery, provider, graph, config)
    return result, requests


@in_pairs
@all_forms
@deliveries
@pytest.mark.parametrize("client", LENGTH)
def test_no_call_of_a_reply_that_reached_the_length_limit_runs(mode, form, provider, client, delivery, refund, paid):
    provider.script({"calls": [WHOLE, CUT], "finish": LENGTH[client]}, {"calls": [WHOLE]}, DONE)
    result, _ = one_turn(mode, form, provider, getattr(provider, client)(), [refund], delivery)
    assert (paid, verdict(result)) == ([1250], ("completed", None))
    assert str(provider.requests[1]).count("cut off at the length limit") == 2


@in_pairs
@all_forms
@pytest.mark.parametrize("delivery", ["chunks", "events"])
@pytest.mark.parametrize(
    ("client", "ending", "call"),
    [
        ("openai", None, CUT),
        ("openai", None, ("refund", "")),
        ("openai", "tool_calls", CUT),
        ("responses", None, CUT),
        ("anthropic", None, CUT),
        ("bedrock", "tool_use", CUT),
    ],
)
def test_no_call_runs_when_a_streams_json_breaks_off(
    mode, form, provider, client, ending, call, delivery, refund, paid
):
    provider.script({"calls": [WHOLE, call], "finish": ending}, {"calls": [WHOLE]}, DONE)
    result, _ = one_turn(mode, form, provider, getattr(provider, client)(), [refund], delivery)
    assert (paid, verdict(result)) == ([1250], ("completed", None))


@in_pairs
@all_forms
@deliveries
@pytest.mark.parametrize("client", ["openai", "anthropic", "bedrock"])
def test_a_call_without_arguments_is_whole(mode, form, provider, client, delivery, refund, paid):
    provider.script({"calls": [("refund", "")]}, DONE)
    result, _ = one_turn(mode, form, provider, getattr(provider, client)(), [refund], delivery)
    assert (paid, verdict(result)) == ([1], ("completed", None))


@pytest.mark.parametrize("ending", ["length", None])
def test_a_stream_that_the_node_adds_up_itself(mode, provider, ending, refund, paid):
    provider.script({"calls": [CUT], "finish": ending}, {"calls": [WHOLE]}, DONE)
    model = provider.openai()

    def llm(state):
        first, *rest = model.stream(state["messages"])
        return {"messages": [first + rest]}

    async def allm(state):
        first, *rest = [chunk async for chunk in model.astream(state["messages"])]
        return {"messages": [first + rest]}

    builder = StateGraph(State).add_node("llm", metered(allm if mode.is_async else llm)).add_edge(START, "llm")
    builder.add_node("tools", tool_node([refund])).add_edge("tools", "llm").add_node("stop", stop_node())
    builder.add_conditional_edges("llm", bounded_router(tools_condition, BUDGET, on_exhausted="stop"))
    assert (verdict(mode.invoke(builder.compile(), QUESTION)), paid) == (("completed", None), [1250])


@in_pairs
@all_forms
@pytest.mark.parametrize("delivery", ["whole", "chunks"])
def test_a_custom_tools_call_that_was_cut_off(mode, form, provider, delivery):
    provider.script({"calls": [("run_code", "print(3**")], "finish": "max_output_tokens"}, DONE)
    result, _ = one_turn(mode, form, provider, provider.responses(), [run_code], delivery)
    assert verdict(result) == ("completed", None)
    assert provider.requests[1]["input"][-1]["output"].startswith("Not run")


@in_pairs
@all_forms
@deliveries
def test_a_call_that_does_not_parse_leaves_the_others_to_run(mode, form, provider, delivery, refund, paid):
    provider.script({"calls": [WHOLE, ("refund", "not JSON")]}, DONE)
    result, _ = one_turn(mode, form, provider, provider.openai(), [refund], delivery)
    assert (paid, verdict(result)) == ([1250], ("completed", None))


# Replies without an answer, where another round can help, and the cause that the report gives.
RETRIED = [
    *((client, {"finish": word, "thinking": True}, "length") for client, word in LENGTH.items()),
    ("openai", {"calls": [("refund", "not JSON")]}, "malformed: invalid_tool_calls"),
    ("responses", {"calls": [("refund", "not JSON")]}, "malformed: invalid_tool_calls"),
    ("gemini", {"finish": "MALFORMED_FUNCTION_CALL"}, "malformed: MALFORMED_FUNCTION_CALL"),
    ("gemini", {"finish": "MALFORMED_FUNCTION_CALL", "text": "One moment."}, "malformed: MALFORMED_FUNCTION_CALL"),
    ("bedrock", {"finish": "malformed_tool_use"}, "malformed: malformed_tool_use"),
    ("anthropic", {"finish": "max_tokens", "blocks": [search("srvtoolu_1")]}, "length"),
]
retried = pytest.mark.parametrize(("client", "reply", "cause"), RETRIED, ids=[f"{r[0]}-{r[2]}" for r in RETRIED])


@in_pairs
@deliveries
@retried
def test_an_agent_gets_another_round_that_its_provider_accepts(
    mode, provider, client, reply, cause, delivery, refund, paid
):
    provider.script(reply, {"calls": [WHOLE], "thinking": True}, DONE)
    result, requests = one_turn(mode, as_agent, provider, getattr(provider, client)(), [refund], delivery)
    assert (paid, verdict(result), requests) == ([1250], ("completed", None), 3)


@in_pairs
@retried
def test_an_agents_further_rounds_end_on_its_budget(mode, provider, client, reply, cause, refund):
    provider.script(reply)
    result, requests = one_turn(
        mode, as_agent, provider, getattr(provider, client)(), [refund], budget=Budget(attempts=2)
    )
    assert (verdict(result), requests) == (("limit_reached", "attempts"), 2)


@in_pairs
@deliveries
@retried
def test_a_graph_that_ends_on_such_a_reply_has_no_answer(mode, provider, client, reply, cause, delivery, refund):
    provider.script(reply)
    result, requests = one_turn(mode, as_graph, provider, getattr(provider, client)(), [refund], delivery)
    assert (verdict(result), report(result).detail, requests) == (NO_ANSWER, cause, 1)


@in_pairs
@all_forms
@pytest.mark.parametrize("word", ["network_error", "aborted", "abort", "repetition"])
def test_text_that_zhipu_deepseek_or_vllm_cut_off_is_no_answer(mode, form, provider, word, refund):
    provider.script({"finish": word, "text": "It will"})
    delivery = "chunks" if mode.is_async else "whole"
    result = run(mode, delivery, form(mode, provider.openai(), BUDGET, [refund]), QUESTION)
    # An agent tries again until its budget ends.
    expected = ("limit_reached", None) if form is as_agent else ("failed", f"cut off: {word}")
    assert (report(result).outcome, report(result).detail) == expected


FINAL = [
    ("openai", {"finish": "content_filter"}, "filtered: content_filter"),
    ("openai", {"finish": "sensitive", "text": "First,"}, "filtered: sensitive"),
    ("openai", {"refusal": "I can't."}, "refused: refusal"),
    ("responses", {"finish": "content_filter", "text": "First,"}, "filtered: content_filter"),
    ("responses", {"refusal": "I can't.", "thinking": True}, "refused: refusal"),
    ("anthropic", {"finish": "refusal"}, "refused: refusal"),
    ("gemini", {"finish": "SAFETY"}, "filtered: SAFETY"),
    ("gemini", {"finish": "RECITATION"}, "filtered: RECITATION"),
    ("gemini", {"blocked": "PROHIBITED_CONTENT"}, "filtered: PROHIBITED_CONTENT"),
    ("bedrock", {"finish": "guardrail_intervened", "text": "Blocked."}, "filtered: guardrail_intervened"),
]


@in_pairs
@all_forms
@deliveries
@pytest.mark.parametrize(("client", "reply", "cause"), FINAL, ids=[f"{row[0]}-{row[2]}" for row in FINAL])
def test_a_filtered_or_refused_reply_is_no_answer_at_once(mode, form, provider, client, reply, cause, delivery, refund):
    provider.script(reply, DONE)
    result, requests = one_turn(mode, form, provider, getattr(provider, client)(), [refund], delivery)
    assert (verdict(result), report(result).detail, requests) == (NO_ANSWER, cause, 1)


@pytest.mark.parametrize("delivery", ["whole", "chunks"])
def test_a_refusal_after_thinking_is_sent_back_as_text(mode, provider, delivery, refund):
    provider.script({"refusal": "I can't.", "thinking": True})
    one_turn(mode, as_graph, provider, provider.responses(), [refund], delivery)
    assert "I can't." in str(provider.requests[-1]["input"])


@in_pairs
@all_forms
@pytest.mark.parametrize(("client", "word"), [("openai", "content_filter"), ("anthropic", "refusal")])
def test_the_calls_of_a_filtered_or_refused_reply_do_not_run(mode, form, provider, client, word, refund, paid):
    provider.script({"calls": [WHOLE], "finish": word})
    result, _ = one_turn(mode, form, provider, getattr(provider, client)(), [refund])
    # A graph's own route leads to the tools, which answer with errors, so its loop goes on until the budget ends it.
    assert (paid, verdict(result)) == ([], NO_ANSWER if form is as_agent else ("limit_reached", "attempts"))


@in_pairs
@all_forms
@pytest.mark.parametrize("status", ["queued", "in_progress"])
def test_a_background_response_is_no_answer_and_is_not_started_again(mode, form, provider, status, refund):
    provider.script({"status": status})
    result = mode.invoke(form(mode, provider.responses(model_kwargs={"background": True}), BUDGET, [refund]), QUESTION)
    assert (verdict(result), report(result).detail, len(provider.requests)) == (NO_ANSWER, f"pending: {status}", 1)


class City(BaseModel):
    name: str


@in_pairs
@pytest.mark.parametrize("delivery", ["whole", "chunks"])
@pytest.mark.parametrize(
    ("client", "reply", "detail"),
    [
        *((client, {"text": '{"na', "finish": word}, "length") for client, word in LENGTH.items()),
        ("openai", {"finish": "content_filter"}, "filtered: content_filter"),
        ("openai", {"refusal": "I can't."}, "refused: refusal"),
        ("openai", {"finish": "length"}, None),
        ("openai", {"calls": [CUT], "finish": "length"}, None),
        ("anthropic", {"text": "{}", "finish": "schema_enforcement_failed"}, None),
    ],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_providers_structured_output_that_is_unfinished(
    mode, provider, client, reply, detail, delivery, refund, paid
):
    provider.script(reply, {"text": '{"name": "Oslo"}'})
    options = {"response_format": ProviderStrategy(City), "middleware": [BoundedMiddleware(BUDGET)]}
    result = run(mode, delivery, create_agent(getattr(provider, client)(), [refund], **options), QUESTION)
    expected = (NO_ANSWER, None) if detail else (("completed", None), City(name="Oslo"))
    assert (verdict(result), result.get("structured_response"), report(result).detail, paid) == (*expected, detail, [])


@pytest.mark.parametrize(
    ("client", "reply"),
    [("gemini", {"finish": "MALFORMED_FUNCTION_CALL"}), ("anthropic", {"text": "Wait.", "finish": "pause_turn"})],
)
def test_an_unfinished_reply_is_never_cached(mode, provider, client, reply):
    provider.script(reply, DONE)
    llm = cached("messages")(metered(model_node(mode, getattr(provider, client)())))
    graph = StateGraph(State).add_node("llm", llm).add_edge(START, "llm").compile()
    texts = [mode.invoke(graph, QUESTION)["messages"][-1].text for _ in range(3)]
    assert (texts[1:], len(provider.requests)) == (["Done.", "Done."], 2)


PAUSED = {"thinking": True, "text": "Searching.", "blocks": [search("srvtoolu_1")], "finish": "pause_turn"}


@deliveries
def test_an_agent_sends_a_paused_reply_back_as_it_is(mode, provider, delivery, refund):
    provider.script(PAUSED, {"blocks": [found("srvtoolu_1")], "thinking": True, "text": "Rain."})
    result, requests = one_turn(mode, as_agent, provider, provider.anthropic(), [refund], delivery)
    assert (verdict(result), result["messages"][-1].text, requests) == (("completed", None), "Rain.", 2)
    sent_back = provider.requests[1]["messages"][-1]["content"]
    assert [block["type"] for block in sent_back] == ["thinking", "server_tool_use", "text"]


@in_pairs
@all_forms
@deliveries
def test_a_run_that_ends_while_paused_is_not_completed(mode, form, provider, delivery, refund):
    provider.script(PAUSED)
    result, _ = one_turn(mode, form, provider, provider.anthropic(), [refund], delivery, Budget(attempts=1))
    assert verdict(result) == (("limit_reached", "attempts") if form is as_agent else NO_ANSWER)


@in_pairs
@all_forms
@deliveries
@pytest.mark.parametrize("client", LENGTH)
def test_text_that_reached_the_length_limit_labels_the_ending(mode, form, provider, client, delivery, refund):
    provider.script({"text": "It will", "finish": LENGTH[client]})
    result, requests = one_turn(mode, form, provider, getattr(provider, client)(), [refund], delivery)
    assert (verdict(result), report(result).detail, requests) == (("limit_reached", "length"), None, 1)


@in_pairs
@all_forms
@pytest.mark.parametrize("client", LENGTH)
def test_an_empty_reply_that_its_provider_calls_finished_is_an_answer(mode, form, provider, client, refund):
    provider.script({})
    result = mode.invoke(form(mode, getattr(provider, client)(), BUDGET, [refund]), QUESTION)
    assert (verdict(result), report(result).detail, len(provider.requests)) == (("completed", None), None, 1)
