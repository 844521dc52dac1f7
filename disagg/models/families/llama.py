"""Llama 2 and 3, and the many models with their layout, such as SmolLM2 and Idefics3's text model."""

from collections.abc import Iterator

from disagg.models.blocks import Block
from disagg.models.layers.attention import Attention
from disagg.models.layers.feed_forward import MLP
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load))


def _blocks(load: Loader) -> Iterator[Block]:
    bias, mlp_bias = load.config.flag("attention_bias"), load.config.flag("mlp_bias")
    for index, _ in enumerate(load.config.layer_types("full_attention")):
        layer = load / f"model.layers.{index}"
        attention = Attention(layer / "self_attn", bias=bias, output_bias=bias)
        yield Block(layer.norm("input_layernorm"), attention)
        yield Block(layer.norm("post_attention_layernorm"), MLP(layer / "mlp", bias=mlp_bias))
