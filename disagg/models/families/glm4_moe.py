"""GLM-4.5 to GLM-4.7: DeepSeek-V3's experts, after ordinary attention that rotates half of each head.

The prediction layer, which a checkpoint stores as one more layer, is not read.
"""

from collections.abc import Iterator

from disagg.models.blocks import Block
from disagg.models.families.deepseek_v3 import feed_forward_block
from disagg.models.layers.attention import Attention
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load))


def _blocks(load: Loader) -> Iterator[Block]:
    config = load.config
    bias, norm_offset = config.flag("attention_bias"), 0 if config.flag("use_qk_norm") else None
    for index, _ in enumerate(config.layer_types("full_attention")):
        layer = load / f"model.layers.{index}"
        attention = Attention(layer / "self_attn", bias=bias, norm_offset=norm_offset)
        yield Block(layer.norm("input_layernorm"), attention)
        dense = index < config.count("first_k_dense_replace")
        yield feed_forward_block(layer, dense=dense)
