"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without positions, an MLP or experts."""

import json
from collections.abc import Iterator

from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.models.blocks import Block, Layer
from disagg.models.layers.attention import Attention
from disagg.models.layers.feed_forward import MLP, Experts, LatentExperts, sigmoid_routing
from disagg.models.layers.recurrent import Mamba2
from disagg.models.loader import Loader
from disagg.models.model import Model
from disagg.models.prediction import Names, PredictionLayer


def build(load: Loader) -> Model:
    kinds = load.config.layer_types("linear_attention", "full_attention", "mlp", "moe")
    return Model(load, _blocks(load / "model.layers", kinds), norm="model.norm_f")


def prediction_layer(load: Loader, model: Model) -> PredictionLayer:
    """Loads Nemotron 3's prediction layer. Its first block's module has the join, and its last the norm."""
    first, *others = kinds = _prediction_kinds(load.config)
    if first != "full_attention" or not {*others} <= {"mlp", "moe"}:
        raise DisaggError(f"config.json: a prediction layer of {', '.join(kinds)} is not implemented")
    load /= "mtp.layers"
    names = Names("0.enorm", "0.hnorm", "0.eh_proj", f"{len(others)}.final_layernorm")
    return PredictionLayer(load, model, _blocks(load, kinds, skips_first=True), names)


def _prediction_kinds(config: Config) -> list[str]:
    """Returns the kinds of the prediction layer's blocks, by default attention and experts."""
    listed = config.inert("mtp_hybrid_override_pattern") or config.inert("mtp_layers_block_type") or "*E"
    if not isinstance(listed, str | list):
        raise DisaggError(f"config.json: {json.dumps(listed)} lists no blocks of a prediction layer")
    return config.layer_kinds(listed)


def _blocks(load: Loader, kinds: list[str], *, skips_first: bool = False) -> Iterator[Block]:
    for index, kind in enumerate(kinds):
        layer = load / str(index)
        yield Block(layer.norm("norm"), *_mixer(layer / "mixer", kind, skips_first))


def _mixer(load: Loader, kind: str, skips_first: bool) -> list[Layer]:
    config = load.config
    bias = config.flag("mlp_bias")
    if kind == "full_attention":
        return [Attention(load, rotary=False, skips_first=skips_first)]
    if kind == "mlp":
        return [MLP(load, activation="relu2", bias=bias)]
    if kind == "moe":
        shared = MLP(load / "shared_experts", "moe_shared_expert_intermediate_size", "relu2", bias=bias)
        return [_experts(load, bias), shared]
    heads = load.heads("mamba_num_heads", config.size("mamba_head_dim"))
    groups = load.heads("n_groups", config.size("ssm_state_size"), shared_by=heads)
    width, conv_bias = config.size("conv_kernel"), config.flag("use_conv_bias")
    return [Mamba2(load, heads, groups, width=width, conv_bias=conv_bias, bias=config.flag("use_bias"))]


def _experts(load: Loader, bias: bool) -> Layer:
    config = load.config
    count = config.size("n_routed_experts")
    routing = sigmoid_routing(load, count)
    latent = config.size("moe_latent_size") if config.get("moe_latent_size") else None
    mixture = Experts(load, count, routing, activation="relu2", latent=latent, fp32_router=True)
    return LatentExperts(load, mixture, latent, bias) if latent else mixture
