"""The RMSNorms over all query heads and over all key heads, which a kernel set has as `kernels.joint_norm`.

They take two calls, between which tensor-parallel ranks exchange their mean squares. `qkv` is the output of
a projection, and `widths` are those of its first two sections: this rank's queries, and then its keys.
"""

from typing import Protocol

from torch import Tensor


class JointNormKernels(Protocol):
    def mean_squares(self, qkv: Tensor, widths: tuple[int, int]) -> Tensor:
        """Returns the mean square of each row's queries and that of its keys, as contiguous fp32 [T, 2]."""

    def normalize(
        self, qkv: Tensor, widths: tuple[int, int], squares: Tensor, weight: Tensor, eps: float
    ) -> None:
        """Divides each section by sqrt(mean square + eps) and multiplies it by `weight`, in place.

        `squares` is contiguous [ranks, T, 2]: every rank's `mean_squares`, which are averaged in rank order.
        `weight` is [sum(widths)].
        """
