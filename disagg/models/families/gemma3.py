"""Gemma 3's text model: sliding-window attention, with full attention every few layers.

Each layer lies between two RMSNorms, whose weights are offsets from 1. The sliding layers have a RoPE base of
their own, and no RoPE scaling. The vision tower is not read.
"""

from collections.abc import Iterator
from functools import partial

from disagg.models.blocks import Block, SandwichBlock
from disagg.models.layers.attention import Attention
from disagg.models.layers.feed_forward import MLP
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load), norm_offset=1, embedding_scale=load.hidden**0.5)


def _blocks(load: Loader) -> Iterator[Block]:
    for index, kind in enumerate(load.config.layer_types("sliding_attention", "full_attention")):
        layer = load / f"model.layers.{index}"
        norm = partial(layer.norm, offset=1)
        attention = _attention(layer / "self_attn", sliding=kind == "sliding_attention")
        yield SandwichBlock(norm("input_layernorm"), attention, norm("post_attention_layernorm"))
        mlp = MLP(layer / "mlp", activation="geglu")
        yield SandwichBlock(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm"))


def _attention(load: Loader, *, sliding: bool) -> Attention:
    config = load.config
    bias = config.flag("attention_bias")
    return Attention(
        load,
        bias=bias,
        output_bias=bias,
        norm_offset=1,
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        window=config.size("sliding_window") if sliding else 0,
        rotary_base=config.number("rope_local_base_freq") if sliding else None,
    )
