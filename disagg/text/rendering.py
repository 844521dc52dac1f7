"""Renders chats in a sandbox. A template is a program, and a client chooses its input."""

import contextlib
import functools
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jinja2

from disagg.errors import InvalidRequestError
from disagg.sandbox.forks import pack
from disagg.sandbox.inside import unmetered
from disagg.sandbox.lanes import Sandbox
from disagg.text.template import ChatTemplate, Message


class Rendered(NamedTuple):
    text: str
    generation_prompt: str  # the end of the text, which the template may write otherwise in the next turn


class Renderer:
    """Any thread may call it. `templates` are compiled as the sandbox starts, others when first used."""

    def __init__(self, templates: Iterable[ChatTemplate]) -> None:
        self.sandbox = Sandbox(functools.partial(_Templates, [each.source for each in templates]))

    def render(
        self, template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> Future[Rendered]:
        """Return the chat's prompt. Cancelling the future ends the work."""
        pickled = pack((template.source, messages, {**template.defaults, **variables}))
        return self.sandbox.call(pickled, "the chat template cannot render this chat", "messages")


class _Templates:
    """The sandbox's service."""

    def __init__(self, sources: list[str]) -> None:
        self._compiled = functools.lru_cache(16)(self._compile)
        for source in sources:
            self._compiled(source)

    @staticmethod
    def _compile(source: str) -> ChatTemplate:
        template = ChatTemplate(source, {})
        with unmetered(), contextlib.suppress(jinja2.TemplateError):  # rendering reports it
            _ = template.compiled
        return template

    def __call__(self, pickled: bytes) -> Rendered:
        source, messages, variables = pickle.loads(pickled)
        return render_turn(self._compiled(source), messages, variables)


def render_turn(template: ChatTemplate, messages: list[Message], variables: dict[str, Any]) -> Rendered:
    """Render a chat, and again without its generation prompt, to learn where that begins."""
    try:
        text = template.render(messages, variables)
    except InvalidRequestError:
        if all(message["role"] != "system" for message in messages[1:]):
            raise
        text = template.render(messages := _with_one_system_message(messages), variables)
    history, bare = text, variables | {"add_generation_prompt": False, "continue_final_message": False}
    with contextlib.suppress(InvalidRequestError):  # a template need not take a part of the chat
        history = template.render(messages[:-1] if variables["continue_final_message"] else messages, bare)
    shared = history if text.startswith(history) else os.path.commonprefix([text, history])  # noqa: RUF071
    return Rendered(text, text[len(shared) :])


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """For a template that takes only one, at the start."""
    system = "\n\n".join(message["content"] for message in messages if message["role"] == "system")
    return [{"role": "system", "content": system}, *(each for each in messages if each["role"] != "system")]
