"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3 with an indexer, which chooses the tokens that each token attends to.

The prediction layer, which a checkpoint stores as one more layer, is not read.
"""

from collections.abc import Iterator

from disagg.models.blocks import Block
from disagg.models.families.deepseek_v3 import feed_forward_block
from disagg.models.layers.indexed_latent import IndexedLatentAttention, LatestChoice
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load))


def _blocks(load: Loader) -> Iterator[Block]:
    config, bias, latest = load.config, load.config.flag("attention_bias"), LatestChoice()
    for index, _ in enumerate(config.layer_types("full_attention")):
        layer = load / f"model.layers.{index}"
        chooses = config.get("indexer_types")[index] == "full"
        attention = IndexedLatentAttention(layer / "self_attn", latest, chooses=chooses, bias=bias)
        yield Block(layer.norm("input_layernorm"), attention)
        dense = config.get("mlp_layer_types")[index] == "dense"
        yield feed_forward_block(layer, dense=dense)
