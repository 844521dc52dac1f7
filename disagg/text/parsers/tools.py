"""What the parsers of a request's samples need to know of its tools."""

import contextlib
import json
from collections.abc import Iterator

from disagg.text.parsers.parts import ToolCall
from disagg.text.schema.document import Document, Schema, TooComplexError
from disagg.text.schema.parameters import Parameters, ValueType
from disagg.text.schema.validation import Validator

_QUESTION_STEPS, _REQUEST_STEPS = 20_000, 200_000  # a step takes about a microsecond of the event loop


class ToolSchemas:
    """Answers questions about the tools' schemas. A request's samples share its cache and its budget."""

    def __init__(self, schemas: dict[str, Schema]) -> None:
        self._documents = {name: Document(schema, False, 0) for name, schema in schemas.items()}
        self._steps = _REQUEST_STEPS
        self._types: dict[tuple[str, str], tuple[ValueType, bool]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._documents

    def parameter(self, tool: str, key: str) -> tuple[ValueType, bool]:
        """Returns a parameter's type, and whether it may be null. A too complex schema gives any type."""
        if (tool, key) not in self._types:
            self._types[tool, key] = ValueType(frozenset(), False), False
            with self._reading(tool) as document:
                kind = (parameters := Parameters(document)).type(key)
                self._types[tool, key] = kind, kind.is_text and parameters.nullable(kind)
        return self._types[tool, key]

    def declares(self, tool: str, key: str) -> bool:
        """Returns whether the tool's schema names this parameter, or is too complex to tell."""
        with self._reading(tool) as document:
            return any(key in node.get("properties", ()) for node in Parameters(document).nodes)
        return True

    def allow(self, call: ToolCall) -> bool:
        """Returns whether the call is known to name a tool and to satisfy that tool's schema."""
        valid = False
        with self._reading(call.name) as document:
            valid = not Validator(document).fault([document.root], json.loads(call.arguments))
        return valid and call.name in self

    @contextlib.contextmanager
    def _reading(self, tool: str) -> Iterator[Document]:
        """Gives the tool's schema for one question, and exits the `with` block if the steps run out."""
        document = self._documents.get(tool) or Document({}, False, 0)
        document.steps = granted = min(_QUESTION_STEPS, self._steps)
        try:
            with contextlib.suppress(TooComplexError, RecursionError):
                yield document
        finally:
            self._steps -= granted - document.steps
