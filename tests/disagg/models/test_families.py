"""Logits on forced tokens, against transformers in fp32."""

import copy
import shutil
from itertools import product

import pytest
import torch

from disagg.checkpoint.config import Config
from disagg.text import Tokenizer
from tests.checkpoints import (
    FAMILIES,
    WINDOW,
    add_vision_tower,
    edit_config,
    make_checkpoint,
    reference_logits,
)
from tests.disagg.kernels import native_sets
from tests.disagg.models.driving import TOKENS, forced_logits, pages_of, start, window_pages_of

# Kernels, dtype, and the largest error allowed in any logit. The tiny models' logits have a deviation of 1.
# BF16 instructions round every activation as torch does; the other native sets round only the cache.
EXACT = ("torch", "float32", 2e-4)
TORCH = ("torch", "bfloat16", 0.3)
NATIVE = [(isa, "bfloat16", 0.24 if "bf16" in isa else 0.12) for isa in native_sets.SETS]


@pytest.fixture
def load(monkeypatch):
    def load(folder, kernels, dtype):
        if kernels == "torch":
            return start(folder, kernels="torch", dtype=dtype)
        with monkeypatch.context() as patch:
            patch.setattr("disagg.kernels.load.NativeKernels", lambda: copy.copy(native_sets.load(kernels)))
            runner = start(folder, kernels="native", dtype=dtype)
        assert runner.kernels.isa == kernels
        return runner

    return load


def error(logits, folder, tokens=TOKENS):
    return (logits - reference_logits(folder, tokens)).abs().max().item()


def settle_routing(runner, folder):
    """Where rounding flips a choice of experts, make the runner take fp32's. Returns a flag a choice."""
    exact, choices, flips = start(folder, dtype="float32"), [], []
    exact_route, own_route = exact.kernels.route, runner.kernels.route

    def record(logits, spec):
        choices.append(exact_route(logits, spec))
        return choices[-1]

    def settle(logits, spec):
        (ids, weights), (exact_ids, exact_weights) = own_route(logits, spec), choices.pop(0)
        flipped = (ids.sort().values != exact_ids.sort().values).any(1, keepdim=True)
        flips.extend(flipped.flatten().tolist())
        return torch.where(flipped, exact_ids, ids), torch.where(flipped, exact_weights, weights)

    exact.kernels.route, runner.kernels.route = record, settle
    if any(map(Config(folder).reads, ("indexer_budget", "index_topk"))):
        settle_selection(runner, exact, flips)
    forced_logits(exact)
    return flips


def settle_selection(runner, exact, flips):
    """Likewise for an indexer's choice of groups of tokens. Each group that it chooses adds a flag."""
    exact_select, own_select, choices = exact.kernels.sparse.select, runner.kernels.sparse.select, []

    def record(*arguments):
        choices.append(exact_select(*arguments))
        return choices[-1]

    def settle(*arguments):
        own, chosen = own_select(*arguments), choices.pop(0)
        flips.extend((own[:, :, None] != chosen[:, None, :]).all(2).flatten().tolist())
        return chosen

    exact.kernels.sparse.select = record
    runner.kernels.sparse = copy.copy(runner.kernels.sparse)  # the tests share their native kernels
    runner.kernels.sparse.select = settle


@pytest.mark.parametrize(("kernels", "dtype", "tolerance"), [EXACT, TORCH, *NATIVE])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_matches_transformers(checkpoint, load, family, kernels, dtype, tolerance):
    folder = checkpoint(family)
    runner = load(folder, kernels, dtype)
    flips = settle_routing(runner, folder) if dtype == "bfloat16" else []
    assert error(forced_logits(runner), folder) < tolerance
    assert sum(flips) <= 0.06 * len(flips)


@pytest.mark.parametrize("lost", ["state", "window", "pages"])
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next", "nemotron_h", "granitemoehybrid"])
def test_a_lost_cache_fails_the_comparison(checkpoint, family, lost):
    runner = start(checkpoint(family), dtype="float32")
    pool = runner.pool
    parts = [pool.state(spec.name) for spec in runner.layout.states if spec.name.endswith(lost)]
    parts = parts or [pool.layer(0)]
    logits = forced_logits(runner, chunks=(40, 21), between=lambda: [part.zero_() for part in parts])
    assert error(logits, checkpoint(family)) > TORCH[2]


@pytest.mark.parametrize(
    "family",
    [
        *("gemma3", "gemma4", "gemma4_moe", "gpt_oss"),
        *("deepseek_v3", "mistral", "mixtral", "minimax_m2", "glm4_moe"),
    ],
)
def test_any_lost_page_of_any_layer_fails_the_comparison(checkpoint, family):
    runner = start(checkpoint(family), dtype="float32")
    windows = [part.window for part in runner.layout.parts for _ in range(part.num_layers)]
    assert len(windows) > 1
    # At token 40, a window covers some of both pages.
    for (layer, window), page in product(enumerate(windows), [1, 2]):
        table = window_pages_of(1) if window else pages_of(1)
        logits = forced_logits(runner, chunks=(40, 21), between=runner.pool.layer(layer)[table[page]].zero_)
        assert error(logits, checkpoint(family)) > TORCH[2]


