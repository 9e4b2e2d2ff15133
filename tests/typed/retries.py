"""Retried functions keep their types. mypy checks this file, and reports an ignore that is not needed."""

from typing import assert_type

from langgraph_bounded import retrying


@retrying(max_attempts=2)
def double(number: int) -> int:
    return 2 * number


@retrying
async def name(*, upper: bool) -> str:
    return "a"


async def use() -> None:
    assert_type(double(1), int)
    assert_type(await name(upper=True), str)
    double("1")  # type: ignore[arg-type]
    await name()  # type: ignore[call-arg]
    assert_type(retrying(double, max_attempts=4)(1), int)
    retrying(double, max_attempts="4")  # type: ignore[call-overload]
