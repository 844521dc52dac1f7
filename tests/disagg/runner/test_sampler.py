from itertools import product

import numpy as np
import pytest
import torch

from cache_manager import Groups
from disagg.kernels.sampling import Result, result_width
from disagg.protocol.sampling_params import SamplingParams
from disagg.protocol.step import Choice, SeqInput, SeqSetup, Step
from disagg.runner.residents import Residents
from disagg.runner.sampling.host import Distribution, Pick, count_output
from disagg.runner.sampling.results import read_choices
from disagg.runner.sampling.rules import LOWEST_LOGPROB, Rules

NUM_PROMPT = 3


def logits_of(size, spread=2.0, seed=0):
    return (np.random.default_rng(seed).standard_normal(size) * spread).astype(np.float32)


def rules_for(logits, history=(), **fields):
    return Rules(SeqSetup(SamplingParams(**{"seed": 0} | fields), NUM_PROMPT, list(history)), len(logits))


def choose(logits, position=NUM_PROMPT, history=(), sample=0, **fields):
    """The output's last token is counted by the draw, and the others at the set-up."""
    known = max(NUM_PROMPT, len(history) - 1)
    rules = rules_for(logits, history[:known], **fields)
    for token in history[known:]:
        count_output(rules, token)
    return Distribution(logits).choose(Pick(rules, position, sample))


def probabilities(logits, params, history):
    """The definition, with a full sort."""
    x = torch.tensor(logits, dtype=torch.float64)
    for token, bias in params.logit_bias.items():
        x[token] += bias
    for token in set(history):
        x[token] *= 1 / params.repetition_penalty if x[token] > 0 else params.repetition_penalty
        count = history[NUM_PROMPT:].count(token)
        x[token] -= params.frequency_penalty * count + params.presence_penalty * (count > 0)
    p, order = (x / params.temperature).softmax(0).sort(descending=True)
    p[p < params.min_p * p[0]] = 0
    if params.top_k > 0:
        p[params.top_k :] = 0
    p[p.cumsum(0) - p >= params.top_p * p.sum()] = 0
    return (p / p.sum())[order.argsort()].numpy()


@pytest.mark.parametrize("size", [40, 2500])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6},
        {"top_p": 0.8},
        {"top_p": 0.3, "temperature": 2.0},
        {"top_k": 7},
        {"top_k": 900, "top_p": 0.9},
        {"min_p": 0.1, "temperature": 1.5},
        {"top_k": 12, "top_p": 0.7, "min_p": 0.05, "temperature": 1.3},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.4, "presence_penalty": -0.7, "logit_bias": {3: 6}},
    ],
    ids=str,
)
def test_draws_follow_the_distribution(size, fields):
    logits, params, trials = logits_of(size), SamplingParams(seed=5, **fields), 3000
    best = np.argsort(-logits).tolist()
    history = [best[0], best[1], best[1], best[1], best[2], best[2], 3]
    distribution, rules = Distribution(logits), rules_for(logits, history, seed=5, **fields)
    tokens = [distribution.choose(Pick(rules, NUM_PROMPT + trial)).token for trial in range(trials)]
    seen, expected = np.bincount(tokens, minlength=size), probabilities(logits, params, history) * trials
    assert not seen[expected == 0].any()
    common = expected >= 10
    assert (abs(seen - expected)[common] < 4.5 * np.sqrt(expected[common]) + 1e-6).all()
    # Rare tokens are checked together: by rank, and by id.
    for order in (best, range(size)):
        assert abs(np.cumsum((seen - expected)[order])).max() < 2 * np.sqrt(trials)
    assert np.array_equal(logits, logits_of(size))


def test_a_draw_is_a_function_of_seed_sample_and_position():
    flat = np.zeros(50_000, np.float32)
    keys = list(product([0, 1, -(2**63), 2**63 - 1], [0, 1], [3, 4]))
    tokens = [choose(flat, position, sample=sample, seed=seed).token for seed, sample, position in keys]
    assert len(set(tokens)) == len(keys)
    again = [choose(flat, position, sample=sample, seed=seed).token for seed, sample, position in keys[::-1]]
    assert tokens == again[::-1]


def test_penalties_tell_the_prompt_from_the_output():
    logits = np.array([3.0, 2.0, 1.2, -1.0], np.float32)

    def greedy(history, logits=logits, **fields):
        return choose(logits, len(history), history, temperature=0, **fields).token

    assert greedy([0, 0, 0], presence_penalty=2, frequency_penalty=2) == 0
    assert greedy([0, 3, 3], repetition_penalty=2) == 1
    assert greedy([0, 3, 3], logits - 5, repetition_penalty=2) == 1
    assert greedy([3, 3, 3, 0, 0], presence_penalty=0.6) == 0
    assert greedy([3, 3, 3, 0, 0], frequency_penalty=0.6) == 1
    # The bias is added before the repetition penalty divides.
    assert greedy([1, 3, 3], repetition_penalty=2, logit_bias={1: 3}) == 0


