"""Which tool calls `TransientRetryMiddleware` runs again. The mails that were sent are counted."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_model
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel.remote import RemoteGraph
from langgraph.types import Command, interrupt
from langgraph_sdk.errors import AuthenticationError

from langgraph_bounded import Budget, report
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from ..support.loops import tool_that_runs
from .helpers import Failing, http_error
from .server import Server, reply

QUESTION = {"messages": "Tell Ann."}
pytestmark = pytest.mark.usefixtures("waits")


@pytest.fixture
def mails():
    return []


@pytest.fixture
def send_mail(mails):
    return tool("send_mail", description="Send it.")(lambda: mails.append(1) or "sent")


def mailer(send_mail, status=503, middleware=()):
    """A sub-agent that sends a mail, and whose model then fails."""
    error = http_error(status)
    model = ScriptedModel(lambda messages: error if messages[-1].type == "tool" else tool_call("send_mail"))
    return create_agent(model, [send_mail], middleware=middleware)


def delegating_to(agent, config=None):
    return tool_that_runs(agent, "delegate", config)


def parent(delegate, *middleware, **options):
    model = ScriptedModel(lambda messages: "Done" if messages[-1].type == "tool" else tool_call("delegate"))
    return create_agent(model, [delegate], middleware=middleware, **options)


@pytest.mark.parametrize(
    ("order", "config", "tools"),
    [
        ("alone", None, True),
        ("inside the budget", {"callbacks": [], "configurable": {"user": "ann"}}, True),
        ("outside the budget", None, ["search"]),
    ],
)
def test_a_sub_agent_that_ran_a_tool_is_not_run_again(mode, send_mail, mails, logged, order, config, tools):
    retry, budget = TransientRetryMiddleware(tools=tools), BoundedMiddleware(Budget())
    middleware = {"alone": [retry], "inside the budget": [budget, retry], "outside the budget": [retry, budget]}[order]

    result = mode.invoke(parent(delegating_to(mailer(send_mail), config), *middleware), QUESTION)

    answer, last = result["messages"][-2:]
    assert (len(mails), answer.status, answer.name, last.text) == (1, "error", "delegate", "Done")
    assert "503" in answer.text
    assert "send_mail" in answer.text
    assert [record.bounded_limit for record in logged("retry_gave_up")] == ["sub_agent"]
    assert order == "alone" or report(result).outcome == "completed"


def test_the_sub_agents_own_retries_do_not_hide_its_tools(mode, send_mail, mails):
    inner = mailer(send_mail, middleware=[TransientRetryMiddleware()])
    mode.invoke(parent(delegating_to(inner, {"callbacks": []}), TransientRetryMiddleware(tools=True)), QUESTION)
    assert len(mails) == 1


def test_a_sub_agent_in_a_thread_that_has_no_context_is_not_run_again(mode, send_mail, mails):
    def delegate():
        """Ask the sub-agent."""
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(mailer(send_mail).invoke, QUESTION).result(timeout=60)

    answer = mode.invoke(parent(tool(delegate), TransientRetryMiddleware(tools=True)), QUESTION)["messages"][-2]
    assert (len(mails), answer.status, "may already have run tools" in answer.text) == (1, "error", True)


@pytest.mark.parametrize(("status", "requests"), [(503, 1), (429, 2)])
def test_a_remote_sub_agent_is_run_again_only_if_it_was_turned_away(mode, status, requests):
    with Server(reply(status), reply(401)) as server, suppress(AuthenticationError):
        remote = RemoteGraph("mailer", url=server.url, api_key="none")
        mode.invoke(parent(delegating_to(remote), TransientRetryMiddleware(tools=True)), QUESTION)
    assert server.requests == requests


def test_a_loop_in_the_tool_itself_is_a_sub_agent(mode, send_mail, mails):
    model = ScriptedModel(lambda messages: TimeoutError() if messages[0].text == "sent" else tool_call("send_mail"))

    def delegate():
        """Ask the model."""
        return model.invoke(send_mail.invoke(model.invoke("Tell Ann.").tool_calls[0]).text)

    mode.invoke(parent(tool(delegate), TransientRetryMiddleware(tools=True)), QUESTION)
    assert len(mails) == 1


def test_a_tool_that_ran_before_an_interrupt_counts(mode, send_mail, mails):
    @before_model
    def ask(state, runtime):
        if state["messages"][-1].type == "tool":
            interrupt("Go on?")

    delegate = delegating_to(mailer(send_mail, middleware=[ask]))
    agent = parent(delegate, TransientRetryMiddleware(tools=True), checkpointer=InMemorySaver())
    thread = {"configurable": {"thread_id": "1"}}
    assert "__interrupt__" in mode.invoke(agent, QUESTION, thread)
    assert (mode.invoke(agent, Command(resume=True), thread)["messages"][-1].text, len(mails)) == ("Done", 1)


@pytest.mark.parametrize(
    ("tools", "status", "sent"), [(["delegate"], 503, 3), ("delegate", 503, 3), (False, 503, 1), (True, 401, 1)]
)
def test_when_a_sub_agents_error_is_raised(mode, send_mail, mails, tools, status, sent):
    agent = parent(delegating_to(mailer(send_mail, status)), TransientRetryMiddleware(tools=tools))
    with pytest.raises(Exception, match=str(status)):
        mode.invoke(agent, QUESTION)
    assert len(mails) == sent


def test_a_sub_agent_that_ran_no_tool_is_retried(mode, send_mail, mails):
    inner = create_agent(ScriptedModel([TimeoutError(), tool_call("send_mail"), "Sent"]), [send_mail])
    result = mode.invoke(parent(delegating_to(inner), TransientRetryMiddleware(tools=True)), QUESTION)
    assert (result["messages"][-2].text, len(mails)) == ("Sent", 1)


@pytest.mark.parametrize(("tools", "calls"), [(True, 3), (["delegate"], 3), (False, 1)])
def test_tools_chooses_among_plain_tools_even_if_they_call_another(mode, tools, calls):
    failing = Failing(*[TimeoutError()] * 3)
    search = tool("search", description="Search.")(lambda: failing.run())
    delegate = tool("delegate", description="Search.")(lambda: search.invoke({}))
    with pytest.raises(TimeoutError):
        mode.invoke(parent(delegate, TransientRetryMiddleware(tools=tools)), QUESTION)
    assert failing.calls == calls


def test_the_model_is_retried_without_tools(mode):
    agent = create_agent(ScriptedModel([TimeoutError(), "Done"]), middleware=[TransientRetryMiddleware(tools=False)])
    assert mode.invoke(agent, QUESTION)["messages"][-1].text == "Done"


@pytest.mark.parametrize(
    ("tools", "error"), [(None, TypeError), (1, TypeError), ([len], TypeError), ([" "], ValueError)]
)
def test_bad_tools(tools, error):
    with pytest.raises(error, match="tools"):
        TransientRetryMiddleware(tools=tools)
