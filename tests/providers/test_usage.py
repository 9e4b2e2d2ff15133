"""Tokens and prices, as each provider's real client reports them."""

import genai_prices
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph

from langgraph_bounded import Budget, UsageError, bounded, metered, report, set_price, with_budget
from langgraph_bounded._metering import prices
from langgraph_bounded._metering.usage import Usage
from langgraph_bounded._metering.usage_reader import UsageReader
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import QUESTION, State, model_node, thread
from ..support.pairs import in_pairs
from ..support.provider import CLIENTS
from .support import DELIVERIES, known_warnings, run

pytestmark = known_warnings
deliveries = pytest.mark.parametrize("delivery", DELIVERIES)


def spent(mode, model, delivery="whole", question=QUESTION, meter=metered):
    graph = StateGraph(State).add_node("llm", meter(model_node(mode, model))).add_edge(START, "llm").compile()
    return report(run(mode, delivery, graph, question))


def usd(millionths):
    return pytest.approx(millionths / 1e6)


# List prices per million tokens of input and output. Bedrock's regional ones are a tenth above Anthropic's.
PRICES = {"openai": (2.5, 10), "responses": (2.5, 10), "anthropic": (3, 15), "gemini": (0.3, 2.5)}
PRICES |= {"bedrock": (3.3, 16.5), "ollama": (0, 0)}


@in_pairs
@deliveries
@pytest.mark.parametrize("client", CLIENTS)
def test_every_client_is_counted_and_priced(mode, provider, client, delivery):
    provider.stream_usage = "once"
    found = spent(mode, getattr(provider, client)(), delivery)
    cost = usd(80 * PRICES[client][0] + 20 * PRICES[client][1])
    assert (found.tokens, found.estimated, found.cost, found.unpriced) == (100, False, cost, [])


@pytest.mark.parametrize("delivery", ["chunks", "events"])
def test_running_totals_are_not_added_up(mode, provider, delivery):
    provider.stream_usage = "running"
    assert spent(mode, provider.openai(), delivery).tokens == 100


def gemini_usage(prompt, thoughts, output):
    counts = {"promptTokenCount": prompt, "thoughtsTokenCount": thoughts, "candidatesTokenCount": output}
    return counts | {"totalTokenCount": prompt + thoughts + output}


@in_pairs
@pytest.mark.parametrize("delivery", ["chunks", "events"])
@pytest.mark.parametrize(
    ("first", "last"),
    [((40, 3000, 950), (240, 3000, 1000)), ((40, 0, 5), (80, 0, 1000)), ((240, 0, 5), (200, 0, 1000))],
    ids=["grows", "doubles", "shrinks"],
)
def test_a_gemini_stream_whose_prompt_changes(mode, provider, delivery, first, last):
    provider.script({"text": "Fine.", "first_usage": gemini_usage(*first), "usage": gemini_usage(*last)})
    assert spent(mode, provider.gemini(), delivery).tokens == sum(last)


@deliveries
def test_geminis_cached_input(mode, provider, delivery):
    provider.script({"text": "Fine.", "cached": 60})
    assert spent(mode, provider.gemini(), delivery).cost == usd(20 * 0.3 + 60 * 0.03 + 20 * 2.5)


def one_pass(kind, input, output, **more):
    cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {"type": kind, "input_tokens": input, "output_tokens": output} | cache | more


@pytest.mark.parametrize(
    ("other", "tokens", "cost"),
    [
        # Together they pass 200,000 tokens of input, where the price doubles, but neither pass does.
        (one_pass("compaction", 180_000, 3_500), 183_500, 180_000 * 3 + 3_500 * 15),
        (one_pass("compaction", 100, 50, cache_read_input_tokens=1000), 1150, 100 * 3 + 1000 * 0.3 + 50 * 15),
        (one_pass("advisor_message", 1000, 100, model="claude-opus-4-5"), 1100, 1000 * 5 + 100 * 25),
        (one_pass("advisor_message", 1000, 100, model="unheard-of"), 1100, 1000 * 3 + 100 * 15),
    ],
)
def test_each_of_anthropics_passes_counts_at_its_own_price(mode, provider, other, tokens, cost):
    passes = [other, one_pass("message", 23_000, 1_000)]
    provider.script({"text": "Fine.", "usage": {"input_tokens": 23_000, "output_tokens": 1_000, "iterations": passes}})
    found = spent(mode, provider.anthropic(betas=["compact-2026-01-12"]))
    assert (found.tokens, found.cost) == (24_000 + tokens, usd(23_000 * 3 + 1_000 * 15 + cost))


@pytest.mark.parametrize("delivery", ["chunks", "events"])
def test_a_streamed_compaction_is_estimated(mode, provider, delivery):
    provider.script({"blocks": [{"type": "compaction", "content": "In short."}], "text": "Fine."})
    model = provider.anthropic(betas=["compact-2026-01-12"])
    found = spent(mode, model, delivery, {"messages": [("user", "word" * 10_000)]})
    assert (found.tokens, found.estimated) == (pytest.approx(10_100, abs=20), True)


