"""`HyperKernels` on csrc/hyper.c."""

from collections.abc import Callable

from torch import Tensor

from disagg.kernels.hyper import Injection
from linear_attn.runtime import Runtime, address, rows


class NativeHyper:
    def __init__(self, runtime: Runtime, bind: Callable[[str, str], Callable[..., None]]) -> None:
        self._runtime = runtime
        self._spread = bind("hyper_spread", "3l Pl P")
        self._norm = bind("hyper_norm", "3l P P Pl 2P d")
        self._activate = bind("hyper_activate", "3l Pl P")
        self._mix = bind("hyper_mix", "3l 4P")

    def spread(self, x: Tensor, count: int) -> Tensor:
        tokens, hidden = x.shape
        out = self._runtime.empty(tokens, count * hidden)
        self._spread(tokens, count, hidden, *rows("x", x, tokens, hidden), out.data_ptr())
        return out

    def inject(self, streams: Tensor, injection: Injection) -> None:
        self._norm(*_injecting(streams, injection.logits.shape[1], injection), 0, 0, 0.0)

    def norm(
        self, streams: Tensor, count: int, weight: Tensor, eps: float, first: Injection | None
    ) -> Tensor:
        tokens, width = streams.shape
        out = self._runtime.empty(tokens, width)
        self._norm(*_injecting(streams, count, first), address("weight", weight, width), out.data_ptr(), eps)
        return out

    def activate(self, x: Tensor, count: int) -> Tensor:
        tokens, width = x.shape
        out = self._runtime.empty(tokens, width)
        self._activate(tokens, count, width, *rows("x", x, tokens, width), out.data_ptr())
        return out

    def mix(self, normed: Tensor, gates: Tensor, count: int) -> tuple[Tensor, Tensor]:
        tokens, hidden = normed.shape[0], normed.shape[1] // count
        shape = tokens, count * hidden
        inputs = address("normed", normed, *shape), address("gates", gates, *shape)
        mean, zeros = self._runtime.empty(tokens, hidden), self._runtime.empty(tokens, hidden)
        self._mix(tokens, count, hidden, *inputs, mean.data_ptr(), zeros.data_ptr())
        return mean, zeros


def _injecting(streams: Tensor, count: int, injection: Injection | None) -> tuple[int, ...]:
    """Returns the fields of `struct hyper_norm` that precede `weight`."""
    tokens, hidden = streams.shape[0], streams.shape[1] // count
    fields = tokens, count, hidden, address("streams", streams, tokens, count * hidden)
    if injection is None:
        return *fields, 0, 0, 0
    output = address("output", injection.output, tokens, hidden)
    return *fields, output, *rows("logits", injection.logits, tokens, count)
