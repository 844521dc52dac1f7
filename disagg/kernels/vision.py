"""The kernels of vision towers, which a kernel set has as `kernels.vision`.

Each call takes the patches of one image, so its result depends on no other image. P is their number.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

# Takes a range of patches, and returns their attention over all the patches, as [range, heads * head_dim].
Attend = Callable[[slice], Tensor]


@dataclass(frozen=True)
class PatchAttentionSpec:
    """The shape and parameters of one attention layer of a tower.

    The layer's `qkv` input is all the query heads, then the key heads, then the value heads.
    """

    heads: int
    kv_heads: int
    head_dim: int  # even
    scale: float
    # With RoPE, a head is runs of twice this many elements, and a run's pairs are (i, i + pair_distance).
    pair_distance: int = 0
    norms: Tensor | None = None  # [3, head_dim] the RMSNorm weights of queries, keys and values
    eps: float = 0.0

    @property
    def input_width(self) -> int:
        """The number of columns of `qkv`."""
        return (self.heads + 2 * self.kv_heads) * self.head_dim


class Products(Protocol):
    """The matrix products of `Kernels`, with the same meanings."""

    def linear(self, x: Tensor, matrix: Any) -> Tensor: ...

    def logits(self, x: Tensor, matrix: Any) -> Tensor: ...

    def linear_add(self, residual: Tensor, x: Tensor, matrix: Any) -> None: ...


class VisionKernels(Protocol):
    @property
    def products(self) -> Products:
        """The products for a tower's layers: the set's own, or ones that are faster for many rows."""

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, *, fp32: bool = False
    ) -> Tensor:
        """Returns (x - mean) / sqrt(variance + eps) * weight + bias for each row of fp32 x.

        The result is contiguous. It is an activation, or with `fp32` unrounded.
        """

    def empty_rows(self, x: Tensor, count: int) -> Tensor:
        """Returns an uninitialized tensor like the activations `x`, but with `count` rows."""

    def gelu(self, x: Tensor, *, exact: bool = False) -> None:
        """Replaces the contiguous activation x with its GELU: the tanh approximation, unless `exact`."""

    def rotate(self, qkv: Tensor, spec: PatchAttentionSpec, rotary: Tensor) -> None:
        """Applies the heads' norms, if there are any, and then rotates Q and K, all in place.

        `rotary` is contiguous fp32 [P, 2, head_dim / 2]: the cos and sin of each pair of each patch.
        """

    def attention(self, qkv: Tensor, spec: PatchAttentionSpec) -> Attend:
        """Prepares an image's keys and values once, and returns the function that attends to them.

        That function reads `qkv`, which must not change meanwhile.
        """
