"""LFM2, dense or with experts: gated short convolutions, and attention every few layers."""

from collections.abc import Iterator

from disagg.kernels.interface import RoutingSpec
from disagg.models.blocks import Block, Layer
from disagg.models.layers.attention import Attention
from disagg.models.layers.feed_forward import MLP, NUMBERED, Experts
from disagg.models.layers.recurrent import GatedConv
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load), norm="model.embedding_norm")


def _blocks(load: Loader) -> Iterator[Block]:
    for index, kind in enumerate(load.config.layer_types("conv", "full_attention")):
        layer = load / f"model.layers.{index}"
        mixer = GatedConv(layer / "conv") if kind == "conv" else _attention(layer / "self_attn")
        yield Block(layer.norm("operator_norm"), mixer)
        yield Block(layer.norm("ffn_norm"), _feed_forward(layer / "feed_forward", index))


def _attention(load: Loader) -> Layer:
    return Attention(load, norm_offset=0, output="out_proj", norms=("q_layernorm", "k_layernorm"))


def _feed_forward(load: Loader, index: int) -> Layer:
    config = load.config
    if not config.reads("num_experts") or index < config.count("num_dense_layers"):
        return MLP(load, names=NUMBERED)
    count = config.size("num_experts")
    routing = RoutingSpec(
        top_k=config.size("num_experts_per_tok"),
        score="sigmoid",
        normalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor"),
        bias=load.fp32_param(load.read("expert_bias", count)) if config.flag("use_expert_bias") else None,
    )
    return Experts(load, count, routing, names=NUMBERED)
