"""Qwen3-Next and Qwen3.5, dense or with experts: Gated DeltaNet, and gated attention every few layers.

Their RMSNorm weights are offsets from 1. Qwen3.5 has M-RoPE, which on text is the ordinary rotary embedding.
"""

from collections.abc import Iterator

from disagg.models.blocks import Block
from disagg.models.families.qwen3 import feed_forward
from disagg.models.layers.attention import Attention
from disagg.models.layers.recurrent import GatedDeltaNet
from disagg.models.loader import Loader
from disagg.models.model import Model
from disagg.models.prediction import Names, PredictionLayer


def build(load: Loader) -> Model:
    return Model(load, _blocks(load), norm_offset=1)


def prediction_layer(load: Loader, model: Model) -> PredictionLayer:
    blocks = _layer(load / "mtp.layers.0", 0, "full_attention", skips_first=True)
    names = Names("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm")
    return PredictionLayer(load / "mtp", model, blocks, names, norm_offset=1)


def _blocks(load: Loader) -> Iterator[Block]:
    for index, kind in enumerate(load.config.layer_types("linear_attention", "full_attention")):
        yield from _layer(load / f"model.layers.{index}", index, kind)


def _layer(load: Loader, index: int, kind: str, *, skips_first: bool = False) -> Iterator[Block]:
    norm, bias = load.norm("input_layernorm", offset=1), load.config.flag("attention_bias")
    if kind == "linear_attention":
        yield Block(norm, GatedDeltaNet(load / "linear_attn", fused=load.config.model_type == "qwen3_next"))
    else:
        attention = Attention(
            load / "self_attn",
            bias=bias,
            output_bias=bias,
            norm_offset=1,
            gated=True,
            skips_first=skips_first,
        )
        yield Block(norm, attention)
    yield Block(
        load.norm("post_attention_layernorm", offset=1), *feed_forward(load / "mlp", index, shared=True)
    )
