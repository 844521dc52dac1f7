"""Gemma 4's text model: Gemma 3's blocks, with wider heads in the full layers and a scalar after each layer.

The last layers may read earlier layers' K and V. A model may have experts beside each MLP, or per-layer
embeddings. The audio tower is not read.
"""

from collections.abc import Iterator
from functools import partial

from disagg.models.blocks import Block, SandwichBlock
from disagg.models.layers.attention import Attention
from disagg.models.layers.feed_forward import MLP
from disagg.models.loader import Loader
from disagg.models.mixture_block import MixtureBlock
from disagg.models.model import Model
from disagg.models.per_layer import WIDTH, PerLayerBlock, PerLayerInputs, PerLayerStack


def build(load: Loader) -> Model:
    config = load.config
    cap = config.number("final_logit_softcapping") if config.flag("final_logit_softcapping") else None
    inputs = PerLayerInputs(load) if config.count(WIDTH) else None
    stack = partial(PerLayerStack, inputs=inputs) if inputs else None
    return Model(load, _blocks(load, inputs), embedding_scale=load.hidden**0.5, logit_cap=cap, stack=stack)


def _blocks(load: Loader, inputs: PerLayerInputs | None) -> Iterator[Block]:
    config, kinds = load.config, load.config.layer_types("sliding_attention", "full_attention")
    storing: dict[str, Attention] = {}  # the latest layer of each kind that has its own K and V
    for index, kind in enumerate(kinds):
        layer = load / f"model.layers.{index}"
        source = storing[kind] if index >= len(kinds) - config.count("num_kv_shared_layers") else None
        attention = _attention(layer / "self_attn", source, sliding=kind == "sliding_attention")
        storing[kind] = source or attention
        yield SandwichBlock(layer.norm("input_layernorm"), attention, layer.norm("post_attention_layernorm"))
        multiple = 2 if source and config.flag("use_double_wide_mlp") else 1
        mlp = MLP(layer / "mlp", activation="geglu", multiple=multiple)
        before, after = (layer.norm(f"{side}_feedforward_layernorm") for side in ("pre", "post"))
        block = partial(MixtureBlock, layer) if config.flag("enable_moe_block") else SandwichBlock
        scalar = layer.fp32_param(layer.read("layer_scalar", 1))
        yield block(before, mlp, after, None if inputs else scalar)
        if inputs:
            yield PerLayerBlock(layer, inputs, index, scalar)


def _attention(load: Loader, source: Attention | None, *, sliding: bool) -> Attention:
    config, bias = load.config, load.config.flag("attention_bias")
    attention = partial(
        Attention, load, bias=bias, output_bias=bias, norm_offset=0, scale=1, v_norm=True, source=source
    )
    if sliding:
        return attention(
            window=config.size("sliding_window"), rotary_base=config.number("rope_local_base_freq")
        )
    sizes = "num_global_key_value_heads", "global_head_dim"
    return attention(sizes=sizes, keys_are_values=config.flag("attention_k_eq_v"))
