"""Values that all differ from each other."""

import json
import re
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag, IntEnum, StrEnum
from fractions import Fraction
from ipaddress import ip_address
from pathlib import PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from uuid import UUID
from zoneinfo import ZoneInfo

import attrs
import numpy as np
from langchain_core.documents import Document
from langchain_core.messages import AIMessage, ChatMessage, HumanMessage, RemoveMessage, ToolMessage
from langgraph.types import Send
from pydantic import AnyUrl, BaseModel, PrivateAttr, SecretStr

from langgraph_bounded import cache_key

Pair = namedtuple("Pair", "x y")
OtherPair = namedtuple("OtherPair", "x y")


@dataclass
class Point:
    x: object
    y: object = None


@dataclass(slots=True, frozen=True)
class Slotted:
    x: object


@attrs.define
class Attributed:
    x: object


class Model(BaseModel, extra="allow"):
    x: object = None
    _hidden: int = PrivateAttr(0)


class Colour(Enum):
    RED = 1
    BLUE = 2


class Level(IntEnum):
    ONE = 1


class Digit(StrEnum):
    ONE = "1"


class Access(Flag):
    READ = 1
    WRITE = 2


class Text(str): ...


def with_private(value):
    model = Model(x=1)
    model._hidden = value
    return model


def calling(name="search", **args):
    return AIMessage("", tool_calls=[{"name": name, "args": args, "id": "call"}])


def distinct_values():
    """New objects on each call."""
    noon = datetime(2026, 3, 1, 12)
    image = {"type": "image", "url": "https://example.com/a.png"}
    # fmt: off
    return [
        None, 0, 1, -1, 1.0, 0.0, -0.0, True, False, "1", "", "None", b"1", b"", bytearray(b"1"), 1 + 0j,
        float("nan"), float("inf"), 2**63, 2**64, 2**64 + 1, -(2**64), 10**5000, 10**5000 + 1, float(2**64),
        "\u00e9", "e\u0301", "\ud800", "\ud801", " 1", "x" * 5000, "x" * 5000 + "y", b"x" * 5000, Text("1"),
        [], (), {}, set(), frozenset(), [[]], [None], [1], [True], [1.0], (1,), {1}, {True}, frozenset({1}),
        [1, 2], [2, 1], [[1], 2], [1, [2]], ["ab", "c"], ["a", "bc"], deque([1]), range(1), ["list"],
        {"red", "green", "blue", 1, None}, {("a", "b"), frozenset("abc")},
        {1: "a"}, {"1": "a"}, {True: "a"}, {1.0: "a"}, {None: "a"}, {(1,): "a"}, {b"1": "a"},
        {1: "a", "1": "b"},
        {"a": 1}, {"a": True}, {"a": 1.0}, {"a": 2**70}, {"a": None}, {"a": [1]}, {"a": (1,)}, [("a", 1)],
        {"a": 1, "b": 2}, {"a": 2, "b": 1}, OrderedDict(a=1, b=2), OrderedDict(b=2, a=1),
        {"id": 1}, {"id": 2}, {"bounded_by": 1}, {"bounded_by": 2},
        Decimal(1), Decimal("1.0"), Decimal("NaN"), Fraction(1), Fraction(1, 2),
        noon, noon.replace(tzinfo=UTC), noon.replace(tzinfo=ZoneInfo("Europe/London")), noon.replace(fold=1),
        date(2026, 3, 1), "2026-03-01", time(12), timedelta(1), timedelta(seconds=1),
        UUID(int=1), UUID(int=2), str(UUID(int=1)), PurePosixPath("a"), PureWindowsPath("a"),
        PurePosixPath("b"),
        ip_address("10.0.0.1"), ip_address("10.0.0.2"), re.compile("a"), re.compile("a", re.I),
        Colour.RED, Colour.BLUE, Level.ONE, Digit.ONE, Access.READ, Access.READ | Access.WRITE, Colour, Level,
        Pair(1, 2), Pair(2, 1), OtherPair(1, 2), (1, 2), Point(1), Point(True), Point(1, 2), {"x": 1, "y": 2},
        Slotted(1), Slotted(2), Attributed(1), Attributed(2), SimpleNamespace(x=1), SimpleNamespace(x=2),
        Model(x=1), Model(x=1.0), Model(x=1, more=1), with_private(1), Model(x=Point(1)),
        SecretStr("a"), SecretStr("b"), AnyUrl("https://a.example"), AnyUrl("https://b.example"),
        Send("a", 1), Send("a", 2), Send("b", 1),
        Document("a"), Document("b"), Document("a", id="1"), Document("a", metadata={"page": 1}),
        np.zeros(4), np.zeros((2, 2)), np.zeros(4, "int64"), np.zeros(4, ">f8"), np.arange(4).reshape(2, 2),
        np.arange(4).reshape(2, 2).T, np.array(1.0), np.float64(1), np.float32(1), np.int64(1),
        np.bool_(True),
        np.array([[1], "a"], object), np.array([[2], "a"], object), np.ma.array([1, 2], mask=[0, 1]),
        np.ma.array([1, 2], mask=[1, 0]), np.array(["a" * 40], "T"), np.array(["b" * 40], "T"),
        np.datetime64(1, "s"), np.datetime64(1, "ms"), np.zeros(5000), np.eye(1, 5000, 2500)[0],
        HumanMessage("a"), HumanMessage("b"), HumanMessage("a", name="ann"), AIMessage("a"),
        [HumanMessage("a")],
        ChatMessage("a", role="x"), ChatMessage("a", role="y"), HumanMessage(["a"]),
        HumanMessage("a", more=1),
        HumanMessage([{"type": "text", "text": "a"}]), HumanMessage([image]), HumanMessage("\ud800"),
        HumanMessage([image | {"url": "https://example.com/b.png"}]), [HumanMessage("a"), 1],
        HumanMessage([{"type": "file", "id": "one"}]), HumanMessage([{"type": "file", "id": "two"}]),
        AIMessage("a", additional_kwargs={"refusal": "no"}), RemoveMessage("1"), RemoveMessage("2"),
        calling(), calling("other"), calling(id=1), calling(id=True), calling(id="a"), calling(id="b"),
        AIMessage("", invalid_tool_calls=[{"name": "search", "args": "{", "id": "call", "error": None}]),
        ToolMessage("a", tool_call_id="call"), ToolMessage("a", tool_call_id="call", status="error"),
        ToolMessage("a", tool_call_id="call", artifact=1), ToolMessage("a", tool_call_id="call", artifact=2),
    ]
    # fmt: on


def keys():
    key = cache_key("value")
    return [key({"value": value}) for value in distinct_values()]


def print_keys():
    print(json.dumps(keys()))
