"""The kernel interface on Triton. No call waits for the device, so a CUDA graph can capture any of them."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

import linear_attn.triton as recurrent
from disagg.errors import DisaggError
from disagg.kernels.interface import (
    Activation,
    AttentionSpec,
    Batch,
    DeltaSpec,
    ExpertWeights,
    LatentSpec,
    MambaSpec,
    RoutingSpec,
)
from disagg.kernels.torch_set import split_heads
from disagg.kernels.traits import TRAITS
from disagg.kernels.triton import routing
from disagg.kernels.triton.attention import Attention
from disagg.kernels.triton.fp8 import as_bytes
from disagg.kernels.triton.hyper import TritonHyper
from disagg.kernels.triton.joint_norm import TritonJointNorm
from disagg.kernels.triton.lora import TritonLora
from disagg.kernels.triton.ngram import TritonNgram
from disagg.kernels.triton.norm import normalize, ordered_sum
from disagg.kernels.triton.pairs import Choices, arrange
from disagg.kernels.triton.pointwise import TritonPointwise
from disagg.kernels.triton.product import product
from disagg.kernels.triton.rope import latent_store, rope_store
from disagg.kernels.triton.shift import shift_rows
from disagg.kernels.triton.sparse import TritonSparse
from disagg.kernels.triton.tiles import Card, Tiles
from disagg.kernels.triton.vision import TritonVision
from disagg.kernels.triton.weights import Matrix, pack, table_rows
from disagg.kernels.weight import Weight
from linear_attn.triton.parts import INTERPRETED

Experts = tuple[Matrix, Matrix]  # the up and down projections, each with all the experts stacked


class TritonKernels:
    """The kernel set for NVIDIA GPUs, with activations in `dtype` and sums in fp32.

    A row's bits do not depend on the other rows of its batch.
    """

    name = "triton"
    traits = TRAITS[name]
    packed_kv = False

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        if device.type == "cpu" and not INTERPRETED:
            raise DisaggError("the triton kernels need a GPU, or TRITON_INTERPRET=1 to run slowly on a CPU")
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            raise DisaggError("the triton kernels need compute capability 8.0 or later; try --kernels torch")
        self.dtype, self.device = dtype, device
        self.card = Card.of(device)
        self.isa = (
            "Triton's interpreter"
            if INTERPRETED
            else f"sm_{self.card.architecture} under Triton {triton.__version__}"
        )
        self.tiles = Tiles(self.card, dtype)
        self.forms: dict[str, Matrix] = {}  # one loaded matrix for each `Matrix.form`, to tune tiles on
        self.weight_bytes = 0
        self.hyper, self.ngram = TritonHyper(dtype), TritonNgram(dtype, device)
        self.joint_norm = TritonJointNorm()
        self.lora = TritonLora(dtype, device, self.card)
        self.pointwise = TritonPointwise(dtype)
        self.vision = TritonVision(dtype, self)
        self._attention = Attention(self.card)
        self.sparse = TritonSparse(self._attention)

    def use_cores(self, cores: Sequence[int]) -> None:
        torch.set_num_threads(1)  # the CPU only launches kernels

    def matrix(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        fp32: bool = False,
    ) -> Matrix:
        if fp32:
            return self._load(Weight(Weight.of(weight).values()), bias, activation, torch.float32)
        return self._load(Weight.of(weight), bias, activation, self.dtype)

    def side_by_side(self, matrices: list[Matrix]) -> list[Matrix]:
        return matrices

    def experts(
        self,
        up: ExpertWeights,
        down: ExpertWeights,
        activation: Activation,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Experts:
        ups, downs = (Weight.stack([*map(Weight.of, weights)]) for weights in (up, down))
        first = self._load(ups, up_bias, activation, self.dtype, len(up))
        return first, self._load(downs, down_bias, None, self.dtype, len(up))

    def head_matrices(self, weights: Tensor) -> Matrix:
        return self._load(Weight(weights.flatten(0, 1)), None, None, self.dtype, len(weights), by_head=True)

    def _load(
        self,
        weight: Weight,
        bias: Tensor | None,
        activation: Activation | None,
        dtype: torch.dtype,
        experts: int = 1,
        *,
        by_head: bool = False,
    ) -> Matrix:
        codes, terms, group = pack(weight, dtype, fp8_cores=self.card.fp8_cores)
        words = [
            f"{experts} x" if experts > 1 else "",
            f"{weight.outputs // experts} x {weight.inputs}",
            f"{weight.kind}/{group} by" if weight.is_quantized else "",
            str(dtype).removeprefix("torch."),
            activation,
            "by head" if by_head else "",
        ]
        matrix = Matrix(
            weight=self._copy(codes, None if weight.is_quantized else dtype),
            terms=self._copy(terms),
            bias=self._copy(bias, dtype),
            order=self._copy(weight.order),
            activation=activation,
            format=weight.format,
            group=group,
            has_zeros=weight.zeros is not None,
            inputs=weight.inputs,
            experts=experts,
            by_head=by_head,
            form=" ".join(filter(None, words)),
        )
        self.forms.setdefault(matrix.form, matrix)  # a later one may be a passing copy of new weights
        return matrix

    def _copy(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> Any:
        if tensor is None:
            return None
        copy = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=self.device).copy_(tensor)
        self.weight_bytes += copy.nbytes
        return copy

    def embed(self, tokens: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        rows = table_rows(table, tokens, self.dtype)
        self.lora.add_to_embeddings(rows, tokens, table)
        return rows if scale == 1 else rows.mul_(scale)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return normalize(x, None, weight, x.shape[1], eps, False, self.dtype)

    def zeros_like(self, residual: Tensor) -> Tensor:
        return torch.zeros_like(residual)

    def take_rows(self, residual: Tensor, indices: Tensor) -> Tensor:
        return residual.index_select(0, indices)

    def norm_add(
        self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, scalar: Tensor | None = None
    ) -> None:
        normalize(x, None, weight, x.shape[1], eps, False, torch.float32, add_to=residual, scalar=scalar)

    def add_norm(self, x: Tensor, addends: Tensor, part: Tensor, weight: Tensor, eps: float) -> Tensor:
        return normalize(x, None, weight, x.shape[1], eps, False, self.dtype, addends, part)

    def ordered_sum(self, addends: Tensor) -> Tensor:
        return ordered_sum(addends)

    def linear(self, x: Tensor, matrix: Matrix | list[Matrix]) -> Tensor:
        if isinstance(matrix, list):
            return torch.cat([self.linear(x, each) for each in matrix], dim=1)
        return self._multiply(x.new_empty(len(x), matrix.outputs), x, matrix)

    def norm_linear(self, x: Tensor, weight: Tensor, eps: float, matrix: Matrix | list[Matrix]) -> Tensor:
        return self.linear(self.rms_norm(x, weight, eps), matrix)

    def linear_by_head(self, x: Tensor, matrices: Matrix) -> Tensor:
        return self._multiply(x.new_empty(len(x), matrices.heads * matrices.outputs), x, matrices)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x.new_empty(len(x), matrix.outputs, dtype=torch.float32), x, matrix)

    def linear_add(self, residual: Tensor, x: Tensor, matrix: Matrix, scale: float = 1.0) -> None:
        self._multiply(residual, x, matrix, scale=float(scale))

    def _multiply(
        self,
        out: Tensor,
        x: Tensor,
        matrix: Matrix,
        choices: Choices | None = None,
        scale: float | None = None,
        top_k: int = 1,
    ) -> Tensor:
        shrunk = self.lora.shrink(x, matrix, len(out), choices, top_k)
        return product(out, x, matrix, self.tiles.choose(matrix, len(out)), choices, scale, shrunk)

    def rope_store(self, qkv: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch) -> Tensor:
        return rope_store(qkv, spec, as_bytes(cache), batch)

    def attention(
        self, q: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch, gate: Tensor | None = None
    ) -> Tensor:
        return self._attention.over_heads(q, spec, as_bytes(cache), batch, gate)

    def latent_store(self, q: Tensor, kv: Tensor, spec: LatentSpec, cache: Tensor, batch: Batch) -> Tensor:
        return latent_store(q, kv, spec, as_bytes(cache), batch)

    def latent_attention(
        self, q_latent: Tensor, q_rotary: Tensor, spec: LatentSpec, cache: Tensor, batch: Batch
    ) -> Tensor:
        return self._attention.over_latents(q_latent, q_rotary, spec, as_bytes(cache), batch)

    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, batch: Batch
    ) -> Tensor:
        return recurrent.causal_conv(x=x, taps=taps, bias=bias, state=state, **_sequences(batch))

    def gated_conv(
        self, bcx: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, batch: Batch
    ) -> Tensor:
        b, c, x = bcx.chunk(3, dim=1)
        return recurrent.gated_conv(
            x=x, in_gate=b, out_gate=c, taps=taps, bias=bias, state=state, **_sequences(batch)
        )

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, spec: DeltaSpec, state: Tensor, batch: Batch
    ) -> Tensor:
        keys = spec.key_heads, spec.key_dim
        q, k, v = split_heads(qkv, keys, keys, (spec.value_heads, spec.value_dim))
        if spec.dt_bias.ndim == 2:
            (a,) = split_heads(a, (spec.value_heads, spec.key_dim))
        return recurrent.gated_delta(
            q=q, k=k, v=v, a=a, b=b, rate=spec.rate, dt_bias=spec.dt_bias, state=state, **_forms(batch)
        ).flatten(1)

    def mamba2(self, xbc: Tensor, dt: Tensor, spec: MambaSpec, state: Tensor, batch: Batch) -> Tensor:
        groups = spec.groups, spec.state_dim
        x, b, c = split_heads(xbc, (spec.heads, spec.head_dim), groups, groups)
        return recurrent.mamba2(
            x=x, b=b, c=c, dt=dt, rate=spec.rate, dt_bias=spec.dt_bias, skip=spec.skip,
            dt_limit=spec.dt_limit, state=state, **_forms(batch),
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
        return normalize(x, gate, weight, group, eps, gate_first, self.dtype, sigmoid=sigmoid)

    def route(self, logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
        return routing.route(logits, spec)

    def experts_add(
        self, residual: Tensor, x: Tensor, experts: Experts, ids: Tensor, weights: Tensor, scale: float = 1.0
    ) -> None:
        choices = arrange(ids, experts[0].experts)
        for matrix in experts:
            x = self._multiply(
                x.new_empty(ids.numel(), matrix.outputs), x, matrix, choices, top_k=ids.shape[1]
            )
        routing.add_weighted(residual, x, weights, scale)

    def gated_add(self, residual: Tensor, x: Tensor, gate: Tensor) -> None:
        routing.add_weighted(residual, x, gate, 1.0, sigmoid=True)


def _sequences(batch: Batch) -> dict[str, Any]:
    return {name: getattr(batch, name) for name in ("starts", "slots", "fresh", "trial", "longest")}


def _forms(batch: Batch) -> dict[str, Any]:
    """Returns a recurrence's batch arguments, including which sequences take the step or chunked form."""
    return _sequences(batch) | {"stepwise": batch.stepwise, "chunked": batch.chunked}
