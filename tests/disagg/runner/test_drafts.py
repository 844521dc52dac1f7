"""Steps with drafts against the same tokens one at a time, and the three proposers."""

import json

import pytest
import torch

from disagg.errors import DisaggError
from disagg.protocol.speculation import Speculation
from disagg.protocol.step import Step
from disagg.runner.proposers.ngram import Ngram
from disagg.settings.options import EngineOptions
from tests.disagg.models.driving import TOKENS, on_ranks, setup, start, streams, work

PROMPT = TOKENS[:12]  # the drafts cross a page
PENALIZED = {"seed": 3, "logprobs": 2, "repetition_penalty": 1.5, "frequency_penalty": 1.0}
NGRAM = Speculation("ngram")


def prefill(runner, sequence=1, prompt=PROMPT, **params):
    rules = setup(len(prompt), prompt, **params)
    return runner.launch(Step([work(sequence, prompt, samples=[0], setup=rules)]))()[0].drawn


def plain(runner, count, sequence=2, **params):
    """The choices, and the slot's bytes after each."""
    choices, slots = prefill(runner, sequence, **params), []
    while len(choices) < count:
        choices += runner.launch(streams(sequence))()[0].drawn
        slots.append(states(runner, sequence))
    return choices, slots


def states(runner, slot):
    return [runner.pool.state(spec.name)[slot].clone() for spec in runner.layout.states]


def verify(runner, accepted, **params):
    """Four drafts a step, of which so many are right. Yields (found, expected).

    The steps also hold another stream, and every second one a chunk of a prompt.
    """
    expected, slots = plain(runner, 2 + sum(accepted) + len(accepted) + 4, **params)
    tokens = [choice.token for choice in expected]
    choices, _ = prefill(runner, **params), prefill(runner, 0, temperature=0)
    for step, right in enumerate(accepted):
        at = len(choices)
        drafts = [token ^ (row == right) for row, token in enumerate(tokens[at : at + 4])]
        chunk = [work(3, TOKENS[:9], setup=setup(20))] if step % 2 else []
        output = runner.launch(streams(0, 1, inputs=chunk, drafts={1: drafts}))()[1]
        choices += output.drawn
        assert (output.computed, len(output.drawn)) == (len(PROMPT) + at + right, right + 1)
        yield (output.drawn, states(runner, 1)), (expected[at : len(choices)], slots[len(choices) - 2])


@pytest.mark.parametrize(
    "family",
    [
        *("llama", "qwen3_5", "qwen3_next", "nemotron_h", "qwen4_moe", "lfm2", "kimi_linear", "minimax_m2"),
        *("qwen4", "lfm2_moe", "deepseek_v32", "glm_moe_dsa"),
    ],
)
def test_a_rejection_at_each_position_changes_no_bit(checkpoint, family):
    runner = start(checkpoint(family), kernels="native")
    for (drawn, slot), (choices, state) in verify(runner, [4, 0, 1, 2, 3, 4, 0, 0], **PENALIZED):
        assert drawn == choices
        assert all(map(torch.equal, slot, state))


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "qwen4_moe", "lfm2", "kimi_linear"])
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_the_other_kernels_verify_too(checkpoint, family, kernels):
    pytest.importorskip(kernels)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = {"max_num_seqs": 4, "max_prefill_tokens": 15, "device": device}
    runner = start(checkpoint(family), kernels=kernels, dtype="float32", speculation=NGRAM, **sizes)
    for (drawn, slot), (choices, state) in verify(runner, [1, 0, 2], temperature=0, frequency_penalty=-0.6):
        assert drawn == choices
        torch.testing.assert_close(slot, state, atol=1e-4, rtol=1e-4)


def test_ranks_verify_and_draft_alike(checkpoint, tmp_path):
    def run(ranks):
        runner = start(checkpoint("qwen3_next"), ranks=ranks, speculation=Speculation("mtp", tune=False))
        for (drawn, slot), (choices, state) in verify(runner, [2, 0, 4], **PENALIZED):
            assert drawn == choices
            assert all(map(torch.equal, slot, state))
        return runner.launch(streams(1, asked={1: 3}))()[0].drafts

    first, second = on_ranks(2, tmp_path, run)
    assert first == second
    assert len(first) == 3


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, family):
    """Also after its drafts were ignored or cut short, and once it has caught up with a long prompt."""
    folder = checkpoint(family)
    runner = start(folder, speculation=Speculation("draft_model", str(folder), tune=False))
    prefill(runner, prompt=TOKENS[:40], temperature=0)
    drafts, accepted = [], []
    for used in [0, 0, 0, 4, 1, 0, 4, 2, 4]:
        step = streams(1, drafts={1: drafts[:used]}, asked={1: 4}, catch_up_seconds=1.0)
        [output] = runner.launch(step)()
        drafts = output.drafts
        accepted.append(len(output.drawn) - 1)
    assert accepted == [0, 0, 0, 4, 1, 0, 4, 2, 4]


@pytest.mark.parametrize(
    ("text", "keys", "drafts"),
    [
        ("abcdefg abcd", {}, "efg "),
        ("abcdefg ab", {}, "cd"),
        ("abcdefg ab", {"tune": False}, "cdefg"),
        ("xab1 ab2 xab", {}, "1 a"),
        ("ab1 ab2,ab", {}, "2,"),
        ("xab1 ab2,xab", {"prompt_lookup_max": 2}, "2,"),
        ("abababab", {}, "ababa"),
        ("abcdefg a", {}, ""),
        ("abc ab", {"prompt_lookup_min": 3}, ""),
        ("a", {}, ""),
    ],
)
def test_ngram_continues_the_latest_longest_match(text, keys, drafts):
    assert Ngram(Speculation("ngram", **keys))._continue(text, 5) == drafts


def test_ngram_reads_the_prompts_of_many_samples_over_several_steps(dense_model, monkeypatch):
    monkeypatch.setattr("disagg.runner.proposers.ngram._CATCH_UP_TOKENS", 20)
    runner, sequences = start(dense_model, speculation=NGRAM), range(4)
    for sequence in sequences:
        prefill(runner, sequence, [7] * 12, temperature=0, logit_bias={7: 100})
    for expected in (2, 4):
        outputs = runner.launch(streams(*sequences, asked=dict.fromkeys(sequences, 1)))()
        assert sum(len(output.drafts) for output in outputs) == expected


@pytest.mark.parametrize(
    ("config", "method", "max_drafts"),
    [
        ({"method": "qwen3_next_mtp", "num_speculative_tokens": 2, "moe_backend": "triton"}, "mtp", 2),
        ({"model": "[ngram]", "prompt_lookup_max": 4, "revision": None}, "ngram", 15),
        ({"model": "small", "draft_tensor_parallel_size": 1}, "draft_model", 5),
    ],
)
def test_vllms_configs_are_read(config, method, max_drafts):
    for given in (config, json.dumps(config)):
        speculation = EngineOptions(speculative_config=given).speculation()
        assert (speculation.method, speculation.max_drafts) == (method, max_drafts)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("on", "JSON object"),
        ({}, "method must be"),
        ({"method": "eagle3", "model": "x"}, "not eagle3"),
        ({"method": "draft_model"}, "needs a model"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"method": "ngram", "num_speculative_token": 3}, "unknown field `num_speculative_token`"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "prompt_lookup_min"),
    ],
)
def test_a_bad_config_is_refused_by_name(config, cause):
    with pytest.raises(DisaggError, match=cause):
        EngineOptions(speculative_config=config)
