"""The last check of a finished answer or call, in case a grammar let a wrong one through."""

import pickle
from collections.abc import Callable, Iterator
from typing import NamedTuple

from disagg.text.answer import AnswerForm, InputGrammar
from disagg.text.parsers.loose_json import strict_json
from disagg.text.parsers.parts import Answer, Part
from disagg.text.schema.document import Document, Schema, TooComplexError
from disagg.text.schema.validation import Validator

QUICK_STEPS, MAX_STEPS = 4_000, 2_000_000  # a step takes about a microsecond


class Claim(NamedTuple):
    """A claim that `text` is JSON which satisfies a schema, or that it matches a grammar.

    `rule` is the schema or the grammar. `subject` names the text in an error message.
    """

    subject: str
    text: str
    rule: Schema | InputGrammar


class Claims:
    """Follows one sample, and yields what must be checked before its client is told of a success."""

    def __init__(self, form: AnswerForm, schema: Schema | None) -> None:
        self._form, self._schema, self._answer = form, schema, Answer()

    def of_calls(self, parts: list[Part]) -> Iterator[Claim]:
        """Takes the next parts, and yields a claim for each finished call that is strict or has a grammar."""
        for part in parts:
            if part.kind != "reasoning":
                self._answer.add([part])
            if part.kind == "end":
                call = self._answer.calls[-1]
                tool = self._form.tools.get(call.name)
                if tool and tool.grammar:
                    yield Claim(f"the input of {call.name}", call.arguments, tool.grammar)
                elif tool and tool.strict and not call.custom:
                    yield Claim(f"the call of {call.name}", call.arguments, tool.parameters)

    def at_stop(self, end_token: str) -> Iterator[Claim]:
        """Yields the claim that the finished answer satisfies its schema, if it has one and no calls.

        `end_token` is the text of the last token, which a client may have asked to keep. It is not checked.
        """
        if self._schema is not None and not (self._answer.begun or self._form.must_call):
            yield Claim("the answer", self._answer.content.removesuffix(end_token), self._schema)


def objection(claim: Claim, steps: int = MAX_STEPS) -> str | None:
    """Returns why the claim is false, or None. Raises TooComplexError if `steps` do not decide it."""
    if isinstance(claim.rule, InputGrammar):
        if steps < MAX_STEPS:
            raise TooComplexError("only a sandbox may compile a client's grammar")
        from disagg.text.grammar.inputs.check import matches  # only the sandbox needs llguidance

        return None if matches(claim.rule, claim.text) else f"{claim.subject} breaks the tool's grammar"
    document = Document(claim.rule, True, steps)
    document.spend(len(claim.text) // 50)
    try:
        value = strict_json(claim.text)
    except ValueError:
        return f"{claim.subject} is not complete JSON"
    try:
        keyword = Validator(document).fault([claim.rule], value)
    except RecursionError:
        raise TooComplexError(f"{claim.subject} is nested too deeply to be checked") from None
    return keyword and f"{claim.subject} breaks the keyword {keyword} of its schema"


def load_service() -> Callable[[bytes], str | None]:
    """Returns `objection` as a sandbox's service, which takes a pickled claim."""
    objection(Claim("", "a", InputGrammar("regex", "[a]")))  # loads llguidance before any job is timed
    return lambda pickled: objection(pickle.loads(pickled))
