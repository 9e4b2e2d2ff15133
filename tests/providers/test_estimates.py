"""What is charged where a provider reports no usage."""

import base64

import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph

from langgraph_bounded import metered, report
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import QUESTION, State
from ..support.pairs import in_pairs
from .support import DELIVERIES, known_warnings
from .test_usage import spent
from .texts import TEXTS

pytestmark = known_warnings
streams = pytest.mark.parametrize("delivery", ["chunks", "events"])

# The least and the most that o200k, Qwen, Llama 4 and Tekken make of each text, from `benchmarks/estimates.py`.
REAL_TOKENS = {
    "English": (81, 81),
    "Chinese": (81, 135),
    "Japanese": (86, 112),
    "code": (138, 147),
    "JSON": (1141, 1424),
    "compact JSON": (922, 1224),
    "indented JSON": (1342, 1624),
}


def estimate(mode, content):
    """The charge for a prompt, with a reply of one token."""
    model = ScriptedModel(["Yes"], input_tokens=None)
    return spent(mode, model, question={"messages": [HumanMessage(content)]}).tokens


@in_pairs
@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize("times", [1, 300])
def test_a_prompt_is_within_one_and_a_half_times_of_real_tokenizers(mode, kind, times):
    least, most = REAL_TOKENS[kind]
    assert most / 1.5 <= estimate(mode, TEXTS[kind] * times) / times <= least * 1.5


@in_pairs
@pytest.mark.parametrize("delivery", DELIVERIES)
@pytest.mark.parametrize("part", ["text", "arguments"])
def test_a_reply_is_estimated_as_a_prompt_is(mode, provider, delivery, part):
    text = TEXTS["Chinese"] * 10
    reply = {"text": text} if part == "text" else {"calls": [("send", f'{{"body": "{text}"}}')]}
    provider.script(reply | {"usage": None})
    found = spent(mode, provider.openai(), delivery)
    assert (found.tokens, found.estimated) == (pytest.approx(estimate(mode, text), abs=25), True)


@in_pairs
@streams
@pytest.mark.parametrize("delta", [{"reasoning_content": "Hmm"}, {"content": "a"}], ids=["dropped", "short"])
def test_every_chunk_is_at_least_a_token(mode, provider, delivery, delta):
    provider.script({"deltas": [delta] * 200, "text": "Fine."})
    assert 200 < spent(mode, provider.openai(), delivery).tokens < 225


@streams
def test_chunks_without_text_count_beside_those_with_much(mode, provider, delivery):
    provider.script({"deltas": [{"reasoning_content": "Hmm"}] * 100 + [{"content": "word" * 5}] * 20})
    assert 200 < spent(mode, provider.openai(), delivery).tokens < 225


@pytest.mark.parametrize("client", ["anthropic", "bedrock"])
def test_a_stream_that_is_left_is_charged_for_its_reasoning(provider, client, monkeypatch):
    monkeypatch.setattr("tests.support.provider_replies.THOUGHT", "word" * 500)
    provider.script({"thinking": True, "text": "Fine."})
    model = getattr(provider, client)()

    def leave(state):
        next(chunk for chunk in model.stream("x") if "word" in str(chunk.content))

    graph = StateGraph(State).add_node("llm", metered(leave)).add_edge(START, "llm").compile()
    assert 500 < report(graph.invoke(QUESTION)).tokens < 520


@pytest.mark.parametrize("delivery", DELIVERIES)
def test_an_estimate_counts_the_tools(mode, provider, delivery):
    tools = [tool(f"tool_{i}", description="Look up one more thing. " * 10)(lambda city: "") for i in range(30)]
    provider.script({"text": "Fine.", "usage": None})
    found = spent(mode, provider.openai().bind_tools(tools), delivery)
    assert (found.tokens, found.estimated) == (pytest.approx(estimate(mode, str(provider.requests[0])), rel=0.1), True)


DATA = base64.b64encode(bytes(300_000)).decode()


@pytest.mark.parametrize(
    "block",
    [
        {"type": "file", "base64": DATA, "mime_type": "application/pdf", "filename": "a.pdf"},
        {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{DATA}"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{DATA}"}},
        {"type": "input_audio", "input_audio": {"data": DATA, "format": "wav"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
        {"type": "point_cloud", "point_cloud": {"url": f"data:model/ply;base64,{DATA}"}},
    ],
    ids=lambda block: block["type"],
)
def test_media_is_not_read_as_text(mode, provider, block):
    provider.script({"text": "Fine.", "usage": None})
    assert spent(mode, provider.openai(), question={"messages": [HumanMessage([block])]}).tokens < 200


@pytest.mark.parametrize(
    "block",
    [
        {"type": "text-plain", "text": "word" * 1_000, "mime_type": "text/plain"},
        {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "word" * 1_000}},
    ],
    ids=lambda block: block["type"],
)
def test_a_document_of_text_is_read_as_text(mode, block):
    assert 1_000 < estimate(mode, [block]) < 1_100


def test_text_that_is_not_valid_unicode(mode):
    assert 0 < estimate(mode, "\ud800" * 10) < 30
