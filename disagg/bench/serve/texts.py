"""The prompts of the real-text workloads, on which drafts have a realistic acceptance rate."""

OPEN = [
    "Why do some trees lose their leaves in autumn, while others keep them?",
    "How does a refrigerator keep food cold?",
    "What should I think about before I adopt a dog?",
    "Explain the difference between a process and a thread to a new programmer.",
]

_CODE = """\
def summarize(orders, tax_rate):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        amount = order["price"] * order["quantity"]
        totals[order["customer"]] = totals.get(order["customer"], 0) + amount
    lines = []
    for customer, amount in sorted(totals.items()):
        lines.append(f"{customer}: {amount * (1 + tax_rate):.2f}")
    return lines"""

_PROSE = """\
The library on Mill Street opens at nine on Tuesday and closes at six. Members may borrow up to eight books \
for three weeks, and can renew them twice unless another reader is waiting. The reading room on the second \
floor has twelve desks, free water and a view of the river. On Tuesday evenings a volunteer helps children \
with their homework, and once a month a local author reads from a new book. Late returns cost nothing, but \
a lost book must be replaced."""

_RECORDS = """\
[
  {"item": "hammer", "shelf": "A3", "count": 14, "supplier": "north", "fragile": false},
  {"item": "lantern", "shelf": "C1", "count": 6, "supplier": "harbor", "fragile": true},
  {"item": "ladder", "shelf": "D7", "count": 3, "supplier": "north", "fragile": false},
  {"item": "kettle", "shelf": "B2", "count": 21, "supplier": "valley", "fragile": false}
]"""

EDIT = [
    f"```python\n{_CODE}\n```\n\nRewrite this code with the variable `totals` renamed to `sums`.",
    f"{_PROSE}\n\nRepeat this text, with every Tuesday changed to Thursday.",
    f"```json\n{_RECORDS}\n```\n\nRepeat this JSON, with the supplier north changed to south.",
]
