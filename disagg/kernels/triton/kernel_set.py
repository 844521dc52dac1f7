"""The kernel interface on Triton and cuBLAS. No call waits for the device, so a graph can hold any."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import linear_attn.triton as recurrent
from disagg.errors import DisaggError
from disagg.kernels.interface import (
    Activation,
    AttentionSpec,
    Batch,
    DeltaSpec,
    ExpertWeights,
    MambaSpec,
    RoutingSpec,
)
from disagg.kernels.torch_set import split_heads
from disagg.kernels.traits import TRAITS
from disagg.kernels.triton import matmul, routing
from disagg.kernels.triton.attention import attention
from disagg.kernels.triton.norm import normalize, ordered_sum
from disagg.kernels.triton.rope import rope_store
from disagg.kernels.triton.weights import Matrix, as_bytes, stored
from disagg.kernels.weight import MIDDLE, Weight
from linear_attn.triton.parts import INTERPRETED

Experts = tuple[Matrix, Matrix]  # up and down, each a stack of all the experts'


class TritonKernels:
    """Activations are in `dtype`, and sums in fp32.

    A single row skips cuBLAS: its step is bound by launches as much as by memory, and our kernel has the
    activation and the residual sum built in.
    """

    name = "triton"
    traits = TRAITS[name]
    isa = "cuda"
    packed_kv = False

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        if device.type == "cpu" and not INTERPRETED:
            raise DisaggError("the triton kernels need a GPU, or TRITON_INTERPRET=1 to run slowly on a CPU")
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            raise DisaggError("the triton kernels need compute capability 8.0 or later; try --kernels torch")
        self.dtype, self.device = dtype, device
        self.weight_bytes = 0

    def use_cores(self, cores: Sequence[int]) -> None:
        torch.set_num_threads(1)  # the host only launches

    def matrix(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        fp32: bool = False,
    ) -> Matrix:
        weight = Weight(Weight.of(weight).values()) if fp32 else Weight.of(weight)
        dtype = torch.float32 if fp32 else self.dtype
        dtypes = dtype if weight.kind == "float" else None, None, None, None, dtype, None
        tensors: Any = map(self._copy, (*stored(weight), bias, weight.order), dtypes)
        return Matrix(*tensors, activation, weight.kind, weight.group)  # type: ignore[call-arg]

    def side_by_side(self, matrices: list[Matrix]) -> list[Matrix]:
        return matrices

    def experts(self, up: ExpertWeights, down: ExpertWeights, activation: Activation) -> Experts:
        return self._stack(up, activation), self._stack(down, None)

    def _stack(self, weights: ExpertWeights, activation: Activation | None) -> Matrix:
        whole = self.matrix(Weight.stack([*map(Weight.of, weights)]), None, activation)
        return whole._replace(weight=whole.weight.unflatten(0, (len(weights), -1)))

    def _copy(self, tensor: Tensor | None, dtype: torch.dtype | None) -> Tensor | None:
        if tensor is None:
            return None
        copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=self.device).copy_(tensor)
        self.weight_bytes += copy.nbytes
        return copy

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        rows = table.weight.index_select(0, tokens).float()
        if table.scales is None or table.factors is None:
            return rows
        scales = table.scales.index_select(0, tokens) * table.factors.index_select(0, tokens)[:, None]
        return (rows - MIDDLE["int8"]) * scales.repeat_interleave(table.group, 1)[:, : rows.shape[1]]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return normalize(x, None, weight, x.shape[1], eps, False, self.dtype)

    def add_norm(self, x: Tensor, addends: Tensor, part: Tensor, weight: Tensor, eps: float) -> Tensor:
        return normalize(x, None, weight, x.shape[1], eps, False, self.dtype, addends, part)

    def ordered_sum(self, addends: Tensor) -> Tensor:
        return ordered_sum(addends)

    def linear(self, x: Tensor, matrix: Matrix | list[Matrix]) -> Tensor:
        if isinstance(matrix, list):
            return torch.cat([self.linear(x, each) for each in matrix], dim=1)
        if x.shape[0] == 1 or matrix.kind != "float":
            return _own_product(x, matrix, x.dtype)
        y = functional.linear(x, matrix.weight, matrix.bias)
        return matmul.activate(y, matrix.activation, matrix.outputs) if matrix.activation else y

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.shape[0] == 1 or matrix.kind != "float":
            return _own_product(x, matrix, torch.float32)
        if x.is_cpu or matrix.weight.dtype == torch.float32:
            y = torch.mm(x.float(), matrix.weight.float().T)
        else:
            y = torch.mm(x, matrix.weight.T, out_dtype=torch.float32)  # which only CUDA has
        return y if matrix.bias is None else y.add_(matrix.bias)

    def linear_add(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float = 1.0) -> None:
        if x.shape[0] == 1:
            matmul.vector_product(residual, x, matrix, scale=float(scale))
        else:
            routing.add_weighted(residual, self.linear(x, matrix), None, scale)

    def rope_store(self, qkv: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch) -> Tensor:
        return rope_store(qkv, spec, as_bytes(cache), batch)

    def attention(
        self, q: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch, gate: Tensor | None = None
    ) -> Tensor:
        return attention(q, spec, as_bytes(cache), batch, gate)

    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, batch: Batch
    ) -> Tensor:
        return recurrent.causal_conv(x=x, taps=taps, bias=bias, state=state, **_sequences(batch))

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, spec: DeltaSpec, state: Tensor, batch: Batch
    ) -> Tensor:
        keys = spec.key_heads, spec.key_dim
        q, k, v = split_heads(qkv, keys, keys, (spec.value_heads, spec.value_dim))
        return recurrent.gated_delta(
            q=q, k=k, v=v, a=a, b=b, rate=spec.rate, dt_bias=spec.dt_bias, state=state, **_sequences(batch)
        ).flatten(1)

    def mamba2(self, xbc: Tensor, dt: Tensor, spec: MambaSpec, state: Tensor, batch: Batch) -> Tensor:
        groups = spec.groups, spec.state_dim
        x, b, c = split_heads(xbc, (spec.heads, spec.head_dim), groups, groups)
        return recurrent.mamba2(
            x=x, b=b, c=c, dt=dt, rate=spec.rate, dt_bias=spec.dt_bias, skip=spec.skip,
            dt_limit=spec.dt_limit, state=state, **_sequences(batch),
        ).flatten(1)  # fmt: skip

    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gate_first: bool
    ) -> Tensor:
        return normalize(x, gate, weight, group, eps, gate_first, self.dtype)

    def route(self, logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
        return routing.route(logits, spec)

    def experts_add(
        self, residual: Tensor, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, scale: float = 1.0
    ) -> None:
        pairs, count = ids.numel(), experts[0].weight.shape[0]
        # Sorting pays once tokens begin to share experts.
        groups = matmul.group_by_expert(ids, count) if x.shape[0] > 1 and 4 * pairs > count else None
        for matrix in experts:
            out = x.new_empty(pairs, matrix.outputs)
            if groups:
                x = matmul.grouped_product(out, x, matrix, groups)
            else:
                x = matmul.vector_product(out, x, matrix, ids)
        routing.add_weighted(residual, x, weights, scale)

    def gated_add(self, residual: Tensor, x: Tensor, gate: Tensor) -> None:
        routing.add_weighted(residual, x, gate, 1.0, sigmoid=True)


def _own_product(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    out = x.new_empty(len(x), matrix.outputs, dtype=dtype)
    return (
        matmul.vector_product(out, x, matrix) if len(x) == 1 else matmul.grouped_product(out, x, matrix, None)
    )


def _sequences(batch: Batch) -> dict[str, Any]:
    return {name: getattr(batch, name) for name in ("starts", "slots", "fresh", "trial", "longest")}
