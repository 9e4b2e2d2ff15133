"""Replies that cannot be used, and LangGraph's own errors."""

import asyncio
from functools import partial

from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core.output_parsers import JsonOutputParser, PydanticOutputParser
from langgraph.graph import START, MessagesState, StateGraph
from pydantic import BaseModel

from langgraph_bounded.testing import ScriptedModel, tool_call

from ..server import reply, serving
from .case import SYSTEMIC, TRANSIENT, Case
from .clients import chat_openai


class Answer(BaseModel):
    number: int


def completion(finish_reason="stop", **message):
    choice = {"index": 0, "finish_reason": finish_reason, "message": {"role": "assistant", **message}}
    return partial(serving, reply(200, {"id": "1", "model": "m", "choices": [choice]}))


def structured(url, method="json_schema"):
    chat_openai(url).with_structured_output(Answer, method=method).invoke("hi")


def parsed(parser):
    return lambda: (ScriptedModel(["Sure!"]) | parser).invoke("hi")


def agent_with_bad_answer():
    model = ScriptedModel([tool_call("Answer", number="many")])
    create_agent(model, response_format=ToolStrategy(Answer, handle_errors=False)).invoke({"messages": "hi"})


async def wait_for_ever(state):
    await asyncio.Event().wait()


def slow_node():
    builder = StateGraph(MessagesState).add_node("slow", wait_for_ever, timeout=0.01)
    return builder.add_edge(START, "slow").compile().ainvoke({"messages": []})


def endless_loop():
    builder = StateGraph(MessagesState).add_node("again", lambda state: {}).add_edge("again", "again")
    builder.add_edge(START, "again").compile().invoke({"messages": []}, {"recursion_limit": 3})


BAD_CALL = {"id": "1", "type": "function", "function": {"name": "Answer", "arguments": '{"number": "many"}'}}
case = partial(Case, "Model replies and LangGraph")
CASES = [
    case("JSON parser", TRANSIENT, parsed(JsonOutputParser())),
    case("Pydantic parser", TRANSIENT, parsed(PydanticOutputParser(pydantic_object=Answer))),
    case("structured output of the wrong type", TRANSIENT, structured, completion(content='{"number": "x"}')),
    case("structured output that is not JSON", TRANSIENT, structured, completion(content="Sure!")),
    case(
        "structured output by a bad tool call",
        TRANSIENT,
        partial(structured, method="function_calling"),
        completion(tool_calls=[BAD_CALL]),
    ),
    case("structured output out of tokens", SYSTEMIC, structured, completion("length", content="{")),
    case("structured output declined", SYSTEMIC, structured, completion(content=None, refusal="No.")),
    case("an agent's structured output", TRANSIENT, agent_with_bad_answer),
    case("a validation error in the user's code", SYSTEMIC, lambda: Answer(number="many")),
    case("node timeout", TRANSIENT, slow_node),
    case("recursion limit", SYSTEMIC, endless_loop),
]
