"""Counts a model's weights from its config alone, so that a model that is too large is never downloaded."""

import math

from disagg.checkpoint.config import Config


def count_weights(config: Config, tokens: float = math.inf) -> int:
    """Returns the number of elements in a model's matrices.

    Only the experts that a batch of `tokens` tokens is expected to choose are counted: by default, all.
    Norms, biases and convolutions are left out, since they add well under a thousandth.
    """
    tables = 1 if config.flag("tie_word_embeddings") else 2
    rows = tables * config.size("vocab_size")
    for layer, kind in enumerate(config.layer_types()):
        if kind == "full_attention":
            rows += _attention(config)
        elif kind == "linear_attention":
            rows += _recurrent(config)
        rows += _feed_forward(config, layer, kind, tokens)
    return rows * config.size("hidden_size")


# Each function below returns a layer's number of weights, divided by the hidden size.


def _attention(config: Config) -> int:
    heads, gated = config.size("num_attention_heads"), config.family.module == "qwen3_5"
    return config.head_dim * ((2 + gated) * heads + 2 * config.size("num_key_value_heads", heads))


def _recurrent(config: Config) -> int:
    size = config.size
    if config.model_type == "nemotron_h":
        heads, keys = size("mamba_num_heads"), size("n_groups") * size("ssm_state_size")
        values = heads * size("mamba_head_dim")
    elif config.model_type == "granitemoehybrid":
        heads, keys = size("mamba_n_heads"), size("mamba_n_groups") * size("mamba_d_state")
        values = int(config.number("mamba_expand") * size("hidden_size"))
    elif config.family.module == "qwen3_5":
        heads = 2 * size("linear_num_value_heads")
        keys = size("linear_num_key_heads") * size("linear_key_head_dim")
        values = size("linear_num_value_heads") * size("linear_value_head_dim")
    else:
        return 0  # building the model refuses such a layer by name
    return heads + 2 * keys + 3 * values


def _feed_forward(config: Config, layer: int, kind: str, tokens: float) -> int:
    size = config.size

    def chosen(experts: int) -> int:
        """Returns how many distinct experts `tokens` tokens choose on average, under uniform routing."""
        passed_over = max(0, 1 - size("num_experts_per_tok") / experts) if experts else 0
        return round(experts * (1 - math.pow(passed_over, tokens)))

    if config.model_type == "granitemoehybrid":
        experts = size("num_local_experts") if config.get("num_local_experts") else 0
        return (
            3 * size("shared_intermediate_size") + experts + 3 * chosen(experts) * size("intermediate_size")
        )
    if config.model_type != "nemotron_h":
        if not config.has_experts(layer):
            return 3 * size("intermediate_size")
        shared = size("shared_expert_intermediate_size") if config.family.module == "qwen3_5" else 0
        return (
            3 * shared + size("num_experts") + 3 * chosen(size("num_experts")) * size("moe_intermediate_size")
        )
    if kind != "moe":
        return 2 * size("intermediate_size") if kind == "mlp" else 0
    experts, latent = size("n_routed_experts"), config.get("moe_latent_size") and size("moe_latent_size")
    routed = 2 * chosen(experts) * size("moe_intermediate_size")
    if latent:
        routed = routed * latent // size("hidden_size") + 2 * latent
    return experts + routed + 2 * size("moe_shared_expert_intermediate_size")
