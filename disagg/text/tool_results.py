"""Puts the results of a turn's tool calls in the order of the calls.

Most templates show no ids, so a model pairs each result with the call in the same position. But a client that
runs its tools concurrently may send the results in the order in which they finished.
"""

import itertools

from disagg.text.template import Message


def order_results(messages: list[Message]) -> list[Message]:
    """Returns the chat with each turn's results in the order of its calls, and before any system message.

    Results keep their order if one of them names no call of the turn.
    """
    ordered: list[Message] = []
    for _, group in itertools.groupby(messages, lambda each: each["role"] in ("tool", "system")):
        run = list(group)
        if ordered and run[0]["role"] in ("tool", "system") and (calls := ordered[-1].get("tool_calls")):
            results = [each for each in run if each["role"] == "tool"]
            positions = {str(call.get("id")): position for position, call in enumerate(calls)}
            if all(str(each.get("tool_call_id")) in positions for each in results):
                results.sort(key=lambda each: positions[str(each.get("tool_call_id"))])
            run = results + [each for each in run if each["role"] == "system"]
        ordered += run
    return ordered
