"""Fits a chat's system messages to a template that takes only one, at the start.

Agents send a reminder as a system message after each tool result. Moving those to the start would change the
prompt's beginning in every turn, and no cache would hit. So a late one keeps its place, in another role.
"""

from collections.abc import Sequence
from typing import Any

from disagg.text.marks import MARKS
from disagg.text.template import ChatTemplate, Message

_BETWEEN = "\n\n"


def fit_system_messages(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """Returns the chat, rewritten so that the template shows every system message in its place.

    A late system message joins the user's message or the tool result before it. As a user's message of its
    own it would end a tool loop, whose reasoning a template then drops. After an assistant's message it
    begins the user's next message.
    """
    groups: list[list[Message]] = []  # each group becomes one message
    leading = True
    began_question = False  # whether the last group began with a system message that became the user's
    for message in messages:
        role, last = message["role"], groups[-1][0]["role"] if groups else None
        leading &= role == "system"
        if role != "system":
            joins, began_question = began_question and role == "user", False
        elif not groups or (template.takes_several_systems if leading else template.takes_late_systems):
            joins = False
        elif not (joins := last != "assistant"):
            message, began_question = {**message, "role": "user"}, True
        if not joins:
            groups.append([])
        groups[-1].append(message)
    return [joined(group) if len(group) > 1 else group[0] for group in groups]


def joined(messages: Sequence[Message]) -> dict[str, Any]:
    """Returns the first message, with the contents and marks of them all."""
    marks, start = [], 0
    for message in messages:
        marks += [start + at for at in message.get(MARKS, ())]
        start += len(message["content"]) + len(_BETWEEN)
    return {**messages[0], "content": _BETWEEN.join(each["content"] for each in messages), MARKS: marks}
