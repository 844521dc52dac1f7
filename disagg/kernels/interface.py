"""What a model needs from a kernel set. T is the tokens of a flat batch, and S its sequences.

The residual stream and the logits are fp32. Every other activation has whatever dtype the kernel set
likes: a model only slices such a tensor's columns and hands it back. Inputs are [T, width] with
adjacent columns and any row stride. Small parameters (norm weights, biases, taps) are contiguous fp32.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from disagg.kernels.traits import Traits
from disagg.kernels.weight import Weight

ExpertWeights = Sequence[Weight] | Tensor
Activation = Literal["swiglu", "relu2"]

M = TypeVar("M")  # a weight matrix, in the kernel set's own layout
E = TypeVar("E")  # one layer's experts, likewise


@dataclass(frozen=True)
class Batch:
    """Where each token belongs. The tensors are contiguous int32 on the kernels' device.

    A sequence with no rows is padding, and so is a row from `starts[-1]` on, whose position is -1.
    Padding changes no page and no slot. Only the Triton kernels are given any, and then `longest`,
    `stepwise_rows` and `chunked` are only upper bounds.

    A kernel set with two forms gives a prompt's rows the chunked form, and an answer's the step form.
    """

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    sequences: Tensor  # [T] the sequence of each row
    starts: Tensor  # [S + 1] sequence s has rows starts[s] to starts[s + 1]
    lengths: Tensor  # [S] tokens in the cache once this step has stored its own
    page_table: Tensor  # [S, most pages]; entries past a sequence's length name any page
    slots: Tensor  # [S]; 0 for a model without state
    fresh: Tensor  # [S] 1 where the sequence starts at position 0, so its slot's contents are ignored
    stepwise: Tensor  # [S] 1 where the rows are an answer's, and 0 where they are a prompt's
    longest: int  # the most rows of one sequence
    stepwise_rows: int  # no row from this one on is an answer's
    chunked: bool  # whether any row is a prompt's
    trial: Tensor | None = None  # [S] 1 where the sequence has drafts, so its slot is read and not written


@dataclass(frozen=True)
class AttentionSpec:
    """One attention layer. Its `qkv` input is all the query heads, then the key heads, then the values."""

    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    scale: float
    rotary: Tensor | None  # fp32 [positions, 2, rotary_dim / 2]: cos, sin. Pairs are (i, i + rotary_dim / 2)
    q_norm: Tensor | None = None  # [head_dim] RMSNorm weights, applied before the rotation
    k_norm: Tensor | None = None
    eps: float = 0.0


@dataclass(frozen=True)
class DeltaSpec:
    """One Gated DeltaNet layer. Its `qkv` input is all the query heads, then the keys, then the values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    rate: Tensor  # [value_heads] -exp(A_log)
    dt_bias: Tensor  # [value_heads]


@dataclass(frozen=True)
class MambaSpec:
    """One Mamba-2 layer. Its `xbc` input is all the heads of x, then the groups of B, then those of C."""

    heads: int
    groups: int
    head_dim: int
    state_dim: int
    rate: Tensor  # [heads] -exp(A_log)
    dt_bias: Tensor  # [heads]
    skip: Tensor  # [heads] D
    dt_limit: tuple[float, float]


@dataclass(frozen=True)
class RoutingSpec:
    """How router logits choose experts. Ties go to the lower index."""

    top_k: int
    score: Literal["softmax", "sigmoid"]
    normalize: bool  # the chosen scores are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    bias: Tensor | None = None  # [experts] added to the scores for the choice alone
    groups: int = 1  # only the `top_groups` groups whose two best scores sum highest are eligible
    top_groups: int = 1


