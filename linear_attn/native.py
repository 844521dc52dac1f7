"""The layers of `reference` in C. Results do not depend on the batch, the chunking or the thread count.

The module's functions use `torch.get_num_threads()` cores. `Layers` is for a caller that has its own
`Runtime`, and that checks a batch once, as `Sequences`, for many layers.
"""

import math
import os
import threading
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

from linear_attn.runtime import Rows, Runtime, address, rows

__all__ = ["Layers", "Scan", "Sequences", "causal_conv", "gated_conv", "gated_delta", "mamba2"]

_SEQUENCES = "l4P"  # the `struct` format of sequences.h's struct. Below, "Pl" is a `struct rows`
_SCAN = f"{_SEQUENCES} Pl Pl Pl P P 5l"  # the `struct` format of scan.h's `struct scan`
_NO_ROWS = 0, 0  # a `struct rows` whose data is NULL


class Sequences:
    """A batch's `starts`, `slots`, `fresh` and `trial` for `count` rows, validated for the C kernels.

    After any change to the values in those tensors, no kernel may run until `recheck` has passed.
    """

    def __init__(
        self, count: int, starts: Tensor, slots: Tensor, fresh: Tensor, trial: Tensor | None = None
    ) -> None:
        size = slots.numel()
        self.fields = (
            size,
            address("starts", starts, size + 1, dtype=torch.int32),
            address("slots", slots, size, dtype=torch.int32),
            address("fresh", fresh, size, dtype=torch.int32),
            address("trial", trial, size, dtype=torch.int32),
        )
        self._starts, self._slots, self._keep = starts.numpy(), slots.numpy(), (fresh, trial)
        self.count = count
        # The min number of slots among the states that this batch has been checked against.
        self._state_slots: int | None = None
        self.recheck()

    def recheck(self) -> None:
        """Checks the tensors' current values, also against every state that the batch was used with."""
        self.edges: list[int] = self._starts.tolist()
        if self.edges[0] != 0 or self.edges[-1] != self.count or self.edges != sorted(self.edges):
            raise ValueError(f"starts must rise from 0 to the number of rows, {self.count}")
        used = [
            slot for slot, (a, b) in zip(self._slots.tolist(), pairwise(self.edges), strict=True) if a < b
        ]
        self._distinct = len(set(used)) == len(used) and min(used, default=0) >= 0
        self._highest = max(used, default=-1)
        if self._state_slots:
            self._check_slots(self._state_slots)

    def _check_slots(self, count: int) -> None:
        if not self._distinct or self._highest >= count:
            raise ValueError(f"slots must be distinct, and among the state's {count}")
        self._state_slots = min(count, self._state_slots or count)

    def state(self, state: Tensor, dtype: torch.dtype, *shape: int) -> tuple[int, int]:
        """Checks `state` against `shape` and this batch's slots, and returns its address and slot stride."""
        found, strides = state.shape, state.stride()
        if found[1:] != shape or state.dtype is not dtype or not state.is_cpu:
            raise ValueError(f"state must be {dtype} with slots of {list(shape)} on the CPU")
        size = 1
        for length, stride in zip(reversed(shape), reversed(strides), strict=False):
            if stride != size and length > 1 and 0 not in shape:
                raise ValueError("each slot of the state must be contiguous")
            size *= length
        self._check_slots(found[0])
        return state.data_ptr(), strides[0]


class Scan:
    """The arguments that the gated delta rule and Mamba-2 have in common, and their output tensor.

    For Mamba-2, q is C, k is B and v is x. `sizes` is (key heads, value heads, key size, value size), against
    which the caller has already checked q, k and v.
    """

    def __init__(
        self,
        q: Rows,
        k: Rows,
        v: Rows,
        sizes: tuple[int, int, int, int],
        state: Tensor,
        sequences: Sequences,
        out: Tensor | None = None,
    ) -> None:
        key_heads, self.heads, key_dim, value_dim = sizes
        if min(sizes) < 1 or self.heads % key_heads:
            raise ValueError(f"{self.heads} heads cannot share {key_heads} key heads or groups")
        self.count, self.key_dim = sequences.count, key_dim
        shape = self.count, self.heads * value_dim
        self.out = torch.empty(shape, dtype=torch.float32) if out is None else out
        slots = sequences.state(state, torch.float32, self.heads, key_dim, value_dim)
        self.fields = (*sequences.fields, *q, *k, *v, address("out", self.out, *shape), *slots, *sizes)


