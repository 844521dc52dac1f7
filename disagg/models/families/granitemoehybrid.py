"""Granite 4: each layer is Mamba-2 or attention, and then a shared MLP with or without experts.

The config also scales the embedding, the attention scores, each block's output and the logits.
"""

from collections.abc import Iterator

from disagg.kernels.interface import RoutingSpec
from disagg.models.blocks import Block, Layer
from disagg.models.layers.attention import Attention
from disagg.models.layers.feed_forward import MLP, Experts
from disagg.models.layers.recurrent import Mamba2
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(
        load,
        _blocks(load),
        embedding_scale=load.config.number("embedding_multiplier"),
        logit_divisor=load.config.number("logits_scaling"),
    )


def _blocks(load: Loader) -> Iterator[Block]:
    scale = load.config.number("residual_multiplier")
    for index, kind in enumerate(load.config.layer_types("linear_attention", "full_attention")):
        layer = load / f"model.layers.{index}"
        mixer = _mamba(layer / "mamba") if kind == "linear_attention" else _attention(layer / "self_attn")
        yield Block(layer.norm("input_layernorm"), mixer, scale=scale)
        experts = [_experts(layer / "block_sparse_moe")] if load.config.get("num_local_experts") else []
        fused = "input_linear", "output_linear"
        shared = MLP(layer / "shared_mlp", "shared_intermediate_size", fused=fused)
        yield Block(layer.norm("post_attention_layernorm"), *experts, shared, scale=scale)


def _attention(load: Loader) -> Layer:
    config = load.config
    bias, rotary = config.flag("attention_bias"), config.get("position_embedding_type") == "rope"
    scale = config.number("attention_multiplier")
    return Attention(load, bias=bias, output_bias=bias, rotary=rotary, scale=scale)


def _mamba(load: Loader) -> Layer:
    config = load.config
    head_dim = int(config.number("mamba_expand") * load.hidden) // config.size("mamba_n_heads")
    heads = load.heads("mamba_n_heads", head_dim)
    groups = load.heads("mamba_n_groups", config.size("mamba_d_state"), shared_by=heads)
    width, conv_bias = config.size("mamba_d_conv"), config.flag("mamba_conv_bias")
    return Mamba2(load, heads, groups, width=width, conv_bias=conv_bias, bias=config.flag("mamba_proj_bias"))


def _experts(load: Loader) -> Layer:
    count = load.config.size("num_local_experts")
    routing = RoutingSpec(load.config.size("num_experts_per_tok"), "softmax", normalize=True)
    if "router.weight" in load:  # a checkpoint that transformers saved has renamed the experts' tensors
        return Experts(load, count, routing, "intermediate_size", router="router")
    stacked = "input_linear.weight", "output_linear.weight"
    return Experts(load, count, routing, "intermediate_size", router="router.layer", stacked=stacked)
