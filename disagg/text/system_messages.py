"""Fits a chat's system messages to a template that takes only one, at the start.

Agents send a reminder as a system message after each tool result. Moving those to the start would change the
prompt's beginning in every turn, and no cache would hit. So a late one keeps its place, in another role.
"""

from disagg.text.marks import MARKS
from disagg.text.template import ChatTemplate, Message


def fit_system_messages(messages: list[Message], template: ChatTemplate) -> list[Message]:
    """Returns a chat whose every system message the template shows, and shows in its place.

    A late one joins the user's message or the tool result before it. As a user's message of its own it would
    end a tool loop, whose reasoning a template then drops. After an answer it begins the user's next message.
    """
    fitted: list[Message] = []
    leading = True
    began_question = False  # whether the last fitted message was a system message that became the user's
    for message in messages:
        role, last = message["role"], fitted[-1]["role"] if fitted else None
        leading &= role == "system"
        if role != "system":
            joins, began_question = began_question and role == "user", False
        elif not fitted or (template.takes_several_systems if leading else template.takes_late_systems):
            joins = False
        elif not (joins := last != "assistant"):
            message, began_question = {**message, "role": "user"}, True
        fitted.append(_joined(fitted.pop(), message) if joins else message)
    return fitted


def _joined(first: Message, second: Message) -> Message:
    head = first["content"] + "\n\n"
    marks = [*first.get(MARKS, ()), *(len(head) + at for at in second.get(MARKS, ()))]
    return {**first, "content": head + second["content"], MARKS: marks}
