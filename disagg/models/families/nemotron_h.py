"""Nemotron-H and Nemotron 3: each layer is Mamba-2, attention without positions, an MLP or experts."""

from collections.abc import Iterator

from disagg.models.blocks import Block, Layer
from disagg.models.layers.attention import Attention
from disagg.models.layers.feed_forward import MLP, Experts, LatentExperts, sigmoid_routing
from disagg.models.layers.recurrent import Mamba2
from disagg.models.loader import Loader
from disagg.models.model import Model


def build(load: Loader) -> Model:
    return Model(load, _blocks(load), norm="model.norm_f")


def _blocks(load: Loader) -> Iterator[Block]:
    for index, kind in enumerate(load.config.layer_types("linear_attention", "full_attention", "mlp", "moe")):
        layer = load / f"model.layers.{index}"
        yield Block(layer.norm("norm"), *_mixer(layer / "mixer", kind))


def _mixer(load: Loader, kind: str) -> list[Layer]:
    config = load.config
    bias = config.flag("mlp_bias")
    if kind == "full_attention":
        return [Attention(load, rotary=False)]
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
