"""Model-written samples of each kind of text. `benchmarks/estimates.py` counts their tokens with real tokenizers."""

# ruff: noqa: RUF001

import json

_ORDERS = [
    {"id": 48213 + 977 * n, "sku": f"KB-{n * 37 % 900}", "total": round(12.5 + n * 7.31, 2), "paid": n % 3 > 0}
    | {"placed_at": f"2026-03-{n % 28 + 1:02}T09:{n * 7 % 60:02}:00Z", "note": "Leave it at the door"}
    for n in range(20)
]

TEXTS = {
    "English": (
        "Thank you for getting in touch about your order. I looked into the delay, and it seems that the parcel was "
        "held at the sorting centre over the weekend because the label had been damaged. It has since been relabelled "
        "and should reach you by Thursday. If it has not arrived by then, reply to this message and we will either "
        "send a replacement or refund the full amount, whichever you prefer."
    ),
    "Chinese": (
        "感谢您就订单问题与我们联系。经过查询，包裹因为标签损坏，周末一直滞留在分拣中心。目前工作人员已经重新贴好标签，"
        "预计周四之前可以送达。如果届时仍未收到，请直接回复这条消息，我们会根据您的意愿重新发货或者全额退款。"
        "给您带来不便，我们深表歉意，也会继续改进物流服务，避免类似的情况再次发生。"
    ),
    "Japanese": (
        "ご注文についてお問い合わせいただき、ありがとうございます。確認したところ、ラベルが破損していたため、"
        "週末のあいだ荷物が仕分けセンターに保管されていました。すでに新しいラベルを貼り直しており、木曜日までに届く予定です。"
        "それまでに届かない場合は、このメッセージにご返信ください。ご希望に応じて再発送または全額返金いたします。"
    ),
    "code": '''def refund(order: Order, amount: float | None = None) -> Receipt:
    """Pay back an order, in whole or in part."""
    amount = order.total if amount is None else amount
    if not 0 < amount <= order.total - order.refunded:
        raise ValueError(f"Cannot refund {amount:.2f} of order {order.id}")
    for attempt in range(MAX_ATTEMPTS):
        try:
            return gateway.post("/v1/refunds", json={"charge": order.charge_id, "amount": round(amount * 100)})
        except TimeoutError:
            time.sleep(2**attempt)
    raise GatewayDown(order.id)
''',
    "JSON": json.dumps(_ORDERS),
    "compact JSON": json.dumps(_ORDERS, separators=(",", ":")),
    "indented JSON": json.dumps(_ORDERS, indent=4),
}
