"""`HyperKernels` in plain torch: the reference for the other sets."""

import torch
from torch import Tensor
from torch.nn import functional

from disagg.kernels.hyper import Injection


class TorchHyper:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def spread(self, x: Tensor, count: int) -> Tensor:
        return x.repeat(1, count)

    def inject(self, streams: Tensor, injection: Injection) -> None:
        output, logits = injection
        shares = 2 * (logits.float() / logits.shape[1]).sigmoid()
        streams += (shares[:, :, None] * output[:, None, :]).flatten(1)

    def norm(
        self, streams: Tensor, count: int, weight: Tensor, eps: float, first: Injection | None
    ) -> Tensor:
        if first:
            self.inject(streams, first)
        return normalize_streams(streams, count, weight, eps).flatten(1).to(self._dtype)

    def activate(self, x: Tensor, count: int) -> Tensor:
        return functional.silu(x.float() / count).to(self._dtype)

    def mix(self, normed: Tensor, gates: Tensor, count: int) -> tuple[Tensor, Tensor]:
        mean = torch.unflatten(normed.float() * gates.float().sigmoid(), 1, (count, -1)).mean(1)
        return mean.to(self._dtype), torch.zeros_like(mean)


def normalize_streams(x: Tensor, count: int, weight: Tensor, eps: float) -> Tensor:
    """Returns the RMSNorm of each of the `count` streams of x, as fp32 [T, count, hidden]."""
    each = torch.unflatten(x.float(), 1, (count, -1))
    return each * (each.square().mean(2, keepdim=True) + eps).rsqrt() * weight.view(count, -1)
