"""Qwen2 and Qwen2.5: Llama with a bias on queries, keys and values."""

from collections.abc import Iterator

from disagg.models.blocks import Block
from disagg.models.layers.attention import Attention
from disagg.models.layers.feed_forward import MLP
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load))


def _blocks(load: Loader) -> Iterator[Block]:
    for index, _ in enumerate(load.config.layer_types("full_attention")):
        layer = load / f"model.layers.{index}"
        yield Block(layer.norm("input_layernorm"), Attention(layer / "self_attn", bias=True))
        yield Block(layer.norm("post_attention_layernorm"), MLP(layer / "mlp"))
