"""The residual stream of one forward pass, and the sums over tensor-parallel ranks that update it."""

from typing import Any

import torch
from torch import Tensor

from disagg.kernels.interface import FusesSums, Kernels
from disagg.models.parallel.collectives import Collectives


class Stream:
    """The fp32 residual stream [T, hidden], which is the same on every rank. Blocks update it in place.

    A rank computes only a part of a layer's output. The stream sums the ranks' parts, in rank order.
    """

    def __init__(self, values: Tensor, kernels: Kernels[Any, Any], ranks: Collectives, eps: float) -> None:
        self._values, self._kernels, self._ranks, self._eps = values, kernels, ranks, eps

    @property
    def values(self) -> Tensor:
        """The stream itself. A `FusedStream`'s lacks the latest `add`."""
        return self._values

    def norm(self, weight: Tensor) -> Tensor:
        """Returns the RMSNorm of the stream."""
        return self._kernels.rms_norm(self._values, weight, self._eps)

    def project(self, weight: Tensor, matrix: Any) -> Tensor:
        """Returns the product of `norm` and `matrix`, which a kernel set may compute in one pass."""
        return self._kernels.norm_linear(self._values, weight, self._eps, matrix)

    def part(self) -> Tensor:
        """Returns the tensor to which layers add this rank's part of their output, for `add`.

        Call it after `norm` or `project`. A single rank gets the stream itself, which leaves `add` no work.
        """
        return self._values if self._ranks.size == 1 else torch.zeros_like(self._values)

    def add(self, part: Tensor) -> None:
        """Adds all ranks' parts to the stream. `part` is the tensor that `part()` returned."""
        if self._ranks.size > 1:
            self._ranks.add(self._values, part)

    def zeros(self) -> Tensor:
        """Returns fp32 zeros in the stream's shape, to collect an output apart from the stream."""
        return self._kernels.zeros_like(self._values)

    def summed(self, part: Tensor) -> Tensor:
        """Returns the sum of all ranks' parts, apart from the stream. `part` came from `zeros`."""
        if self._ranks.size == 1:
            return part
        total = self.zeros()
        self._ranks.add(total, part)
        return total

    def add_normalized(self, output: Tensor, weight: Tensor, scalar: Tensor | None = None) -> None:
        """Adds the RMSNorm of a `summed` output to the stream, and then multiplies the stream by `scalar`."""
        self._kernels.norm_add(self._values, output, weight, self._eps, scalar)

    def finish(self) -> Tensor:
        """Returns the stream's values, with everything that was added. The stream must not be used again."""
        return self._values


class FusedStream(Stream):
    """A stream on several ranks that leaves each `add` to the next `norm`, which does both in one kernel.

    The ranks exchange their parts in the weights' dtype.
    """

    def __init__(self, values: Tensor, kernels: Kernels[Any, Any], ranks: Collectives, eps: float) -> None:
        super().__init__(values, kernels, ranks, eps)
        self._fusing: FusesSums = kernels  # type: ignore[assignment]  # `fuses_sums` has checked it
        self._part = torch.zeros_like(values, dtype=kernels.dtype)
        self._pending = self._part[None]  # the addends that the stream still lacks

    def norm(self, weight: Tensor) -> Tensor:
        x = self._fusing.add_norm(self._values, self._pending, self._part, weight, self._eps)
        self._pending = self._part[None]  # `add_norm` has zeroed the part
        return x

    def project(self, weight: Tensor, matrix: Any) -> Tensor:
        return self._kernels.linear(self.norm(weight), matrix)

    def part(self) -> Tensor:
        return self._part

    def add(self, part: Tensor) -> None:
        self._pending = self._ranks.addends(part, self._fusing.ordered_sum)

    def finish(self) -> Tensor:
        self._values += self._fusing.ordered_sum(self._pending)
        return self._values


def fuses_sums(kernels: Kernels[Any, Any], ranks: Collectives) -> bool:
    """Returns whether there are several ranks, and kernels that can fuse the sum over them into a norm."""
    return ranks.size > 1 and isinstance(kernels, FusesSums)
