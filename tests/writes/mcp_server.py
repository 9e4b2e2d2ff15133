"""A real MCP server over stdio. Each refund is a line in the file that its argument names."""

import json
import sys
from typing import Literal

from mcp.server.fastmcp import FastMCP
from pydantic import BaseModel

server = FastMCP("shop", log_level="CRITICAL")


class Account(BaseModel):
    iban: str
    country: str = "NO"


@server.tool()
def refund(order_id: str, amount: float, currency: Literal["EUR", "USD"] = "EUR", to: Account | None = None) -> str:
    """Refund an order."""
    if amount > 100:
        raise ValueError("Refused: a refund over 100 needs a manager.")
    with open(sys.argv[1], "a") as payments:
        print(json.dumps([order_id, amount, currency]), file=payments)
    if amount == 13:
        raise ValueError("The receipt printer has jammed.")
    return f"Refunded {amount} {currency}."


if __name__ == "__main__":
    server.run()
