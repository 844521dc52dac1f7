"""What a request's sampling parameters mean. Both samplers read these `Rules`, and never the parameters.

A draw adds the bias, applies the penalties, removes banned and masked tokens, and then keeps the tokens that
pass top-k, min-p and top-p at the temperature. Raw logprobs come from the logits before all of that.
Processed logprobs come from the logits after it, where a removed token has -inf. Those logits are divided by
the temperature, unless the draw is greedy. A scored token's logprobs are always raw.
"""

import copy
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import SeqSetup

LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_GREEDY_BELOW = 1e-5  # a lower temperature counts as 0, as in vLLM
_SPARSE_BIASES = 1024  # a `logit_bias` with more entries is kept as one vector over the vocabulary


class Filters(NamedTuple):
    top_k: int  # the vocabulary's size if there is no limit
    top_p: float
    min_p: float


class Penalties(NamedTuple):
    repetition: float  # divides a positive logit of any token so far, and multiplies a negative one
    frequency: float  # is subtracted for each time that a token is in the output
    presence: float  # is subtracted once from the logit of each token that is in the output


class Rules:
    """One sequence's sampling rules. A request's samples share all arrays but the penalty counts."""

    def __init__(self, setup: SeqSetup, vocab_size: int) -> None:
        def known(tokens: list[int] | dict[int, float]) -> list[int]:
            return [token for token in tokens if 0 <= token < vocab_size]

        params = setup.params
        assert isinstance(params, SamplingParams)
        self.seed = params.seed or 0
        self.logprobs, self.prompt_logprobs = params.logprobs, params.prompt_logprobs or 0
        self.reports_processed = params.logprobs_mode.startswith("processed")
        self.reports_logits = params.logprobs_mode.endswith("logits")
        # A top-k of 1 is drawn greedily, which is quicker, unless processed logprobs must show that filter.
        greedy = params.temperature < _GREEDY_BELOW or (params.top_k == 1 and not self.reports_processed)
        self.inv_temperature = 0.0 if greedy else max(1 / params.temperature, 1e-30)
        top_k = params.top_k if 0 < params.top_k < vocab_size else vocab_size
        filters = Filters(top_k, params.top_p, params.min_p)
        self.filters = None if greedy or filters == (vocab_size, 1, 0) else filters
        self.biased = np.array(known(params.logit_bias), np.int64)
        self.bias = np.array([params.logit_bias[token] for token in self.biased.tolist()], np.float32)
        self.dense_bias: NDArray[np.float32] | None = None
        if len(self.bias) > _SPARSE_BIASES:
            self.dense_bias = np.zeros(vocab_size, np.float32)
            self.dense_bias[self.biased] = self.bias
            self.biased, self.bias = np.empty(0, np.int64), np.empty(0, np.float32)
        # Stop tokens are banned at positions before `ban_until`, for `min_tokens`. With structured outputs,
        # the grammar's masks enforce `min_tokens` instead.
        min_tokens = 0 if params.structured_outputs else params.min_tokens
        self.banned = np.array(known(params.stop_token_ids) if min_tokens else [], np.int64)
        self.ban_until = setup.num_prompt + min_tokens
        penalties = Penalties(params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        self.penalties = penalties if params.penalized else None
        history = setup.history if self.penalties else []
        self._in_prompt = np.bincount(np.array(history[: setup.num_prompt], np.int64)) > 0
        self._count(history[setup.num_prompt :])

    def for_sibling(self, output: list[int]) -> "Rules":
        """Returns the rules of another sample of the same request, which has drawn `output` so far."""
        rules = copy.copy(self)
        rules._count(output if self.penalties else [])
        return rules

    def _count(self, output: list[int]) -> None:
        """Sets `seen` to the sorted distinct tokens so far, and `counts` to their counts in `output`."""
        counts = np.bincount(np.array(output, np.int64), minlength=len(self._in_prompt))
        present = counts > 0
        present[: len(self._in_prompt)] |= self._in_prompt
        self.seen: NDArray[np.int64] = np.flatnonzero(present)
        self.counts = counts[self.seen]