@in_pairs
@pytest.mark.parametrize("delivery", ["chunks", "events"])
@pytest.mark.parametrize(
    ("advice", "cost"),
    [
        ({"type": "advisor_result", "text": "word" * 1_000}, 10_000 * 5 + 1_000 * 25),
        ({"type": "advisor_tool_result_error", "error_code": "max_uses_exceeded"}, 0),
    ],
)
def test_a_streamed_pass_of_an_advisor_is_estimated_at_its_price(mode, provider, delivery, advice, cost):
    use = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "advisor", "input": {}}
    result = {"type": "advisor_tool_result", "tool_use_id": "srvtoolu_1", "content": advice}
    provider.script({"blocks": [use, result], "text": "Fine."})
    model = provider.anthropic().bind_tools(
        [{"type": "advisor_20260301", "name": "advisor", "model": "claude-opus-4-5"}]
    )
    found = spent(mode, model, delivery, {"messages": [("user", "word" * 10_000)]})
    assert (found.cost, found.estimated) == (pytest.approx((80 * 3 + 20 * 15 + cost) / 1e6, rel=0.01), bool(cost))


@in_pairs
@deliveries
@pytest.mark.parametrize(("lifetime", "cost"), [("1h", 0.60), ("5m", 0.375)])
@pytest.mark.parametrize("marked", ["block", "request"])
def test_a_cache_write_is_priced_by_its_lifetime(mode, provider, delivery, lifetime, cost, marked):
    written = {"ephemeral_1h_input_tokens": 0, "ephemeral_5m_input_tokens": 0}
    written[f"ephemeral_{lifetime}_input_tokens"] = 100_000
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 100_000, "cache_creation": written}
    provider.script({"text": "Fine.", "usage": usage})
    mark = {"cache_control": {"type": "ephemeral", "ttl": lifetime}}
    model = provider.anthropic().bind(**(mark if marked == "request" else {}))
    question = HumanMessage([{"type": "text", "text": "Hi"} | (mark if marked == "block" else {})])
    found = spent(mode, model, delivery, {"messages": [question]})
    assert (found.tokens, found.cost) == (100_000, pytest.approx(cost))


@deliveries
def test_a_web_search_is_priced(mode, provider, delivery):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "Oslo"}}
    result = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    searches = {"web_search_requests": 1, "web_fetch_requests": 0}
    usage = {"input_tokens": 80, "output_tokens": 20, "server_tool_use": searches}
    provider.script({"blocks": [search, result], "text": "Fine.", "usage": usage})
    model = provider.anthropic().bind_tools([{"type": "web_search_20250305", "name": "web_search"}])
    assert spent(mode, model, delivery).cost == usd(80 * 3 + 20 * 15 + 10_000)


@in_pairs
@deliveries
@pytest.mark.parametrize(
    ("name", "searches", "cost"),
    [
        ("gemini-2.5-flash", ["Oslo", "Bergen"], 80 * 0.3 + 20 * 2.5 + 35_000),
        ("gemini-2.5-flash", [], 80 * 0.3 + 20 * 2.5),
        ("gemini-3.5-flash", ["Oslo", "", "Bergen", "Oslo"], 80 * 1.5 + 20 * 9 + 2 * 14_000),
    ],
)
def test_geminis_grounding_is_priced_by_the_prompt_or_by_the_query(mode, provider, delivery, name, searches, cost):
    provider.script({"text": "Fine.", "model": name, "searches": searches})
    assert spent(mode, provider.gemini(name).bind_tools([{"google_search": {}}]), delivery).cost == usd(cost)


@pytest.mark.parametrize("field", ["cached_tokens", "prompt_cache_hit_tokens"], ids=["Moonshot", "DeepSeek"])
def test_cache_reads_under_a_hosts_own_name(mode, provider, field):
    usage = {"prompt_tokens": 80, "completion_tokens": 20, "total_tokens": 100, field: 60}
    provider.script({"text": "Fine.", "usage": usage, "fields": {"model": "kimi-k2.5"}})
    found = spent(mode, provider.openai("kimi-k2.5"))
    assert (found.tokens, found.cost) == (100, usd(20 * 0.6 + 60 * 0.1 + 20 * 3))


@in_pairs
@deliveries
@pytest.mark.parametrize("priced", ["ark-code-latest", "served-this-week"])
def test_an_alias_is_priced_under_either_name(mode, provider, delivery, priced, monkeypatch):
    monkeypatch.setattr(prices, "_own", {})
    provider.stream_usage = "once"
    provider.script({"text": "Fine.", "fields": {"model": "served-this-week"}})
    builder = StateGraph(State).add_node("llm", model_node(mode, provider.openai("ark-code-latest")))
    builder.add_node("after", lambda state: None).add_edge(START, "llm").add_edge("llm", "after")
    graph, config = with_budget(builder.compile(InMemorySaver()), Budget(cost=1)), thread()
    with pytest.raises(UsageError, match=r"served as 'served-this-week'.*set_price\('ark-code-latest'"):
        run(mode, delivery, graph, QUESTION, config)
    set_price(priced, input=1, output=1)
    assert report(run(mode, delivery, graph, None, config)).outcome == "completed"
    assert report(run(mode, delivery, graph, QUESTION, thread())).cost == usd(100)


