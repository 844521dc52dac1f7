"""MiniMax-M2: Mixtral with sigmoid routing, and with one RMSNorm over all query heads and one over all keys.

The prediction layers that its config declares are not read.
"""

from collections.abc import Iterator

from disagg.kernels.interface import RoutingSpec
from disagg.models.blocks import Block, Layer
from disagg.models.families.mistral import experts_module
from disagg.models.layers.feed_forward import NUMBERED, Experts
from disagg.models.layers.joint_norm import JointNormAttention
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load))


def _blocks(load: Loader) -> Iterator[Block]:
    for index, _ in enumerate(load.config.layer_types("full_attention")):
        layer = load / f"model.layers.{index}"
        yield Block(layer.norm("input_layernorm"), JointNormAttention(layer / "self_attn"))
        yield Block(layer.norm("post_attention_layernorm"), _experts(experts_module(layer)))


def _experts(load: Loader) -> Layer:
    count = load.config.size("num_local_experts")
    bias = load.fp32_param(load.read("e_score_correction_bias", count))
    routing = RoutingSpec(load.config.size("num_experts_per_tok"), "sigmoid", normalize=True, bias=bias)
    return Experts(load, count, routing, "intermediate_size", fp32_router=True, names=NUMBERED)
