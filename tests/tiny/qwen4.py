"""Qwen4, dense and with experts. The indexer keeps 16 tokens, and so leaves out most of a test's context."""

import json

_COMMON = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "hc_count": 3,
    "hc_lowrank": 20,
    "indexer_n_heads": 12,  # with few heads, scores of 0 tie, and transformers breaks ties at will
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
_MIXTURE = _COMMON | {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "shared_expert_intermediate_size": 56,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 40,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 5,  # so that the last shard is shorter
}
FAMILIES = {"qwen4": ("qwen4_text", _COMMON), "qwen4_moe": ("qwen4_moe_text", _MIXTURE)}


def sensitive(name, tensor, generator):
    """Attention weighs enough for the indexer's choice to show, and the integers of hashing are kept."""
    import torch

    if name.endswith("o_proj.weight"):
        return 3 * torch.randn(tensor.shape, generator=generator) * tensor.shape[-1] ** -0.5
    return None if tensor.is_floating_point() else tensor


def publish(folder):
    """The text model beside a vision tower, with stacked experts, and indexed layers listed as full ones."""
    from tests.checkpoints import _publish_qwen3_5_weights

    text = json.loads((folder / "config.json").read_text())
    text["layer_types"] = [kind.replace("indexed", "full") for kind in text["layer_types"]]
    outer = {"model_type": text["model_type"].removesuffix("_text"), "vision_config": {"depth": 1}}
    config = outer | {"tie_word_embeddings": text["tie_word_embeddings"], "text_config": text}
    (folder / "config.json").write_text(json.dumps(config))
    _publish_qwen3_5_weights(folder)
    (folder / "generation_config.json").unlink()
