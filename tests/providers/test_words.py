"""Every word by which the installed SDKs say that a reply has ended is known as finished, or as unfinished."""

from typing import get_args

import pytest
from anthropic.types.beta import BetaStopReason
from botocore.session import Session
from google.genai.types import FinishReason
from langchain_core.messages import AIMessage
from openai.types.chat.chat_completion import Choice
from openai.types.responses.response import IncompleteDetails

from langgraph_bounded import Budget, report
from langgraph_bounded.testing import ScriptedModel

from ..support.loops import QUESTION, as_graph
from ..support.modes import Mode
from ..support.pairs import in_pairs

FINISHED = {"stop", "tool_calls", "function_call", "end_turn", "stop_sequence", "tool_use", "finish_reason_unspecified"}
BEDROCK = Session().get_service_model("bedrock-runtime").shape_for("StopReason").enum
WORDS = [
    *(("finish_reason", word) for word in get_args(Choice.model_fields["finish_reason"].annotation)),
    *(("finish_reason", word.name) for word in FinishReason),
    *(("stop_reason", word) for word in get_args(BetaStopReason)),
    *(("stopReason", word) for word in BEDROCK),
    *(
        ("incomplete_details", word)
        for word in get_args(get_args(IncompleteDetails.model_fields["reason"].annotation)[0])
    ),
]


def ending(mode, **metadata):
    model = ScriptedModel([AIMessage("", response_metadata=metadata)])
    return report(mode.invoke(as_graph(mode, model, Budget(attempts=2)), QUESTION))


def test_the_words_of_the_sdks():
    assert len(WORDS) > 40
    for index, (key, word) in enumerate(WORDS):
        mode = Mode(is_async=index % 2 == 1)
        found = ending(mode, **{key: {"reason": word} if key == "incomplete_details" else word})
        assert (word, found.outcome) == (word, "completed" if word.lower() in FINISHED else "failed")


@in_pairs
@pytest.mark.parametrize(
    ("metadata", "detail"),
    [
        ({"finish_reason": "lengthlength"}, "length"),
        ({"finish_reason": "stop", "native_finish_reason": "MALFORMED_RESPONSE"}, "malformed: MALFORMED_RESPONSE"),
        ({"finish_reason": "new_word", "normalized_finish_reason": "length"}, "length"),
        ({"finish_reason": "new_word", "normalized_finish_reason": "other"}, None),
        ({"finish_reason": "STOPSTOP", "prompt_feedback": {"block_reason": 0}}, None),
        ({"finish_reason": None, "stop_reason": 128009, "status": "failed"}, None),
        ({"finish_reason": "stop", "stop_reason": "ERROR:"}, None),
        ({"finish_reason": "upstream_error"}, "cut off: upstream_error"),
        ({"finish_reason": "Generation Interrupted"}, "cut off: Generation Interrupted"),
        ({"finish_reason": "outputModerated"}, "filtered: outputModerated"),
        ({"finish_reason": "token_limit"}, "length"),
    ],
)
def test_words_as_gateways_and_streams_deliver_them(mode, metadata, detail):
    assert ending(mode, **metadata).detail == detail


def test_a_hosts_own_word_for_a_healthy_end(mode):
    for word in ("eos", "eos_token", "COMPLETE", "normal", "end", "finished", "nullnullstop", "TOOL_CALL", "unknown"):
        assert (word, ending(mode, finish_reason=word).outcome) == (word, "completed")
