"""`PointwiseKernels` in plain torch: the reference for the other sets."""

import torch
from torch import Tensor
from torch.nn import functional


class TorchPointwise:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def as_activation(self, x: Tensor) -> Tensor:
        return x.to(self._dtype)

    def geglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return (functional.gelu(gate.float(), approximate="tanh") * up).to(self._dtype)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)
