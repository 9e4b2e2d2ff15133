"""Guarded writes keep their types. mypy checks this file, and reports an ignore that is not needed."""

from typing import assert_type

from langchain_core.tools import BaseTool, tool

from langgraph_bounded import WriteRecord, idempotent, open_ledger

ledger = open_ledger("memory://")
once = idempotent("refund", ledger=ledger, key="order_id", scope="global")


@once
def refund(order_id: str) -> int:
    return 1


class Payments:
    @once
    async def refund(self, order_id: str) -> bytes:
        return b""


async def use() -> None:
    assert_type(refund("A1"), int)
    assert_type(await Payments().refund(order_id="A1"), bytes)
    assert_type(once(tool(refund)), BaseTool)
    assert_type(ledger.unknown(), list[WriteRecord])
    refund(1)  # type: ignore[arg-type]
    idempotent("refund", ledger=ledger, key="order_id", scope="user")  # type: ignore[arg-type]
    idempotent("refund", ledger=ledger, key="order_id", scope="global", not_applied=(KeyError, OSError))
