"""DeepSeek-V3 and R1: latent attention, with an MLP in the first layers and experts in the others.

The prediction layer, which a checkpoint stores as one more layer, is not read.
"""

from collections.abc import Iterator

from disagg.models.blocks import Block, Layer
from disagg.models.layers.feed_forward import MLP, USUAL, Experts, Names, sigmoid_routing
from disagg.models.layers.latent import LatentAttention
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load))


def _blocks(load: Loader) -> Iterator[Block]:
    config = load.config
    bias, interleaved = config.flag("attention_bias"), config.flag("rope_interleave")
    for index, _ in enumerate(config.layer_types("full_attention")):
        layer = load / f"model.layers.{index}"
        attention = LatentAttention(layer / "self_attn", bias=bias, interleaved=interleaved)
        yield Block(layer.norm("input_layernorm"), attention)
        dense = index < config.count("first_k_dense_replace")
        yield feed_forward_block(layer, dense=dense)


def feed_forward_block(layer: Loader, *, dense: bool) -> Block:
    """Returns a layer's second block: an MLP if it is `dense`, and otherwise its experts."""
    layers = [MLP(layer / "mlp")] if dense else experts(layer / "mlp")
    return Block(layer.norm("post_attention_layernorm"), *layers)


def experts(load: Loader, names: Names = USUAL) -> list[Layer]:
    """Returns a layer's routed experts, whose projections have these `names`, and any shared ones."""
    count = load.config.size("n_routed_experts")
    layers: list[Layer] = [Experts(load, count, sigmoid_routing(load, count), fp32_router=True, names=names)]
    if shared := load.config.count("n_shared_experts"):
        layers.append(MLP(load / "shared_experts", "moe_intermediate_size", multiple=shared))
    return layers
