"""Qwen3, dense or with experts: Llama with normalized queries and keys.

Qwen3-VL adds M-RoPE, which on text is the ordinary rotary embedding, and DeepStack.
"""

from collections.abc import Iterator

from disagg.checkpoint.config import Config
from disagg.kernels.interface import RoutingSpec
from disagg.models.blocks import Block, Layer
from disagg.models.layers.attention import Attention
from disagg.models.layers.deepstack import DeepStack
from disagg.models.layers.feed_forward import MLP, Experts, GatedMLP
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load))


def _blocks(load: Loader) -> Iterator[Block]:
    bias = load.config.flag("attention_bias")
    for index, _ in enumerate(load.config.layer_types("full_attention")):
        layer = load / f"model.layers.{index}"
        attention = Attention(layer / "self_attn", bias=bias, output_bias=bias, norm_offset=0)
        yield Block(layer.norm("input_layernorm"), attention)
        norm = layer.norm("post_attention_layernorm")
        layers = feed_forward(layer / "mlp", index, shared=False)
        if load.config.model_type.startswith("qwen3_vl"):
            layers.append(DeepStack(load, index))
        yield Block(norm, *layers)


def feed_forward(load: Loader, index: int, *, shared: bool) -> list[Layer]:
    """Returns layer `index`'s MLP or experts, for Qwen3 and its successors. `shared` adds a shared expert."""
    config = load.config
    if not _has_experts(config, index):
        return [MLP(load)]
    count = config.size("num_experts")
    routing = RoutingSpec(config.size("num_experts_per_tok"), "softmax", config.flag("norm_topk_prob"))
    experts = Experts(load, count, routing)
    if not shared:
        return [experts]
    mlp = MLP(load / "shared_expert", "shared_expert_intermediate_size")
    return [experts, GatedMLP(load, mlp, "shared_expert_gate")]


def _has_experts(config: Config, index: int) -> bool:
    return (
        config.reads("num_experts")
        and config.get("num_experts") != 0
        and index not in config.get("mlp_only_layers", [])
        and (index + 1) % config.size("decoder_sparse_step", 1) == 0
    )
