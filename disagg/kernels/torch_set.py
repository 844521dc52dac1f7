"""The kernel interface in plain torch, on any device: the reference for the other sets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from disagg.kernels.interface import (
    ELSEWHERE,
    SWIGLU_ALPHA,
    SWIGLU_LIMIT,
    Activation,
    AttentionSpec,
    Batch,
    DeltaSpec,
    ExpertWeights,
    LatentSpec,
    MambaSpec,
    RoutingSpec,
)
from disagg.kernels.torch_hyper import TorchHyper
from disagg.kernels.torch_joint_norm import TorchJointNorm
from disagg.kernels.torch_lora import Experts, Matrix, TorchLora
from disagg.kernels.torch_ngram import TorchNgram
from disagg.kernels.torch_pages import angles_at, attend, rotate, store_entries
from disagg.kernels.torch_pointwise import TorchPointwise
from disagg.kernels.torch_sparse import TorchSparse
from disagg.kernels.torch_vision import TorchVision
from disagg.kernels.traits import TRAITS
from disagg.kernels.weight import Weight
from linear_attn import chunked


class TorchKernels:
    """The reference kernel set, which runs matrix products in `dtype` and everything else in fp32.

    Results may vary with the batch and the number of threads. Quantized weights are dequantized to `dtype` as
    they load.
    """

    name = "torch"
    traits = TRAITS[name]
    packed_kv = False
    sparse = TorchSparse()

    def __init__(self, dtype: torch.dtype = torch.bfloat16, device: torch.device | str = "cpu") -> None:
        self.dtype = dtype
        self.hyper, self.ngram = TorchHyper(dtype), TorchNgram(dtype)
        self.joint_norm = TorchJointNorm()
        self.pointwise = TorchPointwise(dtype)
        self.vision = TorchVision(dtype, self)
        self.device = torch.device(device)
        self.lora = TorchLora(dtype, self.device)
        if self.device.type == "cuda":
            self.isa = "sm_{}{}".format(*torch.cuda.get_device_capability(self.device))
        else:
            self.isa = torch.backends.cpu.get_cpu_capability().lower()

    def use_cores(self, cores: Sequence[int]) -> None:
        torch.set_num_threads(len(cores))

    def matrix(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        fp32: bool = False,
    ) -> Matrix:
        def copy(tensor: Tensor) -> Tensor:
            dtype = torch.float32 if fp32 else self.dtype
            return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

        return Matrix(copy(Weight.of(weight).values()), None if bias is None else copy(bias), activation)

    def side_by_side(self, matrices: list[Matrix]) -> Matrix:
        biases = [each.bias for each in matrices if each.bias is not None]
        return Matrix(
            torch.cat([each.weight for each in matrices]), torch.cat(biases) if biases else None, None
        )

    def experts(
        self,
        up: ExpertWeights,
        down: ExpertWeights,
        activation: Activation,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Experts:
        ups, downs = ([None] * len(up) if bias is None else bias.unbind() for bias in (up_bias, down_bias))
        return [
            (self.matrix(first, first_bias, activation), self.matrix(second, second_bias))
            for first, first_bias, second, second_bias in zip(up, ups, down, downs, strict=True)
        ]

    def head_matrices(self, weights: Tensor) -> Matrix:
        return self.matrix(weights)

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        rows = table.weight[tokens].float()
        self.lora.add_rows(rows, tokens, table)
        return rows * scale

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return (_normalize(x, eps) * weight).to(self.dtype)

    def zeros_like(self, residual: Tensor) -> Tensor:
        return torch.zeros_like(residual)

    def take_rows(self, residual: Tensor, indices: Tensor) -> Tensor:
        return residual.index_select(0, indices)

    def norm_add(
        self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, scalar: Tensor | None = None
    ) -> None:
        residual.add_(_normalize(x, eps) * weight)
        if scalar is not None:
            residual.mul_(scalar)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._linear(x, matrix, None)

    def norm_linear(self, x: Tensor, weight: Tensor, eps: float, matrix: Matrix) -> Tensor:
        return self.linear(self.rms_norm(x, weight, eps), matrix)

    def _linear(self, x: Tensor, matrix: Matrix, rows: Tensor | None) -> Tensor:
        """Computes `linear` of x, which has these `rows` of the batch, or all."""
        y = functional.linear(x.to(matrix.weight.dtype), matrix.weight, matrix.bias)
        self.lora.add_products(y, x, matrix, rows)
        if matrix.activation == "swiglu":
            gate, up = y.chunk(2, dim=1)
            return functional.silu(gate) * up
        if matrix.activation == "geglu":
            gate, up = y.chunk(2, dim=1)
            return functional.gelu(gate, approximate="tanh") * up
        if matrix.activation == "clamped_swiglu":
            gate, up = y.float().clamp(max=SWIGLU_LIMIT).chunk(2, dim=1)
            return (gate * (SWIGLU_ALPHA * gate).sigmoid() * (up.clamp(min=-SWIGLU_LIMIT) + 1)).to(y.dtype)
        return y.relu().square() if matrix.activation == "relu2" else y

    def linear_by_head(self, x: Tensor, matrices: Matrix) -> Tensor:
        heads = x.to(self.dtype).unflatten(1, (len(matrices.weight), -1))
        y = torch.einsum("thi,hoi->tho", heads, matrices.weight)
        self.lora.add_products(y, heads, matrices)
        return y.flatten(1)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self.linear(x, matrix).float()

    def linear_add(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float = 1.0) -> None:
        residual.add_(self.linear(x, matrix), alpha=scale)

    def rope_store(self, qkv: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch) -> Tensor:
        heads = qkv.unflatten(1, (-1, spec.head_dim))
        q, k = heads[:, : spec.heads], heads[:, spec.heads : spec.heads + spec.kv_heads]
        v = heads[:, -spec.kv_heads :]
        if spec.v_norm:
            v = _normalize(v, spec.eps)
        if spec.q_norm is not None:
            q = _normalize(q, spec.eps) * spec.q_norm
        if spec.k_norm is not None:
            k = _normalize(k, spec.eps) * spec.k_norm
        if spec.rotary is not None:
            angles = angles_at(spec.rotary, batch.positions, batch.rotary_offsets, spec.sections)
            q, k = rotate(q, angles, spec.pair_distance), rotate(k, angles, spec.pair_distance)
        if spec.inputs != "q":
            store_entries(torch.stack([k.float(), v.float()], dim=2), cache, batch.table(spec.window), batch)
        return torch.flatten(q, 1).to(self.dtype)

    def attention(
        self, q: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch, gate: Tensor | None = None
    ) -> Tensor:
        queries = q.to(self.dtype).unflatten(1, (spec.heads, spec.head_dim))
        options = (
            spec.window,
            spec.skips_first,
            spec.sinks,
            batch.last_visible if spec.bidirectional else None,
        )
        out = attend(queries, cache, batch, spec.scale, *options).flatten(1)
        return out if gate is None else out * gate.float().sigmoid()

    def latent_store(self, q: Tensor, kv: Tensor, spec: LatentSpec, cache: Tensor, batch: Batch) -> Tensor:
        latent, key = kv[:, None].split_with_sizes([spec.rank, spec.rotary_dim], dim=2)
        if spec.rotary is not None:
            angles = spec.rotary[batch.positions]
            q, key = rotate(q.unflatten(1, (spec.heads, -1)), angles).flatten(1), rotate(key, angles)
        entries = torch.cat([_normalize(latent, spec.eps) * spec.norm, key], dim=2)
        store_entries(entries[:, None], cache, batch.page_table, batch)
        return q.to(self.dtype)

    def latent_attention(
        self, q_latent: Tensor, q_rotary: Tensor, spec: LatentSpec, cache: Tensor, batch: Batch
    ) -> Tensor:
        queries = torch.cat(
            [q.to(self.dtype).unflatten(1, (spec.heads, -1)) for q in (q_latent, q_rotary)], 2
        )
        return attend(queries, cache, batch, spec.scale)[:, :, : spec.rank].flatten(1)

    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, batch: Batch
    ) -> Tensor:
        return chunked.causal_conv(x=x, taps=taps, bias=bias, state=state, **_sequences(batch))

    def gated_conv(
        self, bcx: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, batch: Batch
    ) -> Tensor:
        b, c, x = bcx.chunk(3, dim=1)
        return chunked.gated_conv(
            x=x, in_gate=b, out_gate=c, taps=taps, bias=bias, state=state, **_sequences(batch)
        )

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, spec: DeltaSpec, state: Tensor, batch: Batch
    ) -> Tensor:
        keys = spec.key_heads, spec.key_dim
        q, k, v = split_heads(qkv, keys, keys, (spec.value_heads, spec.value_dim))
        if spec.dt_bias.ndim == 2:
            (a,) = split_heads(a, (spec.value_heads, spec.key_dim))
        return chunked.gated_delta(
            q=q, k=k, v=v, a=a, b=b, rate=spec.rate, dt_bias=spec.dt_bias, state=state, **_sequences(batch)
        ).flatten(1)

    def mamba2(self, xbc: Tensor, dt: Tensor, spec: MambaSpec, state: Tensor, batch: Batch) -> Tensor:
        groups = spec.groups, spec.state_dim
        x, b, c = split_heads(xbc, (spec.heads, spec.head_dim), groups, groups)
        return chunked.mamba2(
            x=x, b=b, c=c, dt=dt, rate=spec.rate, dt_bias=spec.dt_bias, skip=spec.skip,
            dt_limit=spec.dt_limit, state=state, **_sequences(batch),
        ).flatten(1)  # fmt: skip

    def shift_rows(self, x: Tensor, kept: Tensor, state: Tensor, batch: Batch) -> Tensor:
        return shift_rows(x, kept, state, batch)

    def gated_norm(
        self,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        group: int,
        eps: float,
        gate_first: bool,
        *,
        sigmoid: bool = False,
    ) -> Tensor:
        gate = gate.float().sigmoid() if sigmoid else functional.silu(gate.float())
        groups = (x * gate if gate_first else x).unflatten(1, (-1, group))
        y = _normalize(groups, eps).flatten(1) * weight
        return (y if gate_first else y * gate).to(self.dtype)

    def route(self, logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
        scores = logits.softmax(1) if spec.score == "softmax" else logits.sigmoid()
        biased = scores if spec.bias is None else scores + spec.bias
        if spec.top_groups < spec.groups:
            grouped = biased.unflatten(1, (spec.groups, -1))
            best = _highest(grouped.topk(2).values.sum(2), spec.top_groups)
            barred = torch.ones_like(grouped[:, :, 0], dtype=torch.bool).scatter(1, best, False)
            biased = grouped.masked_fill(barred[:, :, None], -torch.inf).flatten(1)
        ids = _highest(biased, spec.top_k)
        weights = scores.gather(1, ids)
        if spec.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        if spec.expert_scales is not None:
            weights = weights * spec.expert_scales[ids]
        if held := spec.held:
            here = (ids >= held.start) & (ids < held.stop)
            ids, weights = torch.where(here, ids - held.start, ELSEWHERE), weights * here
        return ids.int(), weights * spec.scale

    def experts_add(
        self, residual: Tensor, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, scale: float = 1.0
    ) -> None:
        for expert in ids[ids != ELSEWHERE].unique().tolist():
            rows, choices = torch.where(ids == expert)
            up, down = experts[expert]
            y = (
                self._linear(self._linear(x[rows], up, rows), down, rows).float()
                * weights[rows, choices, None]
            )
            residual.index_add_(0, rows, y, alpha=scale)

    def gated_add(self, residual: Tensor, x: Tensor, gate: Tensor) -> None:
        residual.addcmul_(x, gate.sigmoid())


def split_heads(x: Tensor, *shapes: tuple[int, int]) -> list[Tensor]:
    """Splits the columns of x into consecutive parts, each as [T, heads, dim] with the row stride of x.

    `view` would change the row stride when x has a single row. Triton specializes a kernel on whether 16
    divides a stride, so a row alone would then run a different kernel than in a batch, and that kernel may
    sum in a different order.
    """
    parts, (row, column) = x.split_with_sizes([heads * dim for heads, dim in shapes], 1), x.stride()
    return [
        part.as_strided((len(x), heads, dim), (row, dim * column, column))
        for part, (heads, dim) in zip(parts, shapes, strict=True)
    ]


def shift_rows(x: Tensor, kept: Tensor, state: Tensor, batch: Batch) -> Tensor:
    """Computes `Kernels.shift_rows` for a batch without padding. No row depends on its batch."""
    x = x.to(state.dtype)
    shifted, firsts = x.roll(1, 0), batch.starts[:-1]
    shifted[firsts] = state[batch.slots].masked_fill_(batch.fresh[:, None] != 0, 0)
    state[batch.slots] = x[firsts + kept - 1]
    return shifted.float()


def _sequences(batch: Batch) -> dict[str, Any]:
    return {"starts": batch.starts, "slots": batch.slots, "fresh": batch.fresh, "trial": batch.trial}


def _normalize(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def _highest(values: Tensor, count: int) -> Tensor:
    """Returns the indices of each row's `count` highest values. Unlike `topk`, ties go to the lower index."""
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]
