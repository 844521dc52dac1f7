"""Kimi Linear: Kimi Delta Attention, latent attention without positions every few layers, and experts."""

from collections.abc import Iterator

from disagg.models.blocks import Block, Layer
from disagg.models.families.deepseek_v3 import experts
from disagg.models.layers.feed_forward import MLP, NUMBERED
from disagg.models.layers.latent import LatentAttention
from disagg.models.layers.recurrent import KimiDeltaAttention
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load))


def _blocks(load: Loader) -> Iterator[Block]:
    config, bias = load.config, load.config.flag("attention_bias")
    for index, kind in enumerate(config.layer_types("linear_attention", "full_attention")):
        layer = load / f"model.layers.{index}"
        norm, attention = layer.norm("input_layernorm"), layer / "self_attn"
        if kind == "linear_attention":
            yield Block(norm, KimiDeltaAttention(attention))
        else:
            yield Block(norm, LatentAttention(attention, bias=bias, rotary=False))
        dense = config.get("mlp_layer_types")[index] == "dense"
        yield Block(layer.norm("post_attention_layernorm"), *_feed_forward(layer, dense))


def _feed_forward(layer: Loader, dense: bool) -> list[Layer]:
    """Returns a layer's MLP or experts.

    The publisher stores an MLP in `mlp`, and experts in `block_sparse_moe`. transformers saves both in one of
    the two.
    """
    telling = "down_proj.weight" if dense else "gate.e_score_correction_bias"
    load = layer / ("block_sparse_moe" if f"block_sparse_moe.{telling}" in layer else "mlp")
    return [MLP(load)] if dense else experts(load, NUMBERED)
