import json
import os
import random
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from pydantic import BaseModel

from langgraph_bounded import BoundedError, cache_key

from .values import Model, Pair, Point, distinct_values, keys

ROOT = Path(__file__).parents[2]


def key_of(value):
    return cache_key("value")({"value": value})


def test_distinct_values_have_distinct_keys():
    first_with = {}
    for index, key in enumerate(keys()):
        assert first_with.setdefault(key, index) == index, distinct_values()[index]


def test_keys_match_across_processes_with_other_hash_seeds():
    command = [sys.executable, "-c", "from tests.caching.values import print_keys; print_keys()"]
    other_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    assert (
        json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": other_seed}))
        == keys()
    )


# A recipe is a tree of (shape, children). Its leaves index a list of values known to differ, so two recipes
# are equal exactly if the values are, whatever `==` would say.
LEAVES = [None, 0, 1, 1.0, True, "1", "", b"1", 2**64, "\ud800", "list", "x" * 2000]
KEYS = ["a", "b", "1", 1, None, (1,)]
SHAPES = {
    "list": lambda children, _: list(children),
    "tuple": lambda children, _: tuple(children),
    "point": lambda children, _: Point(children),
    "pair": lambda children, _: Pair(children[:1], children[1:]),
    "model": lambda children, _: Model(x=children),
    "dict": lambda children, rng: dict(rng.sample(list(zip(KEYS, children, strict=False)), len(children))),
    "message": lambda children, rng: ToolMessage(
        "",
        artifact=children,
        id=str(rng.random()),
        tool_call_id="call",
        response_metadata={"at": rng.random()},
    ),
}
recipes = st.recursive(
    st.integers(0, len(LEAVES) - 1) | st.frozensets(st.integers(0, len(KEYS) - 1)),
    lambda inner: st.tuples(st.sampled_from(list(SHAPES)), st.lists(inner, max_size=len(KEYS)).map(tuple)),
    max_leaves=10,
)


def build(recipe, rng):
    if isinstance(recipe, int):
        return LEAVES[recipe]
    if isinstance(recipe, frozenset):
        return {KEYS[index] for index in rng.sample(sorted(recipe), len(recipe))}
    shape, children = recipe
    return SHAPES[shape]([build(child, rng) for child in children], rng)


def neighbours(recipe):
    """Every recipe that differs in one place: a collision is likeliest between these."""
    if isinstance(recipe, int):
        yield from range(len(LEAVES))
    elif isinstance(recipe, frozenset):
        yield from (recipe ^ {index} for index in range(len(KEYS)))
    else:
        shape, children = recipe
        yield from ((other, children) for other in SHAPES)
        yield from [(shape, children[::-1]), (shape, children[1:]), (shape, (recipe,))]
        for index, child in enumerate(children):
            yield from ((shape, (*children[:index], new, *children[index + 1 :])) for new in neighbours(child))


@seed(5)
@settings(max_examples=150, deadline=None, database=None)
@given(recipes)
def test_keys_are_equal_exactly_if_the_values_are(recipe):
    rng = random.Random(5)
    key = key_of(build(recipe, rng))
    assert key_of(build(recipe, rng)) == key
    for other in neighbours(recipe):
        assert (key_of(build(other, rng)) == key) == (other == recipe), other


def exchange(ids, answered, **fields):
    calls = [{"name": "weather", "args": {"city": city}, "id": id_} for city, id_ in zip("ab", ids, strict=True)]
    blocks = [{"type": "tool_use", "id": call["id"], "name": "weather", "input": call["args"]} for call in calls]
    raw = [{"id": id_, "type": "function", "function": {"name": "weather"}} for id_ in ids]
    return [
        HumanMessage("Weather?", id=ids[0]),
        AIMessage(blocks, tool_calls=calls, additional_kwargs={"tool_calls": raw}, **fields),
        ToolMessage("rain", tool_call_id=answered[0]),
        ToolMessage("sun", tool_call_id=answered[1]),
    ]


def test_ids_and_metadata_of_messages_do_not_count():
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    other = exchange("zy", "zy", id="reply", usage_metadata=usage, response_metadata={"model_name": "m"})
    assert key_of(exchange("ab", "ab")) == key_of(other)


def test_which_result_answers_which_call_counts():
    assert key_of(exchange("ab", "ab")) != key_of(exchange("ab", "ba"))


def test_calls_are_numbered_across_fields_whatever_their_order():
    def state(ids, answered):
        messages = exchange(ids, answered)
        return {"asked": messages[:2], "results": messages[2:]}

    key = cache_key()
    assert key(state("ab", "ab")) == key(dict(reversed(state("xy", "xy").items()))) != key(state("ab", "ba"))


