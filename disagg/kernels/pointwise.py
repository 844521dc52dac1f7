"""The kernels that treat each element alone, which a kernel set has as `kernels.pointwise`."""

from typing import Protocol

from torch import Tensor


class PointwiseKernels(Protocol):
    def as_activation(self, x: Tensor) -> Tensor:
        """Returns fp32 x in the dtype that the set's products take. The result may be x itself."""

    def geglu(self, gate: Tensor, up: Tensor) -> Tensor:
        """Returns GELU(gate) * up, with GELU's tanh approximation. `up` is fp32."""

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Replaces contiguous fp32 `logits` with cap * tanh(logits / cap)."""
