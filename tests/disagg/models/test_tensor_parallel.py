"""Ranks joined by real Gloo groups, on threads. The end-to-end tests run them in processes."""

import pytest
import torch

from disagg.errors import DisaggError
from disagg.kernels.native import instruction_sets
from disagg.models.parallel.collectives import Collectives
from tests.checkpoints import FAMILIES, make_checkpoint, reference_logits
from tests.disagg.models.driving import TOKENS, forced_logits, fuse_sums_into_norms, on_ranks, start


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_ranks_match_transformers_and_each_other(checkpoint, tmp_path, family, size):
    folder = checkpoint(family)
    logits = on_ranks(
        size, tmp_path, lambda ranks: forced_logits(start(folder, dtype="float32", ranks=ranks))
    )
    assert (logits[0] - reference_logits(folder, TOKENS)).abs().max() < 2e-4
    assert all(torch.equal(other, logits[0]) for other in logits[1:])


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 509, "tie_word_embeddings": True}),
        ("nemotron_h_moe", {"use_bias": True, "mlp_bias": True, "moe_latent_size": 32, "published": False}),
        ("gemma3", {"attention_bias": True, "vocab_size": 509, "tie_word_embeddings": True}),
        ("deepseek_v3", {"attention_bias": True, "q_lora_rank": None}),
    ],
)
def test_biases_count_once_and_a_vocabulary_need_not_divide(tmp_path, family, options):
    folder = make_checkpoint(family, tmp_path, **options)
    logits = on_ranks(4, tmp_path, lambda ranks: forced_logits(start(folder, dtype="float32", ranks=ranks)))
    assert (logits[0] - reference_logits(folder, TOKENS)).abs().max() < 2e-4


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid", "gemma3", "deepseek_v3", "gemma4_moe"])
def test_sums_that_are_fused_into_norms_match_transformers(checkpoint, tmp_path, monkeypatch, family):
    folder, fused = checkpoint(family), fuse_sums_into_norms(monkeypatch)
    logits = on_ranks(4, tmp_path, lambda ranks: forced_logits(start(folder, dtype="float32", ranks=ranks)))
    assert fused
    assert (logits[0] - reference_logits(folder, TOKENS)).abs().max() < 2e-4


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_every_size_has_the_same_model_and_fingerprint(checkpoint, tmp_path, load_format):
    def run(ranks):
        runner = start(checkpoint("qwen3_next"), dtype="float32", load_format=load_format, ranks=ranks)
        return runner.fingerprint, forced_logits(runner)

    fingerprint, logits = run(Collectives())
    for other_fingerprint, other_logits in on_ranks(4, tmp_path, run):
        assert other_fingerprint == fingerprint
        assert (other_logits - logits).abs().max() < 1e-4


@pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid", "gemma3", "deepseek_v3"])
def test_native_ranks_do_not_depend_on_chunking(checkpoint, tmp_path, family):
    folder = checkpoint(family)

    def run(ranks):
        runner = start(folder, kernels="native", ranks=ranks)
        return torch.equal(forced_logits(runner), forced_logits(runner, chunks=[len(TOKENS)]))

    assert on_ranks(4, tmp_path, run) == [True] * 4


@pytest.mark.parametrize(
    ("family", "size", "option"),
    [
        ("llama", 3, "num_attention_heads"),
        ("qwen3_5", 8, "linear_num_value_heads"),
        ("nemotron_h", 3, "mamba_num_heads"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_by_name(checkpoint, family, size, option):
    with pytest.raises(DisaggError, match=f"size of {size} does not divide {option}"):
        start(checkpoint(family), ranks=Collectives(0, size))
