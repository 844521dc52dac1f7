"""Chat templates, rendered in the Jinja dialect that transformers gives them."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from disagg.errors import DisaggError, InvalidRequestError
from disagg.text_files import read_text

Message = Mapping[str, Any]

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # the reasoning efforts, except "none"

_END = "\ue000end of the message\ue000"  # private-use characters, which no template trims
_DICT_ATTRIBUTES = frozenset(dir(dict))  # after a dot, these names take precedence over a key
_PROBE_TOOL = {"name": "probe_tool", "description": "", "parameters": {"type": "object", "properties": {}}}


def read_template(given: str) -> str:
    """Returns the source that `--chat-template` gives as text or as a path, after checking that it parses."""
    try:
        source = given if "{" in given else read_text(Path(given))
        _ = ChatTemplate(source, {}).compiled
    except jinja2.TemplateError as error:
        raise DisaggError(f"cannot read the chat template: {error}") from None
    return source


class ChatTemplate:
    """A chat template's source, compiled on first use, and probes of what the template supports."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source = source
        self.defaults = {"tools": None, "documents": None, **special_tokens}

    @cached_property
    def compiled(self) -> jinja2.Template:
        # A template is code from the model's author, so it runs in Jinja's sandboxed environment.
        environment = _Environment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_refuse, strftime_now=lambda to: datetime.now().strftime(to)
        )
        return environment.from_string(self.source)

    @cached_property
    def renders_tools(self) -> bool:
        variables = {"tools": [{"type": "function", "function": _PROBE_TOOL}], "add_generation_prompt": True}
        with contextlib.suppress(InvalidRequestError):
            return "probe_tool" in self.render([{"role": "user", "content": "Hi"}], variables)
        return False

    @cached_property
    def takes_several_systems(self) -> bool:
        """Whether the template shows each of several system messages at the start of a chat."""
        return self._shows_in_order("system", "system", "user")

    @cached_property
    def takes_late_systems(self) -> bool:
        """Whether the template shows a system message in the middle of a chat, in its place."""
        return self._shows_in_order("system", "user", "assistant", "system", "user")

    @cached_property
    def takes_only_parts(self) -> bool:
        """Whether the template shows a content only as a list of parts, as some of Idefics3's do."""

        def shows(content: object) -> bool:
            return "probe_0" in self._probe([{"role": "user", "content": content}])

        return (
            "image" in self.source and not shows("probe_0") and shows([{"type": "text", "text": "probe_0"}])
        )

    def _probe(self, chat: Sequence[Message]) -> str:
        """Renders a chat with its contents just as they are, and returns "" if the template fails."""
        variables = {"bos_token": "", "eos_token": "", "add_generation_prompt": True}
        with contextlib.suppress(Exception):  # a template can raise anything that Python can
            return self.compiled.render(variables | self.defaults, messages=chat)
        return ""

    def _as_taken(self, text: str) -> Any:
        return [{"type": "text", "text": text}] if self.takes_only_parts else text

    def _content(self, role: str, text: str) -> Any:
        """Returns a message's content in the form that the template takes."""
        return self._as_taken(text)

    @cached_property
    def _efforts(self) -> list[str]:
        return [each for each in EFFORTS if self._shows_in_order("user", reasoning_effort=each)]

    def nearest_effort(self, effort: str) -> str:
        """Returns the nearest reasoning effort that the template accepts. A tie goes to the higher."""
        wanted = EFFORTS.index(effort)
        return min(
            reversed(self._efforts), key=lambda each: abs(EFFORTS.index(each) - wanted), default=effort
        )

    def _shows_in_order(self, *roles: str, **variables: Any) -> bool:
        """Returns whether the template renders a probe chat of these roles, with every message in order."""
        chat = [{"role": role, "content": f"probe_{index}"} for index, role in enumerate(roles)]
        with contextlib.suppress(InvalidRequestError):
            text = self.render(chat, {"add_generation_prompt": True, **variables})
            places = [text.find(message["content"]) for message in chat]
            return places[0] >= 0 and places == sorted(places)
        return False

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """Returns the chat as prompt text.

        With the variable `continue_final_message`, the text stops where the last message's content does.
        """
        chat = [{key: value for key, value in message.items() if value is not None} for message in messages]
        continued = variables.get("continue_final_message")
        try:
            if continued:
                chat[-1]["content"] += _END + " "
            for message in chat:
                if isinstance(content := message.get("content"), str):
                    message["content"] = self._content(message.get("role", ""), content)
            text = self.compiled.render({**self.defaults, **variables, "messages": chat})
        except MemoryError:
            raise  # the sandbox's memory budget is spent, which is not the template's error
        except Exception as error:  # a template can raise anything that Python can
            raise InvalidRequestError(f"the chat template failed: {error!s:.1000}", "messages") from error
        if continued and _END not in text:
            raise InvalidRequestError("the chat template drops the last message", "continue_final_message")
        if not continued:
            return text
        kept, _, after = text.rpartition(_END)
        return kept if after.startswith(" ") else kept.rstrip()  # as the template would have trimmed it


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandboxed environment, with shortcuts for the lookups that need none of its checks.

    Some templates, such as Gemma 4's, scan the chat once for each message. The checks would then take most of
    a long chat's time.
    """

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) in (Namespace, LoopContext) and not attribute.startswith(
            "_"
        ):  # the template's own values
            try:
                return getattr(obj, attribute)
            except AttributeError:
                pass
        elif type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        return super().getattr(obj, attribute)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Implements `tojson` as transformers does. Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
