"""The tower of Qwen3-VL, Qwen3.5 and Qwen4: interpolated positions, RoPE on two axes, and an MLP that merges.

Qwen3-VL also merges the results of some inner layers, which are its DeepStack features.
"""

import math
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from disagg.checkpoint.vision import Vision
from disagg.models.loader import Loader
from disagg.models.towers import layers
from disagg.models.towers.layers import LayerNorm
from disagg.models.towers.patches import Cutter, Grid
from disagg.models.towers.tower import Layer, Tower

_EPS = 1e-6


def build(load: Loader, vision: Vision) -> Tower:
    kernels, own = load.kernels, load / "model.visual"
    width, patch, frames = vision["hidden_size"], vision["patch_size"], vision["temporal_patch_size"]
    side = math.isqrt(vision["num_position_embeddings"])
    projection = layers.patch_projection(own, "patch_embed.proj", width, frames, patch, patch)
    positions = layers.position_table(own, "pos_embed.weight", side * side, width)
    listed = vision.options.get("deepstack_visual_indexes", [])
    features = {
        index: _Merger(own / f"deepstack_merger_list.{listed.index(index)}", vision, norms_merged=True)
        for index in range(vision["num_hidden_layers"])
        if index in listed
    }

    def embed(patches: Tensor, grid: Grid) -> Tensor:
        # An image is a video whose frames are all the same.
        residual = kernels.logits(kernels.pointwise.as_activation(patches).repeat(1, frames), projection)
        for (row, row_share), (column, column_share) in product(
            _taps(grid.rows, side), _taps(grid.columns, side)
        ):
            (rows, columns), shares = grid.spread(row, column), grid.spread(row_share, column_share)
            residual += kernels.embed(rows * side + columns, positions).mul_((shares[0] * shares[1])[:, None])
        return residual

    return Tower(
        load,
        Cutter(load, vision, patch, vision["spatial_merge_size"]),
        embed,
        [
            _layer(own / f"blocks.{index}", vision, features.get(index))
            for index in range(vision["num_hidden_layers"])
        ],
        _Merger(own / "merger", vision, norms_merged=False),
        rotary=partial(
            Grid.rotary, head_dim=width // vision["num_attention_heads"], base=vision["rope_theta"]
        ),
    )


def _taps(count: int, side: int) -> list[tuple[NDArray[np.int32], NDArray[np.float32]]]:
    """Returns the trained positions below and above each of `count` patches, with interpolation weights."""
    exact = np.linspace(0, side - 1, count)
    below, share = exact.astype(np.int32), (exact % 1).astype(np.float32)
    return [(below, 1 - share), (np.minimum(below + 1, side - 1), share)]


class _Merger:
    """An MLP from the patches of each token to the text model's width."""

    def __init__(self, load: Loader, vision: Vision, *, norms_merged: bool) -> None:
        """If `norms_merged`, the LayerNorm is over all of a token's patches, and otherwise over each."""
        self._kernels, self._merged = load.kernels, vision["hidden_size"] * vision["spatial_merge_size"] ** 2
        self._normed = self._merged if norms_merged else vision["hidden_size"]
        self._norm = LayerNorm(load / "norm", self._normed, _EPS)
        self._up = layers.matrix(load, "linear_fc1", self._merged, self._merged)
        self._down = layers.matrix(load, "linear_fc2", load.hidden, self._merged)

    def __call__(self, residual: Tensor) -> Tensor:
        normed = self._norm(residual.view(-1, self._normed))
        inner = self._kernels.linear(normed.view(-1, self._merged), self._up)
        self._kernels.vision.gelu(inner, exact=True)
        return self._kernels.logits(inner, self._down)


def _layer(load: Loader, vision: Vision, feature: _Merger | None) -> Layer:
    norms, mlp = ["norm1", "norm2"], ["mlp.linear_fc1", "mlp.linear_fc2"]
    layer = layers.biased_layer(
        load, vision, _EPS, norms=norms, qkv=["attn.qkv"], output="attn.proj", mlp=mlp
    )
    return layer._replace(feature=feature)
