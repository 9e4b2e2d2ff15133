"""Estimated tokens against real tokenizers, and the time that the estimate of a long history takes.

Run `python -m benchmarks.estimates [FILE ...]`, where each file is one more text. tiktoken downloads OpenAI's
vocabulary once. With `pip install dashscope llama-models mistral-common`, their makers' tokenizers are compared too.
"""

import contextlib
import sys
import timeit
from pathlib import Path

import tiktoken
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.messages.utils import count_tokens_approximately

from langgraph_bounded._metering.estimates import text_tokens
from tests.providers.texts import TEXTS


def installed_tokenizers():
    yield "o200k", tiktoken.get_encoding("o200k_base").encode_ordinary
    with contextlib.suppress(ModuleNotFoundError):
        from dashscope import get_tokenizer

        yield "Qwen", get_tokenizer("qwen-turbo").encode
    with contextlib.suppress(ModuleNotFoundError):
        from llama_models.llama4.tokenizer import Tokenizer

        yield "Llama 4", lambda text: Tokenizer.get_instance().encode(text, bos=False, eos=False)
    with contextlib.suppress(ModuleNotFoundError):
        from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

        tekken = MistralTokenizer.v3(is_tekken=True).instruct_tokenizer.tokenizer
        yield "Tekken", lambda text: tekken.encode(text, bos=False, eos=False)


def print_accuracy(texts, tokenizers):
    print("Estimated tokens over real ones, with the real count in brackets.\n")
    print("| Text |", " | ".join(tokenizers), "|")
    print("|---|" + "---:|" * len(tokenizers))
    for name, text in texts.items():
        counts = [len(encode(text)) for encode in tokenizers.values()]
        print(f"| {name} |", " | ".join(f"{text_tokens([text]) / count:.2f} ({count:,})" for count in counts), "|")


def history(rounds):
    for n in range(rounds):
        yield AIMessage("", tool_calls=[{"name": "search", "args": {"query": f"order {n}"}, "id": str(n)}])
        yield ToolMessage(TEXTS["JSON"], tool_call_id=str(n))


def seconds(function, *args):
    return min(timeit.repeat(lambda: function(*args), number=5, repeat=9)) / 5


def print_times(encode):
    print("\n| Messages | Tokens | Estimate | Over LangChain's `count_tokens_approximately` | Over o200k |")
    print("|---:|---:|---:|---:|---:|")
    for rounds in (10, 100):
        messages = list(history(rounds))
        text = "".join(message.text for message in messages)
        ours = seconds(text_tokens, messages)
        ratios = f"{ours / seconds(count_tokens_approximately, messages):.2f} | {ours / seconds(encode, text):.3f}"
        print(f"| {len(messages)} | {len(encode(text)):,} | {ours * 1e6:.0f} µs | {ratios} |")


def main(paths):
    tokenizers = dict(installed_tokenizers())
    print_accuracy(TEXTS | {path.name: path.read_text(encoding="utf-8") for path in paths}, tokenizers)
    print_times(tokenizers["o200k"])


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
