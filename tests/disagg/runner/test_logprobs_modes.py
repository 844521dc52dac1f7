"""What the host's sampler reports in each `logprobs_mode`, judged by transformers' logits processors."""

from collections import Counter
from typing import get_args

import numpy as np
import pytest
import torch
from transformers.generation import logits_process as hf

from disagg.protocol.sampling_params import MAX_LOGPROBS, LogprobsMode, SamplingParams
from disagg.runner.sampling.host import Distribution, Pick
from disagg.runner.sampling.rules import LOWEST_LOGPROB
from tests.disagg.runner.test_sampler import NUM_PROMPT, choose, logits_of, rules_for

MODES = get_args(LogprobsMode)
HISTORY = [1, 2, 3, 4, 4]
CASES = [
    {},
    {"temperature": 0.6},
    {"temperature": 0, "top_k": 2, "logit_bias": {4: 9}, "repetition_penalty": 1.5},
    {"temperature": 0.5, "top_k": 1},
    {"temperature": 1.7, "top_p": 0.8},
    {"temperature": 0.8, "top_k": 30, "top_p": 0.7, "min_p": 0.05},
    {"min_p": 0.3, "logit_bias": {4: 9, 6: 20}, "min_tokens": 9, "stop_token_ids": [6]},
]


def processors(params):
    """Yields transformers' processors for `params`, in vLLM's order."""
    if params.logit_bias:
        yield hf.SequenceBiasLogitsProcessor({(token,): bias for token, bias in params.logit_bias.items()})
    yield hf.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))
    if params.min_tokens:
        yield hf.MinNewTokensLengthLogitsProcessor(NUM_PROMPT, params.min_tokens, params.stop_token_ids)
    if params.temperature:
        yield hf.TemperatureLogitsWarper(float(params.temperature))
        yield hf.MinPLogitsWarper(params.min_p)
        if params.top_k:
            yield hf.TopKLogitsWarper(params.top_k)
        yield hf.TopPLogitsWarper(params.top_p)


def check_report(choice, logits, params, mask=None):
    """Checks the value, the rank and the alternatives of a token that was drawn after `HISTORY`."""
    scores = torch.tensor(logits)[None]
    if params.logprobs_mode.startswith("processed"):
        if mask:
            allowed = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")[: len(logits)]
            scores[0, allowed == 0] = -torch.inf
        scores = hf.LogitsProcessorList(processors(params))(torch.tensor([HISTORY]), scores)
    expected = scores[0].double()
    if params.logprobs_mode.endswith("logprobs"):
        expected = expected.log_softmax(0)
    expected = expected.clamp(min=LOWEST_LOGPROB)
    top = expected.sort(descending=True, stable=True).indices[: params.logprobs].tolist()
    assert choice.logprob > LOWEST_LOGPROB
    assert choice.logprob == pytest.approx(expected[choice.token].item(), abs=1e-4)
    assert choice.rank == 1 + (expected > expected[choice.token]).sum()
    assert [token for token, _ in choice.top] == top
    assert [value for _, value in choice.top] == pytest.approx(expected[top].tolist(), abs=1e-4)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("size", [200, 50_257])
def test_each_mode_reports_what_transformers_processors_give(size, mode):
    logits = logits_of(size)
    for seed, case in enumerate(CASES):
        fields = case | {"seed": seed, "logprobs": MAX_LOGPROBS, "logprobs_mode": mode}
        choice = choose(logits, len(HISTORY), HISTORY, **fields)
        check_report(choice, logits, SamplingParams(**fields))
        assert choice.token == choose(logits, len(HISTORY), HISTORY, seed=seed, **case).token
    assert np.array_equal(logits, logits_of(size))


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_mask_shows_in_processed_logprobs_even_if_it_allows_the_likeliest_token(temperature):
    logits = logits_of(40)
    mask = np.packbits(np.isin(np.arange(40), [logits.argmax(), 3, 39]), bitorder="little").tobytes()
    fields = {"temperature": temperature, "logprobs": 5, "logprobs_mode": "processed_logprobs"}
    choice = Distribution(logits).choose(Pick(rules_for(logits, **fields), NUM_PROMPT, mask=mask))
    check_report(choice, logits, SamplingParams(**fields), mask)


def test_processed_logprobs_are_those_with_which_tokens_are_drawn():
    """Three tokens tie at the edge of the nucleus, where transformers would keep only some of them."""
    logits, trials = np.array([0, 0, 1, 0, -3], np.float32), 2000
    rules = rules_for(logits, top_p=0.6, logprobs=0, logprobs_mode="processed_logprobs")
    drawn = [Distribution(logits).choose(Pick(rules, position)) for position in range(trials)]
    reported = {choice.token: np.exp(choice.logprob) for choice in drawn}
    shares = {token: count / trials for token, count in Counter(each.token for each in drawn).items()}
    assert shares == pytest.approx(reported, abs=0.03)
    assert sum(reported.values()) == pytest.approx(1)


@pytest.mark.parametrize("kind", ["logprobs", "logits"])
def test_a_prompts_logprobs_are_raw_in_every_mode(kind):
    logits = logits_of(300)
    fields = {"temperature": 0.3, "top_k": 2, "logit_bias": {7: 5}, "prompt_logprobs": 3}
    rules = rules_for(logits, logprobs_mode=f"processed_{kind}", **fields)
    scored = Distribution(logits).choose(Pick(rules, 1, token=7))
    check_report(scored, logits, SamplingParams(logprobs=3, logprobs_mode=f"raw_{kind}"))
