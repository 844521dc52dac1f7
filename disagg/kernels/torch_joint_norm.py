"""`JointNormKernels` in plain torch."""

import torch
from torch import Tensor


class TorchJointNorm:
    def mean_squares(self, qkv: Tensor, widths: tuple[int, int]) -> Tensor:
        sections = qkv[:, : sum(widths)].float().split_with_sizes(widths, 1)
        return torch.stack([section.square().mean(1) for section in sections], dim=1)

    def normalize(
        self, qkv: Tensor, widths: tuple[int, int], squares: Tensor, weight: Tensor, eps: float
    ) -> None:
        scales = (squares.mean(0) + eps).rsqrt().chunk(2, dim=1)
        sections = qkv[:, : sum(widths)].split_with_sizes(widths, 1)
        for section, scale, own in zip(sections, scales, weight.split_with_sizes(widths), strict=True):
            section.copy_(section * scale * own)