class Layers:
    """The C kernels, bound to a `Runtime`. Inputs and results are flat fp32 rows, heads side by side."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        library = runtime.library()
        self._causal_conv = runtime.bind(library, "causal_conv", f"{_SEQUENCES} Pl Pl Pl 4P 4l")
        self._gated_delta = runtime.bind(library, "gated_delta", f"{_SCAN} Pl Pl 2P l")
        self._mamba2 = runtime.bind(library, "mamba2", f"{_SCAN} Pl 3P 2d")

    def causal_conv(
        self,
        x: Tensor,
        taps: Tensor,
        bias: Tensor | None,
        state: Tensor,
        sequences: Sequences,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Computes `causal_conv`, or `gated_conv` if `gates` has its `in_gate` and `out_gate`."""
        width, channels = taps.shape
        in_gate = rows("in_gate", gates[0], sequences.count, channels) if gates else _NO_ROWS
        out_gate = rows("out_gate", gates[1], sequences.count, channels) if gates else _NO_ROWS
        is_bf16 = state.dtype is torch.bfloat16
        out = self.runtime.empty(sequences.count, channels)
        self._causal_conv(
            *sequences.fields,
            *rows("x", x, sequences.count, channels),
            *in_gate,
            *out_gate,
            out.data_ptr(),
            address("taps", taps, width, channels),
            address("bias", bias, channels),
            *sequences.state(state, torch.bfloat16 if is_bf16 else torch.float32, width - 1, channels),
            *(is_bf16, width, channels),
        )
        return out

    def gated_delta(self, scan: Scan, a: Tensor, b: Tensor, rate: Tensor, dt_bias: Tensor) -> Tensor:
        count, heads, by_channel = scan.count, scan.heads, dt_bias.ndim == 2
        decays = (heads, scan.key_dim) if by_channel else (heads,)
        self._gated_delta(
            *scan.fields,
            *rows("a", a, count, math.prod(decays)),
            *rows("b", b, count, heads),
            address("rate", rate, heads),
            address("dt_bias", dt_bias, *decays),
            by_channel,
        )
        return scan.out

    def mamba2(
        self,
        scan: Scan,
        dt: Tensor,
        rate: Tensor,
        dt_bias: Tensor,
        skip: Tensor,
        dt_limit: tuple[float, float],
    ) -> Tensor:
        heads = scan.heads
        self._mamba2(
            *scan.fields,
            *rows("dt", dt, scan.count, heads),
            address("rate", rate, heads),
            address("dt_bias", dt_bias, heads),
            address("skip", skip, heads),
            *dt_limit,
        )
        return scan.out


_per_thread = threading.local()


def _layers() -> Layers:
    if not hasattr(_per_thread, "layers"):
        _per_thread.layers = Layers(Runtime())
    layers: Layers = _per_thread.layers
    layers.runtime.use_cores(sorted(os.sched_getaffinity(0))[: torch.get_num_threads()])
    return layers


def _flat(x: Tensor) -> Tensor:
    x = x.flatten(1).float()
    return x if x.stride(1) == 1 else x.contiguous()


def _run_scan(
    run: Callable[[Scan], Tensor], q: Tensor, k: Tensor, v: Tensor, state: Tensor, sequences: Sequences
) -> Tensor:
    if q.shape != k.shape or k.dim() != 3 or v.dim() != 3:
        shapes = ", ".join(str(list(x.shape)) for x in (q, k, v))
        raise ValueError(
            f"q, k and v (c, b and x) must be [rows, heads, size], the first two alike: {shapes}"
        )
    (_, key_heads, key_dim), (count, heads, value_dim) = k.shape, v.shape
    q, k, v = _flat(q), _flat(k), _flat(v)
    scan = Scan(
        rows("q", q, count, key_heads * key_dim),
        rows("k", k, count, key_heads * key_dim),
        rows("v", v, count, heads * value_dim),
        (key_heads, heads, key_dim, value_dim),
        state,
        sequences,
    )
    return run(scan).view(count, heads, value_dim)


def causal_conv(
    *,
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    state: Tensor,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    return _layers().causal_conv(_flat(x), taps, bias, state, Sequences(len(x), starts, slots, fresh, trial))


def gated_conv(
    *,
    x: Tensor,
    in_gate: Tensor,
    out_gate: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    state: Tensor,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    sequences = Sequences(len(x), starts, slots, fresh, trial)
    return _layers().causal_conv(_flat(x), taps, bias, state, sequences, (_flat(in_gate), _flat(out_gate)))


def gated_delta(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    rate: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    def run(scan: Scan) -> Tensor:
        return _layers().gated_delta(scan, _flat(a), _flat(b), rate, dt_bias)

    return _run_scan(run, q, k, v, state, Sequences(len(v), starts, slots, fresh, trial))


def mamba2(
    *,
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    rate: Tensor,
    dt_bias: Tensor,
    skip: Tensor,
    dt_limit: tuple[float, float],
    state: Tensor,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    def run(scan: Scan) -> Tensor:
        return _layers().mamba2(scan, _flat(dt), rate, dt_bias, skip, dt_limit)

    return _run_scan(run, c, b, x, state, Sequences(len(x), starts, slots, fresh, trial))