@deliveries
def test_the_service_tier_that_was_served_sets_the_price(mode, provider, delivery):
    provider.script({"text": "Fine.", "fields": {"service_tier": "flex", "model": "gpt-5"}})
    model = provider.openai("gpt-5", service_tier="auto", stream_usage=True)
    assert spent(mode, model, delivery).cost == usd((80 * 1.25 + 20 * 10) / 2)


@pytest.mark.parametrize(
    ("details", "cost"),
    [
        ({"audio_tokens": 60}, 20 * 2.5 + 60 * 32 + 20 * 10),
        ({"audio_tokens": 500}, 80 * 2.5 + 20 * 10),
        ({"audio_tokens": -1, "cached_tokens": None}, 80 * 2.5 + 20 * 10),
    ],
)
def test_audio_has_its_own_price_unless_the_counts_make_no_sense(mode, provider, details, cost):
    usage = {"prompt_tokens": 80, "completion_tokens": 20, "total_tokens": 100, "prompt_tokens_details": details}
    provider.script({"text": "Fine.", "usage": usage, "fields": {"model": "gpt-audio"}})
    assert spent(mode, provider.openai("gpt-audio")).cost == usd(cost)


@pytest.mark.parametrize(
    "usage", ["n/a", 7, {"iterations": 3}, {"prompt_tokens": "80"}, {"cache_creation": 5, "input_tokens": float("nan")}]
)
def test_usage_that_makes_no_sense_is_estimated(mode, usage):
    model = ScriptedModel([AIMessage("Fine.", response_metadata={"usage": usage})], input_tokens=None)
    assert spent(mode, model).estimated


class LikeLiteLLM(ChatOpenAI):
    """Names itself as `ChatLiteLLM` does, which cannot be installed beside the newest cachetools."""

    def _get_ls_params(self, *args, **kwargs):
        return super()._get_ls_params(*args, **kwargs) | {"ls_provider": "litellm"}


@in_pairs
@pytest.mark.parametrize(
    ("client", "name", "cost"),
    [
        (LikeLiteLLM, "anthropic/claude-sonnet-4-5", 80 * 3 + 20 * 15),
        (LikeLiteLLM, "openrouter/anthropic/claude-sonnet-4.5", 80 * 3 + 20 * 15),
        (LikeLiteLLM, "gemini/gemini-2.5-flash", 80 * 0.3 + 20 * 2.5),
        (LikeLiteLLM, "gpt-4o", 80 * 2.5 + 20 * 10),
        (LikeLiteLLM, "ollama_chat/deepseek-r1:8b", 0),
        (LikeLiteLLM, "anthropic/unheard-of", None),
        (ChatOpenAI, "anthropic/claude-sonnet-4.5", 80 * 3 + 20 * 15),
        (ChatOpenAI, "anthropic/claude-sonnet-4-5", 80 * 3 + 20 * 15),
        (ChatOpenAI, "deepseek/deepseek-r1", 80 * 0.7 + 20 * 2.5),
        (ChatOpenAI, "nobody/unheard-of", None),
        (ChatOpenAI, "/", None),
    ],
)
def test_a_model_behind_a_gateway(mode, provider, client, name, cost):
    provider.script({"text": "Fine.", "fields": {"model": name}})
    found = spent(mode, client(model=name, base_url=provider.url, api_key="unused"))
    assert (found.cost, found.unpriced) == ((0, [name]) if cost is None else (usd(cost), []))


def test_a_compatible_host_is_known_by_its_address():
    def cost_at(url):
        client = {"kwargs": {"openai_api_base": url}}
        details = {"metadata": {"ls_provider": "openai", "ls_model_name": "openai/gpt-oss-120b"}}
        return prices.cost_of(Usage(1_000_000, 0), UsageReader([], client, details))

    million = genai_prices.Usage(input_tokens=1_000_000)
    at_groq = float(genai_prices.calc_price(million, "openai/gpt-oss-120b", provider_id="groq").total_price)
    assert cost_at("https://api.groq.com/openai/v1") == at_groq != cost_at("https://openrouter.ai/api/v1")
    assert cost_at("http://localhost:11434/v1") == 0


def test_a_local_model_is_free_under_a_cost_limit_unless_it_is_given_a_price(mode, provider, monkeypatch):
    monkeypatch.setattr(prices, "_own", {})
    limited = bounded(Budget(cost=1))
    provider.script({"text": "Fine.", "fields": {"model": "deepseek-r1:8b", "system_fingerprint": "fp_ollama"}})
    for model in (provider.ollama(), provider.ollama("unheard-of"), provider.openai("deepseek-r1:8b")):
        found = spent(mode, model, meter=limited)
        assert (found.outcome, found.cost, found.unpriced) == ("completed", 0, [])
    with pytest.raises(UsageError, match="set_price"):
        spent(mode, provider.ollama("deepseek-v3.1:671b-cloud"), meter=limited)
    set_price("deepseek-r1:8b", input=1, output=1)
    assert spent(mode, provider.ollama()).cost == usd(100)
