"""The operations that a model needs from a kernel set.

In shapes, T is the number of tokens in a flat batch, and S the number of its sequences.

The residual stream and the logits are fp32. Every other activation has whatever dtype the kernel set
likes: a model only slices such a tensor's columns and hands it back. Inputs are [T, width] with
adjacent columns and any row stride. Small parameters (norm weights, biases, taps) are contiguous fp32.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

import torch
from torch import Tensor

from disagg.kernels.hyper import HyperKernels
from disagg.kernels.images import ONE_AXIS, ImageRows, Sections
from disagg.kernels.joint_norm import JointNormKernels
from disagg.kernels.lora import LoraKernels
from disagg.kernels.ngram import NgramKernels
from disagg.kernels.pointwise import PointwiseKernels
from disagg.kernels.sparse import SparseKernels
from disagg.kernels.traits import Traits
from disagg.kernels.vision import VisionKernels
from disagg.kernels.weight import Weight

ExpertWeights = Sequence[Weight] | Tensor
# "geglu" is "swiglu" with GELU's tanh approximation in place of SiLU.
# "clamped_swiglu" is gpt-oss's: gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1), where the gate is first
# limited to SWIGLU_LIMIT from above, and up on both sides.
Activation = Literal["swiglu", "geglu", "clamped_swiglu", "relu2"]
GATED = ("swiglu", "geglu", "clamped_swiglu")  # these make each output from a gate row and an up row
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0
# The id that `route` gives a chosen expert of another rank. It is above every real id.
ELSEWHERE = 1 << 30

M = TypeVar("M")  # a weight matrix, in the kernel set's own layout
E = TypeVar("E")  # one layer's experts, in the kernel set's own layout


@dataclass(frozen=True)
class Batch:
    """One step's tokens as a flat batch, with each token's sequence, position, pages and state slot.

    The tensors are contiguous int32 on the kernels' device.

    A sequence with no rows is padding, and so is a row from `starts[-1]` on, whose position is -1. Padding
    changes no page and no slot. Only the Triton kernels are given padding, and in a padded batch `longest`,
    `stepwise_rows` and `chunked` are only upper bounds. A batch that only attention and feed-forward layers
    see may also have rows at position -1 among its other rows.

    A kernel set with two forms gives a prompt's rows the chunked form, and an answer's the step form.
    """

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    sequences: Tensor  # [T] the sequence of each row
    starts: Tensor  # [S + 1] sequence s has rows starts[s] to starts[s + 1]
    lengths: Tensor  # [S] each sequence's cached tokens, including those that this step stores
    page_table: Tensor  # [S, max pages]; entries past a sequence's length may name any page
    slots: Tensor  # [S] each sequence's state slot; 0 for a model without recurrent state
    fresh: Tensor  # [S] 1 where the sequence starts at position 0, so its slot's contents are ignored
    stepwise: Tensor  # [S] 1 where the rows are an answer's, and 0 where they are a prompt's
    longest: int  # the max number of rows of any one sequence
    stepwise_rows: int  # all rows of answers have an index below this
    chunked: bool  # whether any row belongs to a prompt
    trial: Tensor | None = None  # [S] 1 where the sequence has drafts, so its slot is read and not written
    # For each window of the model, by its number of tokens: a table like `page_table`, of that group's pages.
    # The entries for pages that lie wholly before a sequence's window may name any page of the group.
    window_tables: Mapping[int, Tensor] = field(default_factory=dict)
    rotary_offsets: Tensor | None = None  # [T, Offset.WIDTH], for a model with M-RoPE; images.py describes it
    images: ImageRows | None = None  # only a model reads this, and no kernel
    # [T] the last position that each row attends to in `bidirectional` layers, if any row sees beyond its
    # own. Only a prompt's rows may. It never falls within a sequence, and is below the sequence's length.
    last_visible: Tensor | None = None
    adapters: Tensor | None = None  # [T] the slot of each row's adapter; a model gives it to `lora.select`

    def table(self, window: int) -> Tensor:
        """Returns the page table of the layers with this window, where 0 stands for no window."""
        return self.window_tables[window] if window else self.page_table

    def of_rows(self, rows: Tensor) -> "Batch":
        """Returns a batch in which each of `rows` is a sequence, for layers that only read the pages.

        That batch has neither `images` nor `last_visible`.
        """
        owners, positions, count = self.sequences[rows], self.positions[rows], len(rows)
        starts = torch.arange(count + 1, dtype=torch.int32, device=rows.device)
        return Batch(
            tokens=self.tokens[rows],
            positions=positions,
            sequences=starts[:-1],
            starts=starts,
            lengths=positions + 1,
            page_table=self.page_table[owners],
            slots=self.slots[owners],
            fresh=self.fresh[owners],
            stepwise=self.stepwise[owners],
            longest=1,
            stepwise_rows=count,
            chunked=self.chunked,
            window_tables={window: table[owners] for window, table in self.window_tables.items()},
            rotary_offsets=None if self.rotary_offsets is None else self.rotary_offsets[rows],
            adapters=None if self.adapters is None else self.adapters[rows],
        )


@dataclass(frozen=True)
class AttentionSpec:
    """The shape and parameters of one attention layer.

    The layer's `qkv` input is all the query heads, then the key heads, then the value heads. `inputs`
    says which of those it has. With "qk", the values are the keys before their norm and rotation. With "q",
    the layer stores nothing, and attends to the K and V that another layer has stored.
    """

    heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    scale: float
    rotary: Tensor | None  # fp32 [positions, 2, rotary_dim / 2]: cos, sin. Pairs are (i, i + rotary_dim / 2)
    q_norm: Tensor | None = None  # [head_dim] RMSNorm weights, applied before the rotation
    k_norm: Tensor | None = None
    eps: float = 0.0
    window: int = 0  # if positive, a token attends to itself and the `window - 1` tokens before it
    skips_first: bool = False  # no token attends to position 0, and that position's own result is undefined
    inputs: Literal["qkv", "qk", "q"] = "qkv"
    v_norm: bool = False  # values pass through an RMSNorm without weights; this needs `q_norm` too
    # If set, rotary pairs are (i, i + head_dim / 2), and those beyond the table's width are not rotated.
    pairs_halves: bool = False
    sinks: Tensor | None = None  # [heads] the score of one more key in each softmax, whose value is zero
    sections: Sections = ONE_AXIS  # which of `Batch.rotary_offsets` each frequency takes
    bidirectional: bool = False  # a row attends up to its `Batch.last_visible`; `window` limits only the past

    @property
    def input_heads(self) -> int:
        """The number of query, key and value heads, together, that the layer's projection yields."""
        return self.heads + (len(self.inputs) - 1) * self.kv_heads

    @property
    def pair_distance(self) -> int:
        """How far apart the two elements of a rotary pair lie in a head."""
        if self.rotary is None:
            return 0
        return self.head_dim // 2 if self.pairs_halves else self.rotary.shape[2]


