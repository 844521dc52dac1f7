"""`PointwiseKernels` on csrc/pointwise.c."""

from collections.abc import Callable

from torch import Tensor

from linear_attn.runtime import Runtime, address, rows


class NativePointwise:
    def __init__(self, runtime: Runtime, bind: Callable[[str, str], Callable[..., None]]) -> None:
        self._runtime = runtime
        self._geglu = bind("geglu", "2l Pl Pl P")
        self._soft_cap = bind("soft_cap", "l P d")

    def as_activation(self, x: Tensor) -> Tensor:
        return x

    def geglu(self, gate: Tensor, up: Tensor) -> Tensor:
        count, width = gate.shape
        inputs = *rows("gate", gate, count, width), *rows("up", up, count, width)
        out = self._runtime.empty(count, width)
        self._geglu(count, width, *inputs, out.data_ptr())
        return out

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._soft_cap(logits.numel(), address("logits", logits, *logits.shape), cap)
