"""The sampler on the device, against the definition and against the one on the CPU."""

import numpy as np
import pytest
import torch

from disagg.protocol.sampling_params import SamplingParams
from disagg.runner.cuda import Cuda, DeviceQueue
from disagg.runner.sampling.device import DeviceSampler
from disagg.runner.sampling.host import Distribution
from disagg.runner.sampling.rules import LOWEST_LOGPROB, Pick
from tests.disagg.runner.test_sampler import EXTREMES, NUM_PROMPT, logits_of, probabilities, rules_for
from tests.gpu.comparing import MARKS

pytestmark = MARKS


def pick(position=NUM_PROMPT, history=(), sample=0, token=None, mask=None, **fields):
    """A function of the logits and an index. The output's last token is counted by the draw."""
    known = max(NUM_PROMPT, len(history) - 1)

    def make(logits, index=0):
        return Pick(
            rules_for(logits, history[:known], **fields),
            index,
            position,
            sample,
            token,
            history[known:],
            mask,
        )

    make.params = SamplingParams(**fields)
    return make


def choices(device, logits, picks):
    """`logits` is one row for every pick, or a row for each."""
    rows = np.broadcast_to(logits, (len(picks), logits.shape[-1]))
    logits = rows[0]
    queue = (Cuda if device.type == "cuda" else DeviceQueue)(device)
    sampler = DeviceSampler(queue, len(logits), len(picks))
    picks = [make(logits, index) for index, make in enumerate(picks)]
    for each in picks:
        sampler.start(each.index, each.rules)
    padded = np.pad(rows, [(0, 0), (0, 3)], constant_values=1e9)  # as a head's rows are
    read = sampler.choose(torch.tensor(padded, device=device)[:, : len(logits)], picks)
    queue.fence()()
    assert sampler.tokens[len(logits) :].tolist() == [choice.token for choice in read()]
    return read()


def test_draws_follow_the_distribution(device):
    logits, trials = logits_of(12, spread=1.0), 20_000 if device.type == "cuda" else 250
    picks = [pick(NUM_PROMPT + trial, temperature=0.6, top_p=0.9) for trial in range(trials)]
    seen = np.bincount([choice.token for choice in choices(device, logits, picks)], minlength=len(logits))
    expected = probabilities(logits, picks[0].params, []) * trials
    assert (abs(seen - expected) <= 3 * np.sqrt(expected)).all()


def test_filters_keep_exactly_the_tokens_of_the_definition(device, monkeypatch):
    logits, floors = logits_of(2500), []
    monkeypatch.setattr(
        "disagg.runner.sampling.device.draw",
        lambda _, settings, each, clipped: floors.extend(each) or settings[:, :1].long(),
    )
    picks = [
        pick(top_p=0.8),
        pick(),
        pick(top_p=0.3, temperature=2.0),
        pick(top_k=7),
        pick(top_p=0.999, temperature=0.7),
        pick(top_p=1e-9),
        pick(top_p=0.6, min_p=0.02, logit_bias=dict.fromkeys(range(2500), -50)),
        pick(top_k=900, top_p=0.9),
        pick(min_p=0.1, temperature=1.5),
        pick(top_k=12, top_p=0.7, min_p=0.05, temperature=1.3),
    ]
    choices(device, logits, picks)
    for each, floor in zip(picks, floors, strict=True):
        assert np.array_equal(
            logits + np.float32(each.params.logit_bias.get(0, 0)) >= floor.item(),
            probabilities(logits, each.params, []) > 0,
        )


def test_a_draw_is_a_function_of_seed_sample_and_position(device):
    flat = np.zeros(5000, np.float32)
    picks = [pick(), pick(seed=-(2**63)), pick(sample=1), pick(NUM_PROMPT + 1)]
    drawn = choices(device, flat, picks)
    assert len({choice.token for choice in drawn}) == len(picks)
    assert choices(device, flat, [pick(top_k=3), *picks[::-1]])[1:] == drawn[::-1]


