"""The base of the parsers for which a call is a JSON object, with the tool's name and its arguments."""

import json
from typing import ClassVar

from disagg.text.parsers.calls import CallParser
from disagg.text.parsers.loose_json import mended, read_json
from disagg.text.parsers.reader import Reading


class JsonCalls(CallParser):
    closers: ClassVar[tuple[str, ...]] = ()  # the tags that end a call even if its last brace is missing

    def _read_series(self, *, tagged: bool) -> Reading[None]:
        reader = self._reader
        while True:
            yield from self._read_call(tagged=tagged)
            if self._exact:  # what follows a call in the reasoning is more reasoning
                return
            yield from reader.spaces()
            yield from reader.skip(";", ",", "}")
            yield from reader.spaces()
            if not reader.text.startswith("{"):
                return

    def _read_call(self, *, tagged: bool) -> Reading[None]:
        """Reads one JSON object as a call. If not `tagged`, it must name a known tool and have arguments."""
        fields, streamed = yield from self._read_object(tagged)
        name, arguments = fields.get("name"), fields.get("arguments", {} if tagged else None)
        if isinstance(arguments, str):  # the model encoded the arguments as JSON twice
            arguments = json.loads(mended(arguments))
        if not (self._is_name(name, tagged) and isinstance(arguments, dict)):
            raise ValueError("no call")
        if not streamed:
            self._begin(str(name))
        self._end("}" if streamed else json.dumps(arguments, ensure_ascii=False))

    def _is_name(self, name: object, tagged: bool) -> bool:
        return isinstance(name, str) and bool(name) and (tagged or name in self._tools)

    def _read_object(self, tagged: bool) -> Reading[tuple[dict[str, object], bool]]:
        """Reads a call's object. Returns its fields, and whether its arguments have already been emitted.

        The arguments are streamed if the name comes before them.
        """
        reader, fields, streamed = self._reader, dict[str, object](), False
        yield from self._expect("{")
        while True:
            key = yield from read_json(reader)
            key = "arguments" if key == "parameters" else key
            yield from self._expect(":")
            yield from reader.spaces()
            if not isinstance(key, str) or key in fields:
                raise ValueError("a bad key")
            streams = (
                key == "arguments" and reader.text[:1] == "{" and self._is_name(fields.get("name"), tagged)
            )
            if streams:
                self._begin(str(fields["name"]))
                streamed = True
            fields[key] = yield from read_json(reader, self._arguments if streams else None)
            yield from reader.spaces()
            if "arguments" in fields and (yield from reader.peek(*self.closers)):  # the last brace is missing
                return fields, streamed
            if (yield from self._expect(",", "}")) == "}":
                return fields, streamed
            yield from reader.spaces()
            if (yield from reader.skip("}")):
                return fields, streamed
