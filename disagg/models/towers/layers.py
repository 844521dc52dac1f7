"""The layers that towers share. Their matrices are whole on every rank, and `--quantization` leaves them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from disagg.checkpoint.vision import Vision
from disagg.kernels.vision import PatchAttentionSpec
from disagg.kernels.weight import Weight
from disagg.models.loader import Linear, Loader
from disagg.models.towers.tower import Encoding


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


class AttentionBlock:
    """The first half of a vision transformer's layer: LayerNorm, attention with biases, and the residual."""

    def __init__(self, load: Loader, vision: Vision, norm: LayerNorm, qkv: list[str], output: str) -> None:
        """`qkv` names the three projections, or one that stacks them."""
        width, heads = vision["hidden_size"], vision["num_attention_heads"]
        dim = width // heads
        self._vision, self._norm = load.kernels.vision, norm
        self._spec = PatchAttentionSpec(heads, heads, dim, dim**-0.5, pair_distance=dim // 2)
        self._qkv = load.matrix([linear(load, name, 3 * width // len(qkv), width) for name in qkv])
        self._output = matrix(load, output, width, width)

    def __call__(self, image: Encoding) -> None:
        vision = self._vision
        qkv = vision.products.linear(self._norm(image.state), self._qkv)
        if image.rotary is not None:
            vision.rotate(qkv, self._spec, image.rotary)
        vision.products.linear_add(image.state, vision.attention(qkv, self._spec), self._output)


class MLPBlock:
    """The second half of a vision transformer's layer: LayerNorm, an MLP with GELU, and the residual."""

    def __init__(
        self,
        load: Loader,
        vision: Vision,
        norm: LayerNorm,
        up: str,
        down: str,
        feature: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        """`feature` makes a DeepStack feature from the block's result."""
        width, inner = vision["hidden_size"], vision["intermediate_size"]
        self._vision, self._norm, self._feature = load.kernels.vision, norm, feature
        self._up, self._down = matrix(load, up, inner, width), matrix(load, down, width, inner)

    def __call__(self, image: Encoding) -> None:
        inner = self._vision.products.linear(self._norm(image.state), self._up)
        self._vision.gelu(inner)
        self._vision.products.linear_add(image.state, inner, self._down)
        if self._feature:
            image.features.append(self._feature(image.state))
