"""Describes how to parse a chat's answer (`AnswerForm`), and parses it (`AnswerStream`)."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from disagg.protocol.sampling_params import FinishReason, SamplingParams, StructuredOutputsParams
from disagg.text.formats import marker_ids
from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.custom_input import CustomInput
from disagg.text.parsers.parts import Callee, Part
from disagg.text.parsers.reader import Reader, Reading, Sink
from disagg.text.parsers.reasoning import THINK, ReasoningFormat, Thinking
from disagg.text.parsers.tools import ToolSchemas
from disagg.text.schema.document import Schema
from disagg.text.stream import TextStream
from disagg.text.tokenizer import Tokenizer


def schema_of(wanted: StructuredOutputsParams | None) -> Schema | None:
    """Returns the JSON Schema of a structured answer, or None if the answer need not be JSON."""
    if wanted and wanted.json_object:
        return {"type": "object"}
    return wanted.json if wanted and isinstance(wanted.json, dict) else None


class InputGrammar(NamedTuple):
    """The grammar that a custom tool's input must match."""

    syntax: Literal["lark", "regex"]
    definition: str


class Tool(NamedTuple):
    """A tool that the model may call, as the parsers and the grammars need it."""

    parameters: Schema
    strict: bool
    callee: Callee | None = None
    grammar: InputGrammar | None = None
    loose: bool = False  # the tool's schema cannot be compiled, so the grammar allows any arguments


@dataclass(frozen=True)
class AnswerForm:
    """What a chat's answer may hold (reasoning and tool calls), and how it is parsed."""

    thinking: Thinking = "none"
    split_reasoning: bool = False  # if False, the reasoning stays in the content
    parser: type[CallParser] | None = None
    tools: dict[str, Tool] = field(default_factory=dict)  # the tools that may be called
    must_call: bool = False
    only_these: bool = False  # calls are limited to `tools`, although the prompt shows other tools too
    parallel: bool = True
    reasoning: ReasoningFormat = THINK

    @functools.cached_property
    def schemas(self) -> ToolSchemas:
        return ToolSchemas({name: tool.parameters for name, tool in self.tools.items()})

    @property
    def constrains_calls(self) -> bool:
        """Whether the calls need a grammar even if the answer is not structured."""
        return self.must_call or self.only_these or any(tool.strict for tool in self.tools.values())

    @property
    def lenient_tools(self) -> list[str]:
        """The names of the tools that are not strict."""
        return [name for name, tool in self.tools.items() if not tool.strict]

    def loosened(self, names: Iterable[str]) -> "AnswerForm":
        """Returns this form with a grammar that allows any arguments for these tools."""
        loose = dict.fromkeys(names, Tool({}, strict=False, loose=True))
        return dataclasses.replace(self, tools=self.tools | loose)

    @property
    def plain(self) -> bool:
        """Whether the answer needs no parser: it has no calls, and no reasoning to split off or to mark."""
        reads_reasoning = self.split_reasoning or self.reasoning.special
        return not (self.parser or (reads_reasoning and self.thinking != "none"))


class AnswerStream(TextStream):
    """A `TextStream` that splits a chat's answer into reasoning, content and tool calls.

    `push` returns the new content, and leaves all the newly certain parts in `parts`. Stop strings do not
    count in the reasoning.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams, form: AnswerForm
    ) -> None:
        super().__init__(tokenizer, prompt, params)
        self._skipped = self._skipped - marker_ids(tokenizer)
        self._max_calls, self._calls = math.inf if form.parallel else 1, 0
        self._tools = form.tools
        self._input: CustomInput | None = None  # set while a custom tool's call is being read
        self._thoughts, self._answer = Reader(), Reader()
        self._thinking: Reading[None] | None = None
        schemas, structured = form.schemas, bool(params.structured_outputs)
        exact = structured or form.constrains_calls
        early_calls = form.parser(self._thoughts, schemas, exact, lambda _: None) if form.parser else None
        if form.thinking != "none" and form.split_reasoning:
            self._thinking = form.reasoning.read(
                self._thoughts, form.thinking, self._sink("reasoning"), early_calls
            )
        elif form.thinking != "none":
            self._thinking = form.reasoning.pass_on(
                self._thoughts, form.thinking, self._sink("content"), early_calls
            )
        self._answering = form.reasoning.read_rest(self._answer, self._emit, structured)
        if form.parser:
            emit = self._emit_call if form.must_call else self._emit
            self._answering = form.parser(self._answer, schemas, exact, emit).read_answer(structured)

    def _emit_call(self, part: Part) -> None:
        """Emits a part unless it is content. In an answer that must be calls, that is a cut-off call."""
        if part.kind != "content":
            self._emit(part)

    def _sink(self, kind: Literal["reasoning", "content"]) -> Sink:
        return lambda text: self._emit(Part(kind, text))

    def _emit(self, part: Part) -> None:
        if part.kind == "call":
            self._calls += 1
            callee = self._tools[part.text].callee if part.text in self._tools else None
            self._input = CustomInput() if callee and callee.custom else None
            part = Part("call", part.text, callee, part.label)
        elif self._input and part.kind == "arguments":
            part = Part("arguments", self._input.add(part.text))
        elif self._input and part.kind == "end":
            rest, self._input = self._input.rest(), None
            self._emit(Part("arguments", rest))
        unwanted = self._calls > self._max_calls and part.kind != "content"
        if (part.text or part.kind == "end") and not unwanted:
            self.parts.append(part)

    def _release(self, text: str, finish_reason: FinishReason | None) -> str:
        self.parts = []
        if self._thinking:
            self._thoughts.feed(text, finish_reason)
            if next(self._thinking, "over") == "over":
                self._thinking, text = None, self._thoughts.text
        if not self._thinking:
            text = super()._release(text, finish_reason)
            self._answer.feed(text, finish_reason if self.stop_string is None else "stop")
            next(self._answering, None)
        return "".join([part.text for part in self.parts if part.kind == "content"])
