"""Mistral and Mixtral: Llama with an optional sliding window in every layer, and in Mixtral with experts.

Mistral 3's vision tower is not read.
"""

from collections.abc import Iterator

from disagg.kernels.interface import RoutingSpec
from disagg.models.blocks import Block, Layer
from disagg.models.layers.attention import Attention
from disagg.models.layers.feed_forward import MLP, NUMBERED, Experts
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load))


def _blocks(load: Loader) -> Iterator[Block]:
    config = load.config
    window = 0 if config.get("sliding_window") is None else config.size("sliding_window")
    for index, _ in enumerate(config.layer_types("full_attention")):
        layer = load / f"model.layers.{index}"
        yield Block(layer.norm("input_layernorm"), Attention(layer / "self_attn", window=window))
        yield Block(layer.norm("post_attention_layernorm"), _feed_forward(layer))


def _feed_forward(layer: Loader) -> Layer:
    config = layer.config
    if not config.reads("num_local_experts"):
        return MLP(layer / "mlp")
    routing = RoutingSpec(config.size("num_experts_per_tok"), "softmax", normalize=True)
    count = config.size("num_local_experts")
    return Experts(experts_module(layer), count, routing, "intermediate_size", names=NUMBERED)


def experts_module(layer: Loader) -> Loader:
    """Returns the module of a layer's experts: the publisher's `block_sparse_moe`, or transformers' `mlp`."""
    return layer / ("mlp" if "mlp.gate.weight" in layer else "block_sparse_moe")
