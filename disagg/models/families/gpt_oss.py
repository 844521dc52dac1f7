"""gpt-oss: attention with sinks, in which sliding and full layers alternate, and experts with biases."""

from collections.abc import Iterator

from disagg.kernels.interface import RoutingSpec
from disagg.models.blocks import Block
from disagg.models.layers.attention import Attention
from disagg.models.layers.feed_forward import Experts
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load))


def _blocks(load: Loader) -> Iterator[Block]:
    config = load.config
    bias, count = config.flag("attention_bias"), config.size("num_local_experts")
    routing = RoutingSpec(config.size("num_experts_per_tok"), "softmax", normalize=True)
    for index, kind in enumerate(config.layer_types("sliding_attention", "full_attention")):
        layer = load / f"model.layers.{index}"
        window = config.size("sliding_window") if kind == "sliding_attention" else 0
        attention = Attention(layer / "self_attn", bias=bias, output_bias=bias, window=window, sinks=True)
        yield Block(layer.norm("input_layernorm"), attention)
        experts = Experts(
            layer / "mlp", count, routing, "intermediate_size", "clamped_swiglu", router="router", biased=True
        )
        yield Block(layer.norm("post_attention_layernorm"), experts)