def test_stop_tokens_are_banned_until_min_tokens_are_out():
    logits = np.array([3.0, 2.0, 1.0], np.float32)
    fields = {"temperature": 0, "min_tokens": 2, "stop_token_ids": [0, 99], "logit_bias": {0: 100}}
    assert [choose(logits, NUM_PROMPT + done, **fields).token for done in range(4)] == [1, 1, 0, 0]


@pytest.mark.parametrize("size", [7, 49_152, 50_257])
def test_logprobs_are_of_the_raw_logits(size):
    logits = logits_of(size)
    logits[-1] = 12
    choice = choose(logits, logprobs=20, temperature=0.5, top_k=3, logit_bias={5: 100})
    expected = torch.tensor(logits).double().log_softmax(0)
    top = expected.topk(min(20, size))
    assert (choice.token, choice.logprob) == (5, pytest.approx(expected[5].item(), abs=1e-5))
    assert [token for token, _ in choice.top] == top.indices.tolist()
    assert [logprob for _, logprob in choice.top] == pytest.approx(top.values.tolist(), abs=1e-5)
    assert choose(logits, logprobs=0).top == []
    assert choose(logits).logprob is None


EXTREMES = [
    {"temperature": 1e-40},
    {"temperature": 1e-5},
    {"temperature": 1e300, "min_tokens": 5, "stop_token_ids": [0]},
    {"top_k": 2**63 - 1},
    {"top_k": 600},
    {"top_k": 5, "min_p": 1},
    {"top_p": 1e-300},
    {"top_p": 1 - 1e-16},
    {"repetition_penalty": 1e308},
    {"repetition_penalty": 5e-324, "top_p": 0.5},
    {"min_tokens": 5, "stop_token_ids": list(range(2000))},
    {"logit_bias": {-1: 100, 10**30: 100}},
]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fields", EXTREMES, ids=lambda fields: "-".join(fields))
@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_no_logits_or_parameters_give_an_invalid_token(fields, mode):
    bad_values = [np.nan, np.inf, -np.inf, 3.4e38, -3.4e38, 0]
    for size, bad, every in product([1, 9, 1500], bad_values, [1, 2]):
        logits = logits_of(size)
        logits[::every] = bad
        choice = choose(logits, 4, [0, 0, 0, size - 1], logprobs=2, logprobs_mode=mode, **fields)
        assert 0 <= choice.token < size
        assert all(LOWEST_LOGPROB <= value <= 0 for value in [choice.logprob, *dict(choice.top).values()])


def test_a_nan_is_never_preferred_to_a_number():
    logits = np.array([np.nan, -50, np.nan], np.float32)
    assert {choose(logits, seed=seed, temperature=seed % 2).token for seed in range(20)} == {1}


def test_a_bias_of_many_tokens_gives_the_same_choices_as_adding_it_to_the_logits():
    logits, bias = logits_of(3000), logits_of(2000, seed=1)
    biased = logits.copy()
    biased[:2000] += bias
    for sample in range(20):
        found = choose(logits, sample=sample, logit_bias=dict(enumerate(bias.tolist())))
        assert found == choose(biased, sample=sample)


def test_siblings_share_their_bias_and_count_their_own_tokens():
    params = SamplingParams(logit_bias=dict.fromkeys(range(3000), 1), presence_penalty=1)
    first = SeqInput(0, 0, [1], [0], None, setup=SeqSetup(params, 1, [1, 5]))
    others = [SeqInput(k, 0, [1], [k], None, setup=SeqSetup(0, 1, [5 + k])) for k in range(1, 8)]
    started = Residents(Groups(16), 3000, 8, 64).apply(Step([first, *others])).started
    assert [each.rules.seen.tolist() for each in started] == [[1, 5 + k] for k in range(8)]
    assert all(each.rules.dense_bias is started[0].rules.dense_bias for each in started)
    assert len(started[0].rules.bias) == 0


def test_a_devices_results_become_choices():
    results = np.full((3, result_width(wide=False)), 77, np.int32)
    results[:, [Result.TOKEN, Result.NUM_TOP, Result.RANK]] = [4, -1, 77], [5, 2, 3], [6, 0, 1]
    results.view(np.float32)[1:, Result.LOGPROB] = -1e30, -0.5
    results[1, Result.TOP :: 2][:2] = 8, 9
    results.view(np.float32)[1, Result.TOP + 1 :: 2][:2] = -0.25, -2
    plain, with_top, without_top = read_choices(results)
    assert plain == Choice(4)
    assert with_top == Choice(5, LOWEST_LOGPROB, [(8, -0.25), (9, -2)], 3)
    assert without_top == Choice(6, -0.5, [], 1)
