"""The tower of Gemma 4: layers like its text model's, with RoPE on two axes. A token averages its patches.

The small models clip each projection's inputs and outputs to bounds that the checkpoint stores.
"""

from collections.abc import Callable
from functools import partial, reduce

import torch
from torch import Tensor

from disagg.checkpoint.vision import Vision
from disagg.kernels.vision import PatchAttentionSpec
from disagg.models.loader import Loader
from disagg.models.towers import layers
from disagg.models.towers.patches import Cutter, Grid
from disagg.models.towers.tower import Layer, Tower


def build(load: Loader, vision: Vision) -> Tower:
    kernels, own = load.kernels, load / "model.vision_tower"
    width, patch, merge = vision["hidden_size"], vision["patch_size"], vision["pooling_kernel_size"]
    side = vision["position_embedding_size"]
    projection = layers.matrix(own, "patch_embedder.input_proj", width, 3 * patch**2, bias=False)
    positions = layers.position_table(own, "patch_embedder.position_embedding_table", 2, side, width)
    standard = [
        own.fp32_param(own.read(name, width)) for name in ("std_bias", "std_scale") if vision["standardize"]
    ]
    to_text = text_projection(load / "model.embed_vision", vision, width)

    def embed(patches: Tensor, grid: Grid) -> Tensor:
        rows, columns = grid.places()
        residual = kernels.embed(columns, positions).add_(kernels.embed(rows + side, positions))
        kernels.linear_add(residual, kernels.pointwise.as_activation(patches.mul_(2).sub_(1)), projection)
        return residual

    def project(residual: Tensor) -> Tensor:
        # torch's own sum may change its order with the number of threads.
        pooled = reduce(torch.add, residual.view(-1, merge**2, width).unbind(1)) * (width**0.5 / merge**2)
        return to_text((pooled - standard[0]) * standard[1] if standard else pooled)

    cutter = Cutter(load, vision, patch, merge, max_patches=side)
    rotary = partial(Grid.rotary, head_dim=vision["head_dim"], base=vision["rope_theta"], columns_first=True)
    stack = [_layer(own / f"encoder.layers.{index}", vision) for index in range(vision["num_hidden_layers"])]
    return Tower(load, cutter, embed, stack, project, rotary)


def text_projection(load: Loader, vision: Vision, width: int) -> Callable[[Tensor], Tensor]:
    """Returns the end of both of Gemma 4's towers: an RMSNorm without weights, and a projection."""
    kernels, ones = load.kernels, load.fp32_param(torch.ones(width))
    projection = layers.matrix(load, "embedding_projection", load.hidden, width, bias=False)
    return lambda x: kernels.logits(kernels.rms_norm(x, ones, vision["rms_norm_eps"]), projection)


def _layer(load: Loader, vision: Vision) -> Layer:
    kernels, eps, attention = load.kernels, vision["rms_norm_eps"], load / "self_attn"
    width, inner, dim = vision["hidden_size"], vision["intermediate_size"], vision["head_dim"]
    heads, kv_heads = vision["num_attention_heads"], vision["num_key_value_heads"]
    before_attention, after_attention, before_mlp, after_mlp = (
        load.norm(f"{name}_layernorm", width)
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
    )
    head_norms = (
        attention.norm("q_norm", dim),
        attention.norm("k_norm", dim),
        load.fp32_param(torch.ones(dim)),
    )
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    inputs = [
        _Clipped(attention / f"{name}_proj", vision, count * dim, width) for name, count in counts.items()
    ]
    output = _Clipped(attention / "o_proj", vision, width, heads * dim)
    gate, up = (_Clipped(load / "mlp" / name, vision, inner, width) for name in ("gate_proj", "up_proj"))
    down = _Clipped(load / "mlp" / "down_proj", vision, width, inner)

    def qkv(rows: Tensor) -> Tensor:
        x = kernels.rms_norm(rows, before_attention, eps)
        return torch.cat([each(x) for each in inputs], dim=1)

    def finish(rows: Tensor, attended: Tensor) -> None:
        kernels.norm_add(rows, output(attended, fp32=True), after_attention, eps)
        x = kernels.rms_norm(rows, before_mlp, eps)
        x = kernels.pointwise.geglu(gate(x), up(x, fp32=True))
        kernels.norm_add(rows, down(x, fp32=True), after_mlp, eps)

    return Layer(
        PatchAttentionSpec(heads, kv_heads, dim, 1.0, dim // 4, torch.stack(head_norms), eps), qkv, finish
    )


class _Clipped:
    """A projection without a bias, whose inputs and outputs are clipped if the config says so."""

    def __init__(self, load: Loader, vision: Vision, outputs: int, inputs: int) -> None:
        self._products = load.kernels.vision.products
        self._matrix = layers.matrix(load, "linear", outputs, inputs, bias=False)
        names = (
            ("input_min", "input_max", "output_min", "output_max") if vision["use_clipped_linears"] else ()
        )
        self._bounds = [load.read(name).item() for name in names]

    def __call__(self, x: Tensor, *, fp32: bool = False) -> Tensor:
        multiply = self._products.logits if fp32 else self._products.linear
        if not self._bounds:
            return multiply(x, self._matrix)
        input_min, input_max, output_min, output_max = self._bounds
        return multiply(x.clamp(input_min, input_max), self._matrix).clamp_(output_min, output_max)
