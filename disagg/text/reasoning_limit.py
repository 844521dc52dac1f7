"""Turns a request's `thinking_token_budget` into what a worker needs to enforce it."""

from disagg.protocol.sampling_params import ReasoningLimit, SamplingParams
from disagg.text.answer import AnswerForm
from disagg.text.formats import PARSERS, REASONING, marker_ids
from disagg.text.parsers.reasoning import THINK, ReasoningFormat
from disagg.text.tokenizer import Tokenizer


def reasoning_limit(
    params: SamplingParams, max_tokens: int, prompt: list[int], form: AnswerForm | None, tokenizer: Tokenizer
) -> ReasoningLimit | None:
    """Returns the limit for a worker to enforce, or None if the budget cannot change the answer.

    `form` is None for a prompt that is not a chat.
    """
    budget, structured = params.thinking_token_budget, bool(params.structured_outputs)
    if budget is None or budget < 0 or not tokenizer.piece(0):
        return None
    # A completion's grammar starts at its first token, so it leaves no room for reasoning.
    if form.thinking == "none" if form else structured:
        return None
    tags = form.reasoning if form else THINK
    spent = None if form and form.thinking == "optional" else _reasoning_in(prompt, tokenizer, tags)
    left = max(0, budget - (spent or 0))
    if left >= max_tokens:
        return None
    if not form:
        return ReasoningLimit(left, spent is not None)
    parser = next((name for name, kind in PARSERS.items() if kind is form.parser), "")
    reasoning = next(name for name, each in REASONING.items() if each == tags)
    exact = structured or form.constrains_calls
    return ReasoningLimit(left, form.thinking == "open", parser, exact, reasoning)


def _reasoning_in(prompt: list[int], tokenizer: Tokenizer, tags: ReasoningFormat) -> int | None:
    """Returns how many prompt tokens follow the tag that opens the reasoning, or None if none is open.

    Only the last message counts, which begins after the last special token.
    """
    borders = tokenizer.special_ids - marker_ids(tokenizer)
    pieces = []  # the last message's tokens as bytes, in reverse order
    for token in reversed(prompt):
        if token in borders:
            break
        pieces.append(tokenizer.piece(token))
    text = b"".join(reversed(pieces))
    if (opened := text.rfind(tags.open.encode())) <= text.rfind(tags.close.encode()):
        return None
    after, count = len(text) - opened - len(tags.open), 0
    while (after := after - len(pieces[count])) >= 0:
        count += 1
    return count