@dataclass(frozen=True)
class LatentSpec:
    """The shape and parameters of one layer of multi-head latent attention (MLA).

    A token's entry in the cache is its latent and then its rotary key, which all heads share. The whole entry
    is each head's key, and the latent alone its value.
    """

    heads: int
    rank: int  # the width of the latent
    rotary_dim: int  # the width of the rotary key, and of each head's rotary query
    page_size: int
    scale: float
    rotary: Tensor | None  # as in `AttentionSpec`
    norm: Tensor  # [rank] the weights of the latent's RMSNorm
    eps: float


@dataclass(frozen=True)
class DeltaSpec:
    """The shape and parameters of one Gated DeltaNet layer.

    The layer's `qkv` input is all the query heads, then the key heads, then the value heads.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    rate: Tensor  # [value_heads] -exp(A_log)
    dt_bias: Tensor  # [value_heads], or [value_heads, key_dim] for a decay for each channel of the keys


@dataclass(frozen=True)
class MambaSpec:
    """The shape and parameters of one Mamba-2 layer.

    The layer's `xbc` input is all the heads of x, then the groups of B, then the groups of C.
    """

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
    """The rule by which an MoE layer's router logits choose experts. Ties go to the lower index."""

    top_k: int
    score: Literal["softmax", "sigmoid"]
    normalize: bool  # whether the chosen scores are divided by their sum
    scale: float = 1.0  # multiplies the chosen scores, after any normalization
    bias: Tensor | None = None  # [experts] added to the scores to choose experts, but not to weight them
    # If this rank holds only some of the experts: those. Ids then count from the first of them, and any other
    # choice has the id `ELSEWHERE` and the weight 0.
    held: range | None = field(default=None, kw_only=True)
    groups: int = 1  # only the `top_groups` groups whose two best scores sum highest are eligible
    top_groups: int = 1
    expert_scales: Tensor | None = None  # [experts] each expert's own factor, beside `scale`