def test_greedy_choices_and_logprobs_equal_the_cpus(device):
    logits = logits_of(2100)
    logits[-1] = logits.max() + 0.1
    a, b, c = np.argsort(-logits)[:3].tolist()
    cases = [
        {"logprobs": 0},
        {"history": [a, a, a], "presence_penalty": 2, "frequency_penalty": 2},
        {"history": [a, 0, 0], "repetition_penalty": 2, "logprobs": 20},
        {"history": [0, 0, 0, a, a, a, b], "frequency_penalty": 0.6, "presence_penalty": -0.1},
        {"history": [c, 0, 0], "repetition_penalty": 2, "logit_bias": {c: 4}},
        {"logit_bias": {5: 100}, "logprobs": 3},
        {"logit_bias": dict.fromkeys(range(1500), -1) | {9: 100}},
        {"logit_bias": dict.fromkeys(range(1500), 50)},
        {"mask": np.packbits(np.arange(2112) % 7 == 3, bitorder="little").tobytes(), "logit_bias": {5: 100}},
        {"min_tokens": 1, "stop_token_ids": [a, b, 9999], "logit_bias": {a: 100}},
    ]
    picks = [pick(max(NUM_PROMPT, len(case.get("history", []))), temperature=0, **case) for case in cases]
    picks.append(pick(token=17, prompt_logprobs=2))
    expected = [Distribution(logits).choose(make(logits)) for make in picks]
    for found, wanted in zip(choices(device, logits, picks), expected, strict=True):
        assert found.token == wanted.token
        assert found.rank == wanted.rank
        assert list(dict(found.top)) == list(dict(wanted.top))
        assert found.logprob == pytest.approx(wanted.logprob, abs=1e-4)
        assert dict(found.top) == pytest.approx(dict(wanted.top), abs=1e-4)


def test_ties_go_to_the_lower_token_as_on_the_cpu(device):
    """The ties lie within blocks of the vocabulary and across them. The 20 likeliest end within a tie."""
    logits = logits_of(4500).round().clip(max=4)
    logits[[4499, 2048, 2047, 7]] = 5
    logits[:4000][logits[:4000] == 4] = 3
    tied = int(np.flatnonzero(logits == 3)[-1])
    picks = [pick(temperature=0, logprobs=20), pick(token=tied, prompt_logprobs=3)]
    for found, make in zip(choices(device, logits, picks), picks, strict=True):
        wanted = Distribution(logits).choose(make(logits))
        assert found.token == wanted.token
        assert found.rank == wanted.rank
        assert list(dict(found.top)) == list(dict(wanted.top))


def test_a_row_has_the_same_bits_alone_and_in_company(device):
    """On a card the vocabulary is a real one, at which torch would change its algorithms with the block."""
    size = 248_077 if device.type == "cuda" else 2100
    smooth, tied = logits_of(size), logits_of(size, seed=1).round()
    # Of the top two, top-p keeps only token 9. It would keep all if the second one's ties had mass too.
    ledge = np.where(np.arange(size) == 9, 1, 0).astype(np.float32)
    broken = np.where(np.arange(size) % 2, np.nan, -np.inf).astype(np.float32)
    mask = np.packbits(np.arange(size) % 3 == 1, bitorder="little").tobytes()
    cases = [
        (smooth, pick()),
        (smooth, pick(top_p=0.9, logprobs=1)),
        (smooth, pick(top_k=600, top_p=0.8, logprobs=0)),
        (smooth, pick(5, [1, 2, 3, 4, 4], repetition_penalty=1.3, logit_bias={4: 9}, logprobs=2)),
        (tied, pick(temperature=0, logprobs=3)),
        (tied, pick(min_p=0.01, mask=mask, logprobs=20)),
        (tied, pick(token=size - 1, prompt_logprobs=2)),
        (ledge, pick(top_k=2, top_p=0.7)),
        (broken, pick(temperature=0)),
    ]
    alone = [choices(device, logits, [make])[0] for logits, make in cases]
    for order in (range(9), [8, 7, 6, 5, 4, 3, 2, 1, 0] * (29 if device.type == "cuda" else 1), [8, 0, 4]):
        rows, picks = zip(*(cases[number] for number in order), strict=True)
        assert choices(device, np.stack(rows), picks) == [alone[number] for number in order]


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_no_logits_or_parameters_give_an_invalid_token(device, bad):
    logits = logits_of(9)
    logits[::2] = bad
    for choice in choices(device, logits, [pick(4, [0, 0, 0, 8], logprobs=2, **each) for each in EXTREMES]):
        assert 0 <= choice.token < len(logits)
        assert all(LOWEST_LOGPROB <= value <= 0 for value in [choice.logprob, *dict(choice.top).values()])
    plain = choices(device, logits, [pick(), pick(temperature=0)])
    assert [choice.token % 2 for choice in plain] == [bad != np.inf] * 2


def test_no_filter_lets_a_masked_token_through(device):
    logits, mask = logits_of(40), bytes([0, 0b100, 0, 0, 0b1000_0000])
    filters = [{}, {"top_k": 5}, {"top_p": 0.99}] * 6
    picks = [pick(4 + n, mask=mask, temperature=50, **each) for n, each in enumerate(filters)]
    assert {choice.token for choice in choices(device, logits, picks)} == {10, 39}
    assert {Distribution(logits).choose(make(logits)).token for make in picks} == {10, 39}
