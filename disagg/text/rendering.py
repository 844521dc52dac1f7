"""Renders chats in a sandbox. A template is a program, and a client chooses its input."""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jinja2

from disagg.errors import InvalidRequestError
from disagg.sandbox.forks import pack
from disagg.sandbox.inside import unmetered
from disagg.sandbox.lanes import Sandbox
from disagg.text.marks import shared_length, text_marks
from disagg.text.pictured_template import Markup, PicturedTemplate
from disagg.text.template import ChatTemplate, Message


class Rendered(NamedTuple):
    """A chat's prompt as text, and its marks."""

    text: str
    marks: list[int]  # offsets in the text, as in `marks.py`; the last starts the generation prompt
    # Maps a placeholder's index among those in the text to the number of the picture that it stands for. A
    # placeholder that a client's text spelled is left out.
    pictures: Mapping[int, int] | None = None


class Renderer:
    """Renders chats with their templates in a sandbox. Any thread may call it.

    The given `templates` are compiled as the sandbox starts, and any other when it is first used.

    Finding a chat's marks takes one more rendering, which is done only while `wants_marks` returns True.
    """

    def __init__(self, templates: Iterable[ChatTemplate], wants_marks: Callable[[], bool]) -> None:
        self._wants_marks = wants_marks
        self.sandbox = Sandbox(functools.partial(_Templates, [each.source for each in templates]))

    def render(
        self,
        template: ChatTemplate,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        markup: Markup | None = None,
    ) -> Future[Rendered]:
        """Returns a future for the chat's prompt. Cancelling the future ends the work."""
        variables = {**template.defaults, **variables}
        pickled = pack((template.source, markup, messages, variables, self._wants_marks()))
        return self.sandbox.call(pickled, "the chat template cannot render this chat", "messages")


class _Templates:
    """The service of the renderer's sandbox: it compiles and caches templates, and renders chats."""

    def __init__(self, sources: list[str]) -> None:
        self._compiled = functools.lru_cache(16)(self._compile)
        for source in sources:
            self._compiled(source, None)

    @staticmethod
    def _compile(source: str, markup: Markup | None) -> ChatTemplate:
        template = PicturedTemplate(source, markup) if markup else ChatTemplate(source, {})
        with unmetered(), contextlib.suppress(jinja2.TemplateError):  # `render` reports the error
            _ = template.compiled
        return template

    def __call__(self, pickled: bytes) -> Rendered:
        source, markup, messages, variables, marked = pickle.loads(pickled)
        return render_turn(self._compiled(source, markup), messages, variables, marked=marked)


def render_turn(
    template: ChatTemplate, messages: list[Message], variables: dict[str, Any], *, marked: bool
) -> Rendered:
    """Renders a chat, and finds where its generation prompt begins by rendering it again without one.

    With `marked`, it finds the chat's other marks too.
    """
    text = template.render(messages, variables)
    history, bare = text, variables | {"add_generation_prompt": False, "continue_final_message": False}
    with contextlib.suppress(InvalidRequestError):  # a template may refuse a partial chat
        history = template.render(messages[:-1] if variables["continue_final_message"] else messages, bare)
    end = shared_length(text, history)
    marks = text_marks(text, template, messages, bare) if marked else []
    pictures = None
    if isinstance(template, PicturedTemplate):
        text, pictures = template.filled(text, messages, variables)
    return Rendered(text, [*(at for at in marks if 0 < at < end), end], pictures)
