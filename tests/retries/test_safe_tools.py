"""`TransientRetryMiddleware` runs a tool again only if that is known to be safe. Its effects are counted."""

import asyncio
import sys
from datetime import timedelta
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.tools import BaseTool, StructuredTool, ToolException, tool
from langchain_mcp_adapters.client import MultiServerMCPClient
from langchain_mcp_adapters.tools import load_mcp_tools

from langgraph_bounded import Budget, NotApplied, idempotent, open_ledger, report
from langgraph_bounded.middleware import BoundedMiddleware, TransientRetryMiddleware
from langgraph_bounded.testing import ScriptedModel, tool_call

from .helpers import Failing, caused, post
from .server import Server, reply

pytestmark = pytest.mark.usefixtures("waits")
QUESTION = {"messages": "Tell Ann."}


def agent_of(mail, *before, **options):
    model = ScriptedModel([tool_call(mail.name, to="Ann"), "Done."])
    return create_agent(model, [mail], middleware=[*before, TransientRetryMiddleware(**options)])


def answer_of(mode, mail, **options):
    return mode.invoke(agent_of(mail, **options), QUESTION)["messages"][-2]


def mail_tool(mode, failing, decorate=lambda function: function):
    return tool("mail", description="Send.")(decorate(mode.node(lambda to: failing.run())))


def guard():
    return idempotent("mail", ledger=open_ledger("memory://"), key="to", scope="global")


@pytest.mark.parametrize(("options", "error"), [({}, TimeoutError), ({"tools": ["search"]}, ConnectionRefusedError)])
def test_an_unknown_tool_runs_once_and_the_model_is_told(mode, logged, options, error):
    failing = Failing(error("No reply."))
    state = mode.invoke(agent_of(mail_tool(mode, failing), BoundedMiddleware(Budget()), **options), QUESTION)
    answer = state["messages"][-2]
    assert (failing.calls, answer.status, report(state).outcome) == (1, "error", "completed")
    assert "No reply." in answer.text
    assert "may have taken effect" in answer.text
    assert [record.bounded_limit for record in logged("retry_gave_up")] == ["tools"]


def test_its_systemic_error_is_raised(mode):
    with pytest.raises(KeyError):
        answer_of(mode, mail_tool(mode, Failing(KeyError())))


def test_the_model_is_not_shown_the_secrets_of_a_url(mode):
    with Server(reply(503)) as server:
        url = server.url.replace("://", "://ann:hunter2@") + "/send?key=hunter2"
        answer = answer_of(mode, tool("mail", description="Send.")(lambda to: post(url)))
    assert ("503" in answer.text, "/send" in answer.text, "hunter2" in answer.text) == (True, True, False)


@pytest.mark.parametrize("guarded", ["its function", "the tool"])
def test_a_guarded_tool_is_retried(mode, guarded):
    failing = Failing(caused(NotApplied(), ConnectionRefusedError()))
    mail = guard()(mail_tool(mode, failing)) if guarded == "the tool" else mail_tool(mode, failing, guard())
    assert (answer_of(mode, mail, tools=["search"]).status, failing.calls) == ("success", 2)


def test_a_tool_that_is_only_half_guarded_is_not(mode):
    failing = Failing(TimeoutError())
    plain, guarded = mode.node(lambda to: failing.run()), guard()(lambda to: None)
    bodies = {"func": guarded, "coroutine": plain} if mode.is_async else {"func": plain, "coroutine": guarded}
    mail = StructuredTool.from_function(name="mail", description="Send.", **bodies)
    assert (answer_of(mode, mail).status, failing.calls) == ("error", 1)


class Mail(BaseTool):
    """It turns its own errors into messages."""

    name: str = "mail"
    description: str = "Send."
    cause: type | None = TimeoutError
    sent: int = 0

    def _run(self, to: str):
        self.sent += 1
        raise ToolException("It failed.") from self.cause


@pytest.mark.parametrize(
    ("settings", "tools", "sent", "text"),
    [
        ({"handle_tool_error": True}, ["mail"], 3, "It failed."),
        ({"handle_tool_error": "Sorry."}, True, 3, "Sorry."),
        ({"handle_tool_error": lambda error: f"{error}!", "cause": None}, True, 1, "It failed.!"),
        ({"handle_tool_error": "Sorry."}, [], 1, "Sorry.\nThe call was not retried"),
    ],
)
def test_an_error_that_the_tool_handles_is_judged_by_its_cause(mode, settings, tools, sent, text):
    answer = answer_of(mode, mail := Mail(**settings), tools=tools)
    assert (mail.sent, answer.status, answer.text.partition(",")[0]) == (sent, "error", text)


def test_the_annotations_of_a_real_mcp_server(tmp_path):
    calls = tmp_path / "calls"
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py")), str(calls)]}
    client = MultiServerMCPClient({"desk": server | {"transport": "stdio"}})

    async def talk():
        async with client.session("desk") as session:
            tools = await load_mcp_tools(session)
            session._session_read_timeout_seconds = timedelta(seconds=0.5)  # The server's start may take longer.
            return await asyncio.gather(*(agent_of(each).ainvoke(QUESTION) for each in tools))

    statuses = {state["messages"][-2].name: state["messages"][-2].status for state in asyncio.run(talk())}
    assert statuses == {"look": "success", "put": "success", "send": "error", "plain": "error"}
    assert sorted(calls.read_text().split()) == ["look", "look", "plain", "put", "put", "send"]
