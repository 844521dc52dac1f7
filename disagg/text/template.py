"""Chat templates, rendered in the Jinja dialect that transformers gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from disagg.errors import InvalidRequestError

Message = Mapping[str, Any]

_END = "\ue000end of the message\ue000"  # private-use characters, which no template trims


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self._source = source
        self._defaults = {"tools": None, "documents": None, **special_tokens}

    @cached_property
    def _template(self) -> jinja2.Template:
        # A template is code from the model's author, hence the sandbox.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_refuse, strftime_now=lambda to: datetime.now().strftime(to)
        )
        return environment.from_string(self._source)

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """With the variable `continue_final_message`, the text stops where the last message's does."""
        chat = [{key: value for key, value in message.items() if value is not None} for message in messages]
        continued = variables.get("continue_final_message")
        try:
            if continued:
                chat[-1]["content"] += _END
            text = self._template.render({**self._defaults, **variables, "messages": chat})
        except Exception as error:  # a template can raise anything that Python can
            raise InvalidRequestError(f"the chat template failed: {error}", "messages") from error
        if continued and _END not in text:
            raise InvalidRequestError("the chat template drops the last message", "continue_final_message")
        return text[: text.rindex(_END)] if continued else text


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
