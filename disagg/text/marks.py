"""Finds the marks of a chat's prompt: the places at which later prompts are likely to diverge from it.

A hybrid model can resume only from a snapshot of its state, so a worker takes one at each mark. They are:

- the ends of the tools and of the system prompt, which other conversations share;
- the end of the first question's preamble: the long parts before it, such as a project's rules;
- the end of the last picture, about which another question may follow;
- the places that the client names, with `cache_control`;
- where the template will rewrite the history once the user speaks again, by dropping a tool loop's reasoning;
- the start of the generation prompt, which the next turn may write otherwise.

A wrong mark costs a snapshot, and changes no answer.
"""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from disagg.errors import InvalidRequestError
from disagg.text.template import ChatTemplate, Message
from disagg.text.tokenizer import Tokenizer

MARKS = "disagg_marks"  # the key, in a message, of the offsets in its content that the client has marked
# The key, in a message, of the end of its last long part that other parts follow.
PREAMBLE = "disagg_preamble"
PREAMBLE_CHARS = 1024  # a part of this many characters or more is long
_MAX_CLIENT_MARKS = 4  # Anthropic's limit; if a client gives more marks, the last ones count
_MIN_GAIN = 64  # in tokens; a snapshot nearer than this to the previous one is not worth its slot and step
_FLAG = "\ue000mark\ue000"  # private-use characters, which no template trims
_COMPARED_CHARS = 1024


def shared_length(text: str, other: str) -> int:
    """Returns the length of the longest beginning that two texts share."""
    at, max_length = 0, min(len(text), len(other))
    for step in (_COMPARED_CHARS, 1):
        while at + step <= max_length and text[at : at + step] == other[at : at + step]:
            at += step
    return at


def text_marks(
    text: str, template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]
) -> list[int]:
    """Returns the marks in `text`, the rendered chat, except the one at its generation prompt.

    It renders the chat as it would be after another question, with a flag at each place of interest.
    """
    asked = [(index, at) for index, each in enumerate(messages) for at in each.get(MARKS, ())]
    first = next((index for index, each in enumerate(messages) if each["role"] != "system"), 0)
    places = {(0, 0), (first, 0), (first, messages[first].get(PREAMBLE, 0)), *asked[-_MAX_CLIENT_MARKS:]}
    flagged = [dict(each) for each in messages]
    for index, at in sorted(places, reverse=True):
        if (content := flagged[index]["content"]).strip():  # a template may treat an empty message specially
            # The flag goes inside any whitespace at the content's ends, which the template may trim.
            at = max(len(content) - len(content.lstrip()), min(at, len(content.rstrip())))
            flagged[index]["content"] = content[:at] + _FLAG + content[at:]
    if messages[-1]["role"] != "assistant":
        flagged.append({"role": "assistant", "content": "."})
    flagged.append({"role": "user", "content": "."})
    marks = [0]
    with contextlib.suppress(InvalidRequestError):
        # The split is bounded, since the client's own text may hold any number of flags.
        for piece in template.render(flagged, variables).split(_FLAG, len(places)):
            shared = shared_length(text[marks[-1] : marks[-1] + len(piece)], piece)
            marks.append(marks[-1] + shared)
            if shared < len(piece):
                break
    return marks[1:]


def token_marks(
    marks: Sequence[int],
    text: str,
    num_tokens: int,
    tokenizer: Tokenizer,
    moved: Callable[[int], int] = lambda count: count,
    more: Sequence[int] = (),
) -> list[int]:
    """Converts marks from offsets in a prompt's text to counts of tokens, and drops those that gain little.

    The stretches between marks are tokenized again, except the longest, whose count follows from the total.
    If the prompt has pictures, `num_tokens` counts one placeholder for each. `moved` converts such a count
    into a position in the expanded prompt, and `more` are further marks, as positions in the expanded prompt.

    If the prompt has pictures, `num_tokens` counts a placeholder for each. `moved` turns such a count into
    one of the whole prompt, and `more` are further marks in that.
    """
    stretches = [text[start:end] for start, end in itertools.pairwise([0, *marks, len(text)])]
    longest = max(range(len(stretches)), key=lambda index: len(stretches[index]))
    counts = [len(tokenizer.encode(each, False)) if i != longest else 0 for i, each in enumerate(stretches)]
    counts[longest] = num_tokens - sum(counts)
    if counts[longest] < 0:  # the prompt was truncated
        return []
    # Each cut may have split a token, and the last token before a mark may join with what follows it.
    *earlier, last = (
        moved(max(0, end - 1 - min(i, longest))) for i, end in enumerate(itertools.accumulate(counts[:-1]))
    )
    kept = [0]
    for at in sorted([*earlier, *more]):
        if kept[-1] + _MIN_GAIN <= at < last:
            kept.append(at)
    return [*kept[1:], last] if last else []
