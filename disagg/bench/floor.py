"""The floor, which is a step's min time: its bytes and FLOPs, at the hardware's measured rates."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from disagg.kernels.interface import Kernels
from disagg.kernels.native import NativeKernels, instruction_sets
from disagg.kernels.native.arena import PrivateArena
from disagg.kernels.weight import Weight
from disagg.models.outline import Outline
from disagg.protocol.step import Step

_MIB = 1 << 20
_PROBE_MIB = 512  # several times the size of any processor's cache


@dataclass(frozen=True)
class Machine:
    """The measured memory bandwidth and peak arithmetic rate of a device."""

    bandwidth: float  # bytes a second
    peak: float  # FLOP a second
    method: str  # how the two rates were measured, in words
    # Whether `bandwidth` counts a copy's reads and writes. If so, a state slot's bytes count twice too.
    counts_writes: bool = False

    def seconds(self, nbytes: float, flops: float) -> float:
        """Returns the roofline time of some work: that of its bytes or of its FLOPs, whichever is longer."""
        return max(nbytes / self.bandwidth, flops / self.peak)


def timed(action: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    action()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start


def measure_machine(device: torch.device, cores: Sequence[int]) -> Machine:
    """Measures the device's bandwidth and peak rate, each as the best of several tries.

    It times plain loops or torch's operations, and none of a model's kernels.
    """

    def best(*actions: Callable[[], object]) -> float:
        return min(timed(action, device) for action in actions)

    if device.type == "cpu" and instruction_sets():
        kernels = NativeKernels(instruction_sets()[0])
        kernels.use_cores(cores)
        read, multiply = kernels.bind("probe_read", "P3l"), kernels.bind("probe_peak", "l P")
        memory = PrivateArena().take(_PROBE_MIB * _MIB).memory.fill_(1)
        ways = product((1, 4, 8, 16), (False, True), range(2))
        reading = best(*(partial(read, memory.data_ptr(), _PROBE_MIB, n, ahead) for n, ahead, _ in ways))
        flops = torch.zeros((), dtype=torch.int64)
        multiplying = best(*[partial(multiply, 16 * len(cores), flops.data_ptr())] * 20)
        return Machine(len(memory) / reading, int(flops) / multiplying, f"bare {kernels.isa} loops")

    size, dtype = (8192, torch.bfloat16) if device.type == "cuda" else (1024, torch.float32)
    source = torch.ones(2 * _PROBE_MIB * _MIB, dtype=torch.uint8, device=device)
    copying = best(*[partial(torch.empty_like(source).copy_, source)] * 8)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    multiplying = best(*[partial(torch.matmul, matrix, matrix)] * 8)
    return Machine(
        2 * len(source) / copying, 2 * size**3 / multiplying, "torch's copy and matrix product", True
    )


class Tally:
    """A wrapper of a kernel set, which counts the weight bytes and multiplications of the calls to it.

    Unlike a model's outline, it knows which experts a step really chooses, and each stored matrix's format.
    """

    def __init__(self, kernels: Kernels[Any, Any]) -> None:
        self._kernels = kernels
        # The elements and bytes of a matrix, or of one expert, by the `id` of its handle.
        self._sizes: dict[int, tuple[int, int]] = {}
        self._weights = self._products = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernels, name)

    def floor(self, run: Callable[[], object], step: Step, model: Outline, machine: Machine) -> float:
        """Calls `run`, which must run `step`, and returns the step's floor in seconds.

        The floor is max(weight read, GEMMs) + max(cache read, attention).
        """
        self._weights = self._products = 0
        run()
        slot_bytes = model.layout.slot_bytes * (2 if machine.counts_writes else 1)
        cached = sum(model.chunk_bytes(item.start, item.end) + slot_bytes for item in step.inputs)
        attention = sum(model.attention_products(item.start, item.end) for item in step.inputs)
        return machine.seconds(self._weights, 2 * self._products) + machine.seconds(cached, 2 * attention)

    def _count(self, handle: object, read: int, used: int) -> None:
        """Counts `read` reads of a matrix from memory, and its products with `used` rows."""
        elements, nbytes = self._sizes[id(handle)]
        self._weights += read * nbytes
        self._products += used * elements

    def _measure(self, handle: Any, *weights: Weight) -> Any:
        """Records the elements and bytes of `weights` as the size of `handle`, and returns `handle`."""
        elements = sum(each.codes.numel() for each in weights)
        scales = sum(
            each.scales.numel() * (2 + (each.zeros is not None))
            for each in weights
            if each.scales is not None
        )
        self._sizes[id(handle)] = (
            elements,
            sum(each.codes.numel() * each.bits // 8 for each in weights) + scales,
        )
        return handle

    def matrix(self, weight: Weight, *args: Any, **options: Any) -> Any:
        return self._measure(self._kernels.matrix(weight, *args, **options), weight)

    def side_by_side(self, matrices: list[Any]) -> Any:
        elements, nbytes = zip(*(self._sizes[id(each)] for each in matrices), strict=True)
        self._sizes[id(whole := self._kernels.side_by_side(matrices))] = sum(elements), sum(nbytes)
        return whole

    def experts(self, up: Sequence[Weight], down: Sequence[Weight], *args: Any) -> Any:
        return self._measure(self._kernels.experts(up, down, *args), up[0], down[0])

    def head_matrices(self, weights: Tensor) -> Any:
        return self._measure(self._kernels.head_matrices(weights), Weight(weights.flatten(0, 1)))

    def linear_by_head(self, x: Tensor, matrices: Any) -> Tensor:
        self._count(matrices, 1, len(x))
        return self._kernels.linear_by_head(x, matrices)

    def linear(self, x: Tensor, matrix: Any) -> Tensor:
        self._count(matrix, 1, len(x))
        return self._kernels.linear(x, matrix)

    def norm_linear(self, x: Tensor, weight: Tensor, eps: float, matrix: Any) -> Tensor:
        self._count(matrix, 1, len(x))
        return self._kernels.norm_linear(x, weight, eps, matrix)

    def logits(self, x: Tensor, matrix: Any) -> Tensor:
        self._count(matrix, 1, len(x))
        return self._kernels.logits(x, matrix)

    def linear_add(self, residual: Tensor, x: Tensor, matrix: Any, *args: Any) -> None:
        self._count(matrix, 1, len(x))
        self._kernels.linear_add(residual, x, matrix, *args)

    def experts_add(self, residual: Tensor, x: Tensor, experts: Any, ids: Tensor, *args: Any) -> None:
        self._count(experts, len(set(ids.flatten().tolist())), ids.numel())
        self._kernels.experts_add(residual, x, experts, ids, *args)
