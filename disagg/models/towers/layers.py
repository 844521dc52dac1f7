"""The layers that towers share. Their matrices are whole on every rank, and ignore `--quantization`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from disagg.checkpoint.vision import Vision
from disagg.kernels.vision import PatchAttentionSpec
from disagg.kernels.weight import Weight
from disagg.models.loader import Linear, Loader
from disagg.models.towers.tower import Layer


def linear(load: Loader, name: str, outputs: int, inputs: int, *, bias: bool = True) -> Linear:
    """Returns one of a tower's projections, for `Loader.matrix`."""
    found = load.linear(name, outputs, bias, inputs, exact=True, replicated=True)
    return found._replace(spec=replace(found.spec, tower=True))


def matrix(load: Loader, name: str, outputs: int, inputs: int, *, bias: bool = True) -> Any:
    """Returns one of a tower's projections, packed."""
    return load.matrix([linear(load, name, outputs, inputs, bias=bias)])


def patch_projection(load: Loader, name: str, outputs: int, *window: int) -> Any:
    """Returns a convolution whose stride is its `window`, as a packed matrix with the channels innermost."""
    found = linear(load, name, outputs, 3 * torch.Size(window).numel())

    def read() -> Weight:
        return Weight(load.read(f"{name}.weight", outputs, 3, *window).movedim(1, -1).flatten(1))

    return load.matrix([found._replace(read=read)])


def position_table(load: Loader, name: str, *shape: int) -> Any:
    """Returns the tensor `name`, with all but its last axis flattened, as a table for `Kernels.embed`."""
    found = linear(load, name, torch.Size(shape[:-1]).numel(), shape[-1], bias=False)
    spec = replace(found.spec, embeds=True)
    return load.matrix([Linear(spec, lambda: Weight(load.read(name, *shape).flatten(0, -2)))])


class LayerNorm:
    def __init__(self, load: Loader, width: int, eps: float) -> None:
        self._vision, self._eps = load.kernels.vision, eps
        self._weight, self._bias = (load.fp32_param(load.read(name, width)) for name in ("weight", "bias"))

    def __call__(self, x: Tensor, *, fp32: bool = False) -> Tensor:
        return self._vision.layer_norm(x, self._weight, self._bias, self._eps, fp32=fp32)


def biased_layer(
    load: Loader, vision: Vision, eps: float, *, norms: list[str], qkv: list[str], output: str, mlp: list[str]
) -> Layer:
    """Returns a layer with LayerNorms before its attention and its GELU MLP, and biases everywhere.

    The keywords name its tensors. `qkv` has three projections, or one that stacks them.
    """
    width, inner, heads = vision["hidden_size"], vision["intermediate_size"], vision["num_attention_heads"]
    kernels, products, dim = load.kernels.vision, load.kernels.vision.products, width // heads
    attention_norm, mlp_norm = (LayerNorm(load / name, width, eps) for name in norms)
    inputs = load.matrix([linear(load, name, 3 * width // len(qkv), width) for name in qkv])
    out = matrix(load, output, width, width)
    up, down = matrix(load, mlp[0], inner, width), matrix(load, mlp[1], width, inner)

    def finish(rows: Tensor, attention: Tensor) -> None:
        products.linear_add(rows, attention, out)
        x = products.linear(mlp_norm(rows), up)
        kernels.gelu(x)
        products.linear_add(rows, x, down)

    spec = PatchAttentionSpec(heads, heads, dim, dim**-0.5, pair_distance=dim // 2)
    return Layer(spec, lambda rows: products.linear(attention_norm(rows), inputs), finish)