class Kernels(Protocol[M, E]):
    """A kernel set: it packs weights into its own layout, and computes a model's operations on them."""

    name: str
    traits: Traits
    isa: str  # the target that the set was compiled for; workers that differ in it can give different tokens
    dtype: torch.dtype  # of unquantized weights, K, V and convolution windows
    device: torch.device
    packed_kv: bool  # whether pages have `CacheLayout(packed=True)`'s order

    @property
    def sparse(self) -> SparseKernels: ...

    @property
    def hyper(self) -> HyperKernels: ...

    @property
    def ngram(self) -> NgramKernels: ...

    @property
    def joint_norm(self) -> JointNormKernels: ...

    @property
    def pointwise(self) -> PointwiseKernels: ...

    @property
    def vision(self) -> VisionKernels: ...

    @property
    def lora(self) -> LoraKernels: ...

    def use_cores(self, cores: Sequence[int]) -> None:
        """Runs later calls on these cores. The change is cheap, and alters no native kernel's result."""

    def matrix(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        fp32: bool = False,
    ) -> M:
        """Copies a weight from CPU memory into the set's layout. With a gate, its rows precede the up rows.

        With `fp32` the weight is not rounded to `dtype`. Such a matrix has no bias, and only `logits` takes
        it. A set may round a quantized matrix's inputs to int8, with scales that depend only on their own
        row.
        """

    def side_by_side(self, matrices: list[M]) -> M:
        """Joins matrices of different formats into one, whose outputs are theirs concatenated.

        Only `linear` takes the joined matrix.
        """

    def experts(
        self,
        up: ExpertWeights,
        down: ExpertWeights,
        activation: Activation,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> E:
        """Copies one layer's experts into the set's layout. A bias is [experts, its matrix's rows].

        All of `up` must have one shape and format, and so must all of `down`. No expert may have GPTQ's
        permutation of columns (`Weight.order`).
        """

    def head_matrices(self, weights: Tensor) -> Any:
        """Copies float `weights` [heads, outputs, inputs] into the layout that `linear_by_head` takes."""

    def embed(self, tokens: Tensor, table: M, scale: float = 1.0) -> Tensor:
        """Returns `scale` times the tokens' rows of `table`, in fp32. The table is float or symmetric int8.

        The table is an ordinary packed matrix, so that weights tied to the LM head are held once.
        """

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Returns x / sqrt(mean(x^2) + eps) * weight, where x is the residual stream or an activation."""

    def zeros_like(self, residual: Tensor) -> Tensor:
        """Returns fp32 zeros in the shape of the residual stream, for the `..._add` calls to add to."""

    def take_rows(self, residual: Tensor, indices: Tensor) -> Tensor:
        """Returns a copy of the residual stream's rows at the int32 `indices`."""

    def norm_add(
        self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, scalar: Tensor | None = None
    ) -> None:
        """Adds the `rms_norm` of x, unrounded, to `residual` in place. Both are contiguous fp32.

        The sum is then multiplied by `scalar` [1], if there is one.
        """

    def linear(self, x: Tensor, matrix: M) -> Tensor:
        """Returns activation(x @ weight.T + bias)."""

    def norm_linear(self, x: Tensor, weight: Tensor, eps: float, matrix: M) -> Tensor:
        """Returns `linear` of the `rms_norm` of x, with the bits of those two calls."""

    def linear_by_head(self, x: Tensor, matrices: Any) -> Tensor:
        """Returns [T, heads * outputs]: each head's columns of x [T, heads * inputs] times its matrix."""

    def logits(self, x: Tensor, matrix: M) -> Tensor:
        """Returns x @ weight.T + bias, in contiguous fp32."""

    def linear_add(self, residual: Tensor, x: Tensor, matrix: M, scale: float = 1.0) -> None:
        """Adds scale * (x @ weight.T + bias) to `residual`, in place."""

    def rope_store(self, qkv: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch) -> Tensor:
        """Normalizes and rotates Q and K, writes K and V to `cache` (`KVPool.layer`), and returns Q.

        An e4m3 cache stores K and V without a scale, and values beyond its range saturate.
        """

    def attention(
        self, q: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch, gate: Tensor | None = None
    ) -> Tensor:
        """Returns causal attention over the pages, times sigmoid(gate) if there is a gate.

        Cache entries that were never written may hold NaN, and must not affect the result. The same
        holds for entries before a row's window, and for position 0 with `skips_first`.
        """

    def latent_store(self, q: Tensor, kv: Tensor, spec: LatentSpec, cache: Tensor, batch: Batch) -> Tensor:
        """Writes each token's entry to `cache`, and returns the rotated queries.

        `q` is [T, heads * rotary_dim]. `kv` is [T, rank + rotary_dim], of which the latent is normalized and
        the rest rotated. `cache` is [pages, 1, 1, page_size * (rank + rotary_dim)], and e4m3 saturates.
        """

    def latent_attention(
        self, q_latent: Tensor, q_rotary: Tensor, spec: LatentSpec, cache: Tensor, batch: Batch
    ) -> Tensor:
        """Returns [T, heads * rank]: each head's causal attention over the cached entries.

        A head's query is its columns of `q_latent` [T, heads * rank], and then those of `q_rotary`, which
        `latent_store` returned. Entries that were never written may hold NaN.
        """

    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, batch: Batch
    ) -> Tensor:
        """Returns SiLU of the causal convolution of x with `taps` [width, channels].

        `state` [slots, width - 1, channels] holds each sequence's latest inputs, and is updated in place.
        """

    def gated_conv(
        self, bcx: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, batch: Batch
    ) -> Tensor:
        """Returns C times the causal convolution of B * x, with no activation.

        `bcx` is B, C and x side by side. `taps` and `state` are as in `causal_conv`, whose input is B * x.
        """

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, spec: DeltaSpec, state: Tensor, batch: Batch
    ) -> Tensor:
        """Returns the gated delta rule's outputs, and updates `state` in place.

        `state` is fp32 [slots, value_heads, key_dim, value_dim]. Queries and keys are L2-normalized, the log
        of the decay is rate * softplus(a + dt_bias), and the writing strength is sigmoid(b). `a` has a column
        for each element of `dt_bias`.
        """

    def mamba2(self, xbc: Tensor, dt: Tensor, spec: MambaSpec, state: Tensor, batch: Batch) -> Tensor:
        """Returns the selective scan's outputs plus the skip term, and updates `state` in place.

        `state` is fp32 [slots, heads, state_dim, head_dim]. The time step is softplus(dt + dt_bias), clamped
        to `dt_limit`.
        """

    def shift_rows(self, x: Tensor, kept: Tensor, state: Tensor, batch: Batch) -> Tensor:
        """Returns, in fp32, the row of x that precedes each row in its sequence, and updates `state`.

        A sequence's first row gets its slot's entry of `state` [slots, width], or zeros if it is fresh. The
        slot then takes the last of the sequence's first `kept` rows, where `kept` is int32 [S]. Every row is
        rounded to the dtype of `state`, so it makes no difference where a step ends.
        """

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
        """Returns the RMSNorm of each `group` columns of x, with `weight` [width], gated by SiLU(gate).

        With `gate_first` the gate multiplies the norm's input, and otherwise its output. With `sigmoid` the
        gate is sigmoid(gate).
        """

    def route(self, logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
        """Returns each token's chosen experts: int32 ids and fp32 weights, both [T, top_k].

        `logits` is fp32 [T, experts].
        """

    def experts_add(
        self, residual: Tensor, x: Tensor, experts: E, ids: Tensor, weights: Tensor, scale: float = 1.0
    ) -> None:
        """Adds scale * (the sum over k of weights[:, k] * expert ids[:, k] applied to x) to `residual`.

        A choice with the id `ELSEWHERE` must have the weight 0. It is not computed, and adds nothing.
        """

    def gated_add(self, residual: Tensor, x: Tensor, gate: Tensor) -> None:
        """Adds x * sigmoid(gate) to `residual`, for fp32 x [T, hidden] and gate [T, 1]."""


@runtime_checkable
class FusesSums(Protocol):
    """A kernel set that can fuse the sum of tensor-parallel ranks' parts into the next RMSNorm.

    Its `..._add` calls can add to a tensor of the set's own dtype, as well as to the fp32 residual stream.
    """

    def ordered_sum(self, addends: Tensor) -> Tensor:
        """Returns addends[0] + addends[1] + ..., added in that order in fp32 and rounded to their dtype."""

    def add_norm(self, x: Tensor, addends: Tensor, part: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `ordered_sum(addends)` to x in place, zeroes `part`, and returns the `rms_norm` of x.

        If there is only one addend, `part` may be the same memory.
        """