@pytest.mark.parametrize(
    ("family", "mistake"),
    [
        ("gemma3", {"sliding_window": WINDOW - 1}),
        ("gemma3", {"sliding_window": WINDOW + 1}),
        ("gemma3", {"rope_local_base_freq": 5000.0}),
        ("gemma3", {"rope_theta": 300.0}),
        ("gemma3", {"rope_scaling": None}),
        ("gemma3", {"query_pre_attn_scalar": 32}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("deepseek_v3", {"rope_theta": 300.0}),
        ("deepseek_v3", {"rope_scaling": None}),
        ("deepseek_v3", {"topk_group": 4}),
        ("mistral", {"sliding_window": WINDOW - 1}),
        ("mistral", {"sliding_window": WINDOW + 1}),
        ("minimax_m2", {"rotary_dim": 32}),
        ("glm4_moe", {"use_qk_norm": False}),
        ("glm4_moe", {"partial_rotary_factor": 1}),
    ],
    ids=str,
)
def test_a_small_mistake_fails_the_comparison(checkpoint, tmp_path, family, mistake):
    folder = shutil.copytree(checkpoint(family), tmp_path / "model")
    edit_config(folder, **mistake)
    assert error(forced_logits(start(folder, dtype="float32")), checkpoint(family)) > TORCH[2]


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("old_names", [True, False], ids=["old names", "new names"])
def test_gemmas_text_model_is_found_beside_a_vision_tower(tmp_path, old_names, tied):
    folder = make_checkpoint("gemma3", tmp_path, tie_word_embeddings=tied)
    add_vision_tower(folder, old_names=old_names)
    assert Config(folder).unknown == []
    assert error(forced_logits(start(folder, dtype="float32")), folder) < EXACT[2]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = [
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    ("llama", {"rope_parameters": LLAMA3, "published": False, "head_dim": 24}),
    ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}, "num_key_value_heads": 4}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    ("qwen2", {"rope_parameters": YARN}),
    ("qwen2", {"rope_parameters": YARN | {"factor": None, "original_max_position_embeddings": 384}}),
    ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.3, "truncate": False, "beta_fast": 16}}),
    ("qwen3_moe", {"published": False, "norm_topk_prob": True, "decoder_sparse_step": 3}),
    ("qwen3_next", {"published": False, "norm_topk_prob": False, "attention_bias": True}),
    ("qwen3_5", {"tie_word_embeddings": True, "linear_conv_kernel_dim": 3}),
    ("qwen3_5", {"published": False, "partial_rotary_factor": 0.5}),
    ("qwen3_5_moe", {"published": False}),
    ("nemotron_h", {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "layer_norm_epsilon": 0.1}),
    ("nemotron_h", {"hybrid_override_pattern": "M-M", "time_step_limit": (0.5, 0.8)}),
    ("nemotron_h_moe", {"published": False, "norm_topk_prob": False}),
    ("nemotron_h_moe", {"moe_latent_size": 32, "mlp_bias": True}),
    ("granitemoehybrid", {"published": False, "position_embedding_type": "rope", "attention_bias": True}),
    ("granitemoehybrid", {"num_local_experts": 0, "mamba_proj_bias": True, "tie_word_embeddings": True}),
    ("gemma3", {"published": False, "attention_bias": True, "tie_word_embeddings": True}),
    ("gemma3", {"layer_types": ["full_attention"] + 3 * ["sliding_attention"], "rope_scaling": YARN}),
    ("gemma3", {"sliding_window_pattern": 6, "sliding_window": 5, "rope_scaling": None}),  # no full layer
    ("deepseek_v3", {"published": False, "rope_interleave": False, "attention_bias": True}),
    ("deepseek_v3", {"q_lora_rank": None, "rope_scaling": None, "n_group": 1, "topk_group": 1}),
    ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True, "rms_norm_eps": 0.1}),
    ("deepseek_v3", {"rope_scaling": YARN | {"mscale_all_dim": 1.0}, "norm_topk_prob": False}),
    ("deepseek_v3", {"rope_scaling": YARN, "first_k_dense_replace": 0, "n_shared_experts": 1}),
]


@pytest.mark.parametrize(
    ("family", "options"), VARIANTS, ids=lambda value: "-".join(value) if isinstance(value, dict) else value
)
def test_options_and_spellings_match_transformers(tmp_path, load, family, options):
    folder = make_checkpoint(family, tmp_path, **options)
    assert error(forced_logits(start(folder, dtype="float32")), folder) < EXACT[2]
    for kernels, dtype, tolerance in NATIVE[:1]:
        runner = load(folder, kernels, dtype)
        settle_routing(runner, folder)
        assert error(forced_logits(runner), folder) < tolerance


@pytest.mark.parametrize(("kernels", "dtype", "tolerance"), [EXACT, TORCH, *NATIVE])
def test_smollm_matches_transformers_on_average(smollm, load, kernels, dtype, tolerance):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    tokens = Tokenizer.load(smollm).encode_chat(question)
    logits = forced_logits(load(smollm, kernels, dtype), tokens, (20, len(tokens) - 22, 1, 1))
    reference = reference_logits(smollm, tokens)
    assert (logits - reference).abs().mean() < tolerance / 2.5
    assert logits[-1].argmax() == reference[-1].argmax()
