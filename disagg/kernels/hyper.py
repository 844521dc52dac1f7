"""The kernels of hyper-connections, which a kernel set has as `kernels.hyper`.

The residual is `count` streams side by side: contiguous fp32 [T, count * hidden]. A block reads a gated mean
of the streams, and adds its output to each stream with a weight that depends on the token.
"""

from typing import NamedTuple, Protocol

from torch import Tensor


class Injection(NamedTuple):
    """A block's output. Stream i takes it times 2 * sigmoid(logits[:, i] / count)."""

    output: Tensor  # contiguous fp32 [T, hidden]
    logits: Tensor  # [T, count]


class HyperKernels(Protocol):
    def spread(self, x: Tensor, count: int) -> Tensor:
        """Returns `count` streams, each a copy of fp32 x [T, hidden]."""

    def inject(self, streams: Tensor, injection: Injection) -> None:
        """Adds a block's output to the streams, in place."""

    def norm(
        self, streams: Tensor, count: int, weight: Tensor, eps: float, first: Injection | None
    ) -> Tensor:
        """Returns the RMSNorm of each stream, with `weight` [count * hidden].

        It `inject`s `first` beforehand, with the same bits as that method.
        """

    def activate(self, x: Tensor, count: int) -> Tensor:
        """Returns SiLU(x / count)."""

    def mix(self, normed: Tensor, gates: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Returns the mean over the streams of normed * sigmoid(gates), and fp32 zeros of the mean's shape.

        Both inputs are contiguous [T, count * hidden]. The zeros are for the block to add its output to.
        """
