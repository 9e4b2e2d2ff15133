"""A mistake gets an error that names the fix, and never lets a call go uncharged without a word."""

import copy
import dataclasses
from decimal import Decimal
from uuid import UUID, uuid4

import pytest
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk

from langgraph_bounded import Budget, Quota, UsageError, bounded, cached, idempotent, metered, set_price
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import QUESTION, looping, runaway
from ..support.pairs import in_pairs
from ..writes.support import DURABLE_STORES
from .conftest import each_form
from .support import COMPLETED, FORMS, STOPPED, answering, daily, ending, of, one_node, spent, tenant


async def later(value):
    return value


@pytest.mark.parametrize(
    ("options", "error", "complaint"),
    [
        ({"calls": None}, ValueError, "at least one of tokens, cost and calls"),
        ({"per": "daily"}, ValueError, '"hour", "day", "month"'),
        ({"per": 86_400}, TypeError, '"hour", "day", "month"'),
        ({"tokens": -1}, ValueError, "tokens must be"),
        ({"tokens": 1.5}, ValueError, "whole number"),
        ({"tokens": "1000"}, TypeError, "tokens must be"),
        ({"tokens": later}, TypeError, "not async"),
        ({"cost": float("nan")}, ValueError, "cost must be"),
        ({"cost": -0.01}, ValueError, "cost must be"),
        ({"calls": True}, TypeError, "calls must be"),
        ({"name": " "}, ValueError, "must not be empty"),
        ({"name": None}, TypeError, "must be a str"),
        ({"timezone": "Europe/Oslo"}, TypeError, "ZoneInfo"),
        ({"scope": "tenant"}, ValueError, "a function from the config"),
        ({"scope": later}, TypeError, "a function from the config"),
        ({"ledger": "sqlite:///quotas.db"}, TypeError, "open_ledger"),
    ],
)
def test_a_bad_argument_is_refused_at_construction(ledger, options, error, complaint):
    with pytest.raises(error, match=complaint):
        Quota(**{"name": "daily", "ledger": ledger, "scope": "global", "calls": 1} | options)


def test_a_budget_takes_a_list_of_quotas_with_names_of_their_own(ledger):
    quota = daily(ledger, tokens=1e6, cost=Decimal("0.30"))
    assert (quota.status().tokens_left, quota.status().cost_left) == (1_000_000, 0.3)
    budget = Budget(quotas=[quota])
    assert {budget, Budget(quotas=iter([quota])), copy.deepcopy(budget), dataclasses.replace(budget)} == {budget}
    with pytest.raises(ValueError, match="named 'daily'"):
        Budget(quotas=[quota, daily(ledger, per="month", calls=1)])
    for wrong in (quota, ["daily"], {"daily": quota}):
        with pytest.raises(TypeError, match=r"Quota\(...\)"):
            Budget(quotas=wrong)


@in_pairs(service=FORMS)
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"scope": lambda config: None}, "'daily'.*must return the tenant"),
        ({"scope": lambda config: ""}, "'daily'.*must return the tenant"),
        ({"scope": lambda config: ("acme", None)}, "'daily'.*must return the tenant"),
        ({"scope": tenant}, "'daily'.*needs 'tenant' in the config"),
        ({"scope": "thread"}, "'daily'.*thread_id"),
        ({"calls": lambda scope: -1}, "'daily' must return a number"),
        ({"cost": lambda scope: float("nan")}, "'daily' must return a number"),
        ({"calls": lambda scope: "9"}, "'daily' must return a number"),
    ],
)
def test_a_scope_or_plan_that_cannot_be_used_starts_no_call(service, mode, ledger, options, complaint):
    graph = service.graph(model := answering(), [daily(ledger, **{"calls": 9} | options)])
    with pytest.raises(UsageError, match=complaint):
        service.ask(graph)
    assert model.calls == 0


def test_status_and_reset_need_the_right_scope(ledger):
    for method in ("status", "reset"):
        with pytest.raises(TypeError, match="take no argument"):
            getattr(daily(ledger, calls=1), method)("acme")
        with pytest.raises(TypeError, match="Pass the tenant"):
            getattr(daily(ledger, scope=tenant, calls=1), method)()
        with pytest.raises(ValueError, match="Pass the thread's id"):
            getattr(daily(ledger, scope="thread", calls=1), method)("")


@each_form
def test_a_cost_quota_on_a_model_without_a_price_names_the_fix(service, mode, ledger):
    model, quota = answering(model_name=f"local {uuid4()}"), daily(ledger, cost=0.3)
    graph = service.graph(model, [quota])
    for _ in range(3):
        with pytest.raises(UsageError, match=rf"quota 'daily'.*set_price\('{model.model_name}'"):
            service.ask(graph)
    # Only a reply can show that the model has no price under any of its names.
    assert (model.calls, spent(quota)) == (1, (100, 1))
    set_price(model.model_name, input=1000, output=1000)
    assert (ending(service.ask(graph)), quota.status().cost) == (COMPLETED, 0.1)


