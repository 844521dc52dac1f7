"""Limits on what one HTTP request may ask for. They bound products of fields, such as prompts times `n`."""

from typing import NamedTuple

from disagg.api.generation import Checked
from disagg.api.reply_budget import too_large
from disagg.errors import InvalidRequestError
from disagg.protocol.sampling_params import SamplingParams

MAX_SAMPLES = 4096  # prompts times `n`
# Prompts times the entries of `logit_bias`, `allowed_token_ids` or `bad_words`. One prompt may list a whole
# vocabulary.
MAX_BIASES = 1 << 18
MAX_TOKENIZED = 1 << 19  # tokens for /tokenize and /detokenize, unless the context is longer
MAX_GRAMMAR_BYTES = 4 << 20  # prompts times the size of their grammar
TOKEN_BYTES = 16  # estimated bytes of a reply for one token's text and id


class ChoiceBytes(NamedTuple):
    """The terms from which a reply's size in bytes is estimated, before the reply is generated."""

    texts: int  # bytes of all the echoed texts, which each sample repeats
    prompt_token: int  # estimated bytes for each token of a sample's prompt
    drawn_token: int  # estimated bytes for each token of a sample's answer


def check_counts(prompts: int, params: SamplingParams, max_n: int) -> None:
    """Refuses a request with too many samples or listed token ids. Runs before any prompt is tokenized."""
    n = params.n
    if n > max_n:
        raise InvalidRequestError(f"n must be at most {max_n}, not {n}", "n")
    if prompts * n > max(MAX_SAMPLES, max_n):
        problem = f"{prompts} prompts with n = {n} are more than the {MAX_SAMPLES} samples of one request"
        raise InvalidRequestError(problem, "n")
    for name, entries in (
        ("logit_bias", len(params.logit_bias)),
        ("allowed_token_ids", len(params.allowed_token_ids or ())),
        ("bad_words", sum(map(len, params.bad_words))),
    ):
        if prompts * entries > MAX_BIASES:
            problem = f"{prompts} prompts with {entries} entries of {name} are more than {MAX_BIASES} in all"
            raise InvalidRequestError(problem, name)


def check_logprobs(params: SamplingParams, max_logprobs: int, field: str) -> None:
    """Refuses more alternatives than `--max-logprobs`. `field` is the request's name for `logprobs`."""
    for name, asked in ((field, params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if asked and asked > max_logprobs >= 0:
            problem = f"{name} must be at most {max_logprobs}, not {asked}; --max-logprobs sets that limit"
            raise InvalidRequestError(problem, name)


def fit_reply(prompts: list[Checked], sizes: ChoiceBytes, max_bytes: int) -> list[Checked]:
    """Returns the prompts if their reply is estimated to fit in `max_bytes`, and otherwise refuses them.

    If the request has no `max_tokens`, its answers are limited to what fits. This runs before any worker
    computes. `ReplyBudget` counts the real bytes later, so a wrong estimate cannot break the bound.
    """
    params, drawn_bytes = prompts[0].params, sizes.drawn_token
    if len(prompts) * len(prompts[0].grammar) > MAX_GRAMMAR_BYTES:
        raise InvalidRequestError(
            f"{len(prompts)} prompts with this schema are too many for one request", "prompt"
        )
    fixed = params.n * (sizes.texts + sizes.prompt_token * sum(len(each.prompt) for each in prompts))
    if params.max_tokens is None:
        room = max(1, params.min_tokens, (max_bytes - fixed) // (params.n * drawn_bytes * len(prompts)))
        prompts = [each.limited(room) if room < each.max_tokens else each for each in prompts]
    size = fixed + params.n * drawn_bytes * sum(each.max_tokens for each in prompts)
    if size > max_bytes:
        raise too_large(size, max_bytes)
    return prompts
