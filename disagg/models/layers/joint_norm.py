"""Attention whose queries pass through one RMSNorm over all heads, and whose keys through another."""

import torch
from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.models.layers.attention import Attention
from disagg.models.loader import Loader


class JointNormAttention(Attention):
    """MiniMax-M2's attention. Ranks divide the heads, so they exchange two mean squares for each token.

    Every head has as many copies among the ranks as any other, so the mean of the ranks' means is the mean
    over all heads.
    """

    def __init__(self, load: Loader) -> None:
        super().__init__(load)
        self.ranks = load.ranks
        q = load.heads("num_attention_heads", self.spec.head_dim)
        k = load.heads("num_key_value_heads", self.spec.head_dim, shared_by=q)
        weights = q.take(load.read("q_norm.weight", q.whole)), k.take(load.read("k_norm.weight", k.whole))
        self.norm, self.norm_widths = load.fp32_param(torch.cat(weights)), (q.local, k.local)

    def _store_projected(self, qkv: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        kernels = self.kernels
        squares = self.ranks.stack(kernels.joint_norm.mean_squares(qkv, self.norm_widths))
        kernels.joint_norm.normalize(qkv, self.norm_widths, squares, self.norm, self.spec.eps)
        return kernels.rope_store(qkv, self.spec, self.parts[0].tensor, batch), None