@each_form
def test_a_reply_without_a_price_shuts_out_no_other_model_or_tenant(service, mode, ledger):
    """An alias may be served by a model with a price for one call, and by one without for the next."""
    alias, priced = str(uuid4()), str(uuid4())
    set_price(priced, input=1, output=1)
    quota, served_as = (
        daily(ledger, scope=tenant, cost=1),
        lambda name: AIMessage("Hi", response_metadata={"model_name": name}),
    )
    graph = service.graph(ScriptedModel([served_as("unknown"), served_as(priced)], model_name=alias), [quota])
    with pytest.raises(UsageError, match=f"set_price\\('{alias}'"):
        service.ask(graph, of("acme"))
    assert ending(service.ask(service.graph(answering(model_name=priced), [quota]), of("acme"))) == COMPLETED
    assert ending(service.ask(graph, of("globex"))) == COMPLETED


@each_form
def test_a_price_under_the_name_in_the_replies_is_enough(service, mode, ledger):
    set_price("the model behind the alias", input=1000, output=1000)
    reply = AIMessage("Sunny.", response_metadata={"model_name": "the model behind the alias"})
    graph = service.graph(ScriptedModel([reply], model_name=f"alias {uuid4()}"), [daily(ledger, cost=0.3)])
    endings = [ending(result) for result in service.ask_at_once(graph, 6)]
    assert (endings.count(COMPLETED), endings.count(STOPPED)) == (3, 3)


@in_pairs
@pytest.mark.parametrize("meter", ["none", "metered", "another budget", "another quota"])
@pytest.mark.parametrize("script", [runaway, answering])
def test_a_router_whose_quota_nothing_holds_names_the_fix(mode, ledger, meter, script):
    decorators = {
        "none": lambda node: node,
        "metered": metered,
        "another budget": bounded(Budget()),
        "another quota": bounded(Budget(quotas=[Quota("other", ledger=ledger, scope="global", calls=9)])),
    }
    graph = looping(mode, model := script(), Budget(quotas=[daily(ledger, calls=9)]), meter=decorators[meter])
    with pytest.raises(UsageError, match=r"quota 'daily'.*@bounded"):
        mode.invoke(graph, QUESTION)
    assert model.calls == 1


@in_pairs(service=FORMS, any_ledger=["memory", *DURABLE_STORES])
def test_a_tenants_name_stays_text(service, mode, any_ledger):
    names = ["a'; DROP TABLE bounded_writes; --", "a", "A", " a", "a\0b", "*", "a\r\nFLUSHALL", "\ud800", "é" * 5000]
    names += [("a", "b"), '["a", "b"]', "a:b", UUID(int=1)]
    quota = daily(any_ledger, scope=tenant, calls=1)
    graph = service.graph(answering(), [quota])
    assert {ending(service.ask(graph, of(name))) for name in names} == {COMPLETED}
    assert {spent(quota, name) for name in names} == {(100, 1)}


@pytest.mark.parametrize("feature", ["write", "cache"])
def test_the_scope_of_a_write_or_a_cache_can_take_the_runtime_too(mode, ledger, feature):
    def customer(config, runtime):
        return runtime.context if runtime else "nobody"

    guard = idempotent("mail", ledger=ledger, key="to", scope=customer)
    sent, decorator = [], guard if feature == "write" else cached("to", scope=customer)
    send = decorator(lambda to: sent.append(to) or "sent")
    graph = one_node(mode.node(lambda state: send("ann") and {}), Budget())
    for context in ("acme", "globex", "acme"):
        mode.invoke(graph, {}, context=context)
    assert (send("ann"), len(sent)) == ("sent", 3)


class BrokenStream(ScriptedModel):
    def _stream(self, *args, **kwargs):
        yield ChatGenerationChunk(message=AIMessageChunk("Sun"))
        raise ConnectionError


def test_a_stream_that_breaks_before_it_names_its_model_shuts_no_call_out_and_has_the_known_price(mode, ledger):
    set_price("the model behind the alias", input=1000, output=1000)
    reply = AIMessage("Sunny.", response_metadata={"model_name": "the model behind the alias"})
    model, quota = BrokenStream([reply], model_name=f"alias {uuid4()}"), daily(ledger, cost=5)
    streams = one_node(mode.node(lambda state: list(model.stream("Hi"))), Budget(quotas=[quota]))
    asks = one_node(mode.node(lambda state: model.invoke("Hi") and {}), Budget(quotas=[quota]))
    with pytest.raises(ConnectionError):
        mode.invoke(streams, {})
    quota.reset()
    mode.invoke(asks, {})
    with pytest.raises(ConnectionError):
        mode.invoke(streams, {})
    status = quota.status()
    assert (status.calls, status.cost) == (2, status.tokens / 1000)


@each_form
def test_a_model_that_only_its_replies_show_to_be_free_is_not_shut_out(service, mode, ledger):
    reply = AIMessage("Sunny.", response_metadata={"system_fingerprint": "fp_ollama"})
    graph = service.graph(ScriptedModel([reply], model_name=f"local {uuid4()}"), [daily(ledger, cost=1)])
    assert [ending(service.ask(graph)) for _ in range(2)] == [COMPLETED] * 2