def test_sharing_and_memory_layout_do_not_count():
    part = ["x" * 2000, {"a": [1]}]
    assert key_of([part, part]) == key_of([["x" * 2000, {"a": [1]}], ["x" * 2000, {"a": [1]}]])
    grid = np.arange(12).reshape(3, 4)
    assert key_of(grid[:, ::2]) == key_of(np.asfortranarray(grid[:, ::2]))


def test_a_cached_property_does_not_change_the_key():
    @dataclass
    class Order:
        prices: list

        @cached_property
        def total(self):
            return sum(self.prices)

    order = Order([1, 2])
    before = key_of(order)
    assert order.total == 3
    assert key_of(order) == before


def test_two_classes_of_one_name_differ():
    def make():
        @dataclass
        class Local:
            x: int

        return Local(1)

    assert key_of(make()) != key_of(make())


class PydanticState(BaseModel):
    question: object
    bounded_example: dict = {}


@dataclass(frozen=True)
class DataclassState:
    question: object
    bounded_example: dict = field(default_factory=dict)


states = pytest.mark.parametrize("state", [dict, PydanticState, DataclassState])


@states
@pytest.mark.parametrize("fields", [(), ("question",)])
def test_the_librarys_own_keys_do_not_count(state, fields):
    key = cache_key(*fields)
    spent = state(question="a", bounded_example={"tokens": 1})
    assert key(state(question="a")) == key(spent) != key(state(question="b"))
    assert spent == state(question="a", bounded_example={"tokens": 1})


def test_only_the_named_fields_count_and_in_any_order():
    key = cache_key("a", "b")
    assert key({"a": 1, "b": 2, "c": threading.Lock()}) == cache_key("b", "a")({"a": 1, "b": 2})
    assert key({"a": 1, "b": 2}) != key({"a": 2, "b": 1})


def test_the_version_counts():
    versions = [None, 1, "1", 2, {"prompt": "Be brief."}]
    assert len({cache_key("a", version=version)({"a": 1}) for version in versions * 2}) == len(versions)


@states
def test_a_missing_field_is_named(state):
    with pytest.raises(BoundedError, match="'qestion'"):
        cache_key("qestion")(state(question="a"))


def cyclic():
    value = ["secret"]
    value.append({"again": value})
    return value


def nested(depth, wrap=lambda inner: [inner]):
    value = "secret"
    for _ in range(depth):
        value = wrap(value)
    return value


@states
@pytest.mark.parametrize("fields", [(), ("question",)])
@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: {"secret": threading.Lock()}, "of type lock"),
        (lambda: [object()], "of type object"),
        (lambda: len, "cannot be encoded"),
        (lambda: iter(["secret"]), "cannot be encoded"),
        (cyclic, "cycle"),
        (lambda: nested(5000), "100 levels"),
        (lambda: nested(200, lambda inner: ToolMessage("", tool_call_id="a", artifact=inner)), "100 levels"),
        (lambda: nested(200, lambda inner: Model(x=inner)), "100 levels"),
    ],
)
def test_what_cannot_be_encoded_is_named_without_its_content(state, fields, make, why):
    with pytest.raises(BoundedError, match=f"'question'.*{why}") as caught:
        cache_key(*fields)(state(question=make()))
    assert "secret" not in str(caught.value)


def test_nesting_up_to_the_limit_is_taken():
    assert key_of(nested(100)) != key_of(nested(99))


def test_shared_parts_are_visited_once():
    def doubled(depth):
        return nested(depth, lambda inner: [inner, inner])

    assert key_of(doubled(80)) == key_of(doubled(80)) != key_of(doubled(79))


@pytest.mark.parametrize(
    ("make", "error", "fix"),
    [
        (lambda: cache_key(["a", "b"]), TypeError, "field names"),
        (lambda: cache_key(""), ValueError, "empty"),
        (lambda: cache_key("bounded_example"), ValueError, "leave out"),
        (lambda: cache_key("a", version=object()), TypeError, "version"),
    ],
)
def test_bad_arguments(make, error, fix):
    with pytest.raises(error, match=fix):
        make()


def test_numpy_and_cachetools_are_not_imported_for_a_key():
    code = (
        "import sys, langgraph.graph; before = set(sys.modules); import langgraph_bounded; "
        "langgraph_bounded.cache_key()({'a': {1.5}}); print(*set(sys.modules) - before)"
    )
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "langgraph_bounded" in imported.split()
    assert not {"numpy", "cachetools", "redis"} & set(imported.split())
