"""`VisionKernels` in plain torch: the reference for the other sets."""

import torch
from torch import Tensor
from torch.nn import functional

from disagg.kernels.vision import Attend, PatchAttentionSpec, Products


class TorchVision:
    def __init__(self, dtype: torch.dtype, products: Products) -> None:
        self._dtype, self.products = dtype, products

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, *, fp32: bool = False
    ) -> Tensor:
        normed = functional.layer_norm(x, weight.shape, weight, bias, eps)
        return normed if fp32 else normed.to(self._dtype)

    def empty_rows(self, x: Tensor, count: int) -> Tensor:
        return x.new_empty(count, x.shape[1])

    def gelu(self, x: Tensor, *, exact: bool = False) -> None:
        x.copy_(functional.gelu(x.float(), approximate="none" if exact else "tanh"))

    def rotate(self, qkv: Tensor, spec: PatchAttentionSpec, rotary: Tensor) -> None:
        cos, sin = rotary.view(len(qkv), 2, 1, -1, spec.pair_distance).unbind(1)
        for number, heads in enumerate(_split(qkv, spec)):
            x = heads.float()
            if spec.norms is not None:
                x = functional.rms_norm(x, [spec.head_dim], spec.norms[number], spec.eps)
            if number < 2:  # values are not rotated
                first, second = torch.unflatten(x, 2, (-1, 2, spec.pair_distance)).unbind(3)
                x = torch.stack([first * cos - second * sin, second * cos + first * sin], 3).flatten(2)
            heads.copy_(x)

    def attention(self, qkv: Tensor, spec: PatchAttentionSpec) -> Attend:
        q, k, v = (heads.float().transpose(0, 1)[None] for heads in _split(qkv, spec))
        # With as many KV heads as query heads, torch has kernels that never hold all the scores.
        k, v = (each.repeat_interleave(spec.heads // spec.kv_heads, 1) for each in (k, v))

        def attend(patches: slice) -> Tensor:
            out = functional.scaled_dot_product_attention(q[:, :, patches], k, v, scale=spec.scale)
            return out[0].transpose(0, 1).flatten(1).to(self._dtype)

        return attend


def _split(qkv: Tensor, spec: PatchAttentionSpec) -> tuple[Tensor, ...]:
    """Returns views of Q, K and V, each as [P, its heads, head_dim]."""
    heads = torch.unflatten(qkv, 1, (-1, spec.head_dim))
    return heads.split_with_sizes([spec.heads, spec.kv_heads, spec.kv_heads], 1)