class Kernels(Protocol[M, E]):
    name: str
    traits: Traits
    isa: str  # what the set was compiled for; workers that differ in it can give different tokens
    dtype: torch.dtype  # of unquantized weights, K, V and convolution windows
    device: torch.device
    packed_kv: bool  # whether pages have `CacheLayout(packed=True)`'s order

    def use_cores(self, cores: Sequence[int]) -> None:
        """Run later calls on these cores. It is cheap, and changes no result of the native kernels."""

    def matrix(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        fp32: bool = False,
    ) -> M:
        """Copy a weight on the CPU. For "swiglu" it is gate above up.

        With `fp32` it is not rounded to `dtype`. Such a matrix has no bias, and is for `logits` alone.
        A set may round a quantized matrix's inputs to int8, with scales for each row alone.
        """

    def side_by_side(self, matrices: list[M]) -> M:
        """A matrix for `linear` alone, whose outputs are those of several in different formats."""

    def experts(self, up: ExpertWeights, down: ExpertWeights, activation: Activation) -> E:
        """Copy each expert's matrices. All of `up` are alike, and so are all of `down`. None has an order."""

    def embed(self, tokens: Tensor, table: M) -> Tensor:
        """Rows of a matrix in fp32, so that tied weights are held once. It is float, or symmetric int8."""

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """x / sqrt(mean(x^2) + eps) * weight, of the fp32 residual stream."""

    def linear(self, x: Tensor, matrix: M) -> Tensor:
        """activation(x @ weight.T + bias)."""

    def logits(self, x: Tensor, matrix: M) -> Tensor:
        """x @ weight.T + bias in contiguous fp32."""

    def linear_add(self, residual: Tensor, x: Tensor, matrix: M, scale: float = 1.0) -> None:
        """residual += scale * (x @ weight.T + bias)."""

    def rope_store(self, qkv: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch) -> Tensor:
        """Normalize and rotate Q and K, write K and V to `cache` (`KVPool.layer`), and return Q.

        In an e4m3 cache they have no scale, and saturate.
        """

    def attention(
        self, q: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch, gate: Tensor | None = None
    ) -> Tensor:
        """Causal attention over the pages, times sigmoid(gate). Unwritten cache entries may be NaN."""

    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, batch: Batch
    ) -> Tensor:
        """SiLU of the convolution with taps [width, channels]; state is [slots, width - 1, channels]."""

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, spec: DeltaSpec, state: Tensor, batch: Batch
    ) -> Tensor:
        """The gated delta rule on fp32 state [slots, value_heads, key_dim, value_dim].

        Queries and keys are L2-normalized, the log of the decay is rate * softplus(a + dt_bias), and the
        writing strength is sigmoid(b).
        """

    def mamba2(self, xbc: Tensor, dt: Tensor, spec: MambaSpec, state: Tensor, batch: Batch) -> Tensor:
        """The selective scan on fp32 state [slots, heads, state_dim, head_dim], with the skip term.

        The time step is softplus(dt + dt_bias), clamped to `dt_limit`.
        """

    def gated_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, group: int, eps: float, gate_first: bool
    ) -> Tensor:
        """RMSNorm over each `group` columns with weight [width], times SiLU(gate) before or after it."""

    def route(self, logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
        """From fp32 logits [T, experts]: int32 expert ids and fp32 weights, both [T, top_k]."""

    def experts_add(
        self, residual: Tensor, x: Tensor, experts: E, ids: Tensor, weights: Tensor, scale: float = 1.0
    ) -> None:
        """residual += scale * (sum over k of weights[:, k] * expert ids[:, k] of x)."""

    def gated_add(self, residual: Tensor, x: Tensor, gate: Tensor) -> None:
        """residual += x * sigmoid(gate), for fp32 x [T, hidden] and gate [T, 1]."""


@runtime_checkable
class FusesSums(Protocol):
    """A kernel set whose `..._add` calls can also add to a tensor of its own dtype."""

    def ordered_sum(self, addends: Tensor) -> Tensor:
        """addends[0] + addends[1] + ..., added in that order in fp32, and then rounded to their dtype."""

    def add_norm(self, x: Tensor, addends: Tensor, part: Tensor, weight: Tensor, eps: float) -> Tensor:
        """x += `ordered_sum(addends)`, and part = 0; then `rms_norm`. `part` may be the one addend."""
