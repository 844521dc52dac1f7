"""The operations of sparse attention, in which an indexer chooses the tokens that each row attends to.

Tokens form groups of `every`, counted from position 0. The indexer caches one key for each complete group,
and scores those keys for each row. The row then attends to its `top` best groups, and to the tokens after its
last complete group. `Kernels` describes T and the activations.

Qwen4 fills the indexer's cache with `pool_store`, and attends to K and V. DeepSeek-V3.2 has groups of one
token, fills the cache with `token_store`, and attends to latents. `select` serves both.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from torch import Tensor

from disagg.kernels.images import ONE_AXIS, Sections

if TYPE_CHECKING:
    from disagg.kernels.interface import AttentionSpec, Batch, LatentSpec


@dataclass(frozen=True)
class IndexSpec:
    """The shape and parameters of one layer's indexer, whose query heads share one key."""

    heads: int
    head_dim: int
    every: int  # the tokens in a group
    top: int  # the max complete groups that a row attends to
    page_size: int  # in tokens
    rotary: Tensor  # as in `AttentionSpec`
    q_norm: Tensor | None  # [head_dim] the queries' RMSNorm weights, which only `pool_store` takes
    k_norm: Tensor  # [head_dim] the weights of the keys' norm. Both norms precede the rotation
    eps: float
    k_bias: Tensor | None = None  # [head_dim] the bias of the keys' LayerNorm, which only `token_store` takes
    sections: Sections = ONE_AXIS  # as in `AttentionSpec`; only `pool_store` reads rotary offsets

    @property
    def reach(self) -> int:
        """The max tokens that a row attends to. A row at a lower position attends to all tokens so far."""
        return (self.top + 1) * self.every - 1


class SparseKernels(Protocol):
    """A kernel set's sparse attention.

    `keys` is the paged part with the groups' keys: [pages, 1, 1, page_size / every * head_dim], where the
    last axis is [group][dim] in every kernel set. `recent` is the state [slots, count, head_dim] with each
    sequence's latest raw keys, the oldest first, where `count` is at least `every` - 1. Both have the set's
    dtype. An entry of any paged part that was never written may hold NaN.
    """

    def pool_store(self, qk: Tensor, spec: IndexSpec, keys: Tensor, recent: Tensor, batch: Batch) -> Tensor:
        """Writes the key of each group that a row completes, and returns the normalized, rotated queries.

        `qk` is [T, (heads + 1) * head_dim]: the query heads, and then the raw key. A group's key is the mean
        of its raw keys, normalized, and rotated to the group's first position. Raw keys are first rounded to
        the dtype of `recent`, so it makes no difference where a step ends. `recent` is only read.
        """

    def token_store(self, q: Tensor, k: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch) -> Tensor:
        """Writes each row's own key, and returns the rotated queries. `every` must be 1.

        `q` is [T, heads * head_dim]. The key is the LayerNorm of k [T, head_dim], rotated.
        """

    def keep_recent(self, k: Tensor, recent: Tensor, batch: Batch) -> None:
        """Shifts the raw keys k [T, head_dim] into the slot of each sequence that has no drafts.

        It reads only the batch's `starts`, `slots`, `fresh` and `trial`.
        """

    def select(
        self, q: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch, weights: Tensor | None = None
    ) -> Tensor:
        """Returns int32 [T, top]: each row's best complete groups, in ascending order.

        A group's score is the sum over the heads of ReLU(query . key), each times its entry of `weights`
        [T, heads] if those are given. Ties go to the earlier group. A row with at most `top` complete groups
        gets 0 to `top` - 1, and computes no scores.
        """

    def attention(
        self,
        q: Tensor,
        spec: AttentionSpec,
        cache: Tensor,
        batch: Batch,
        gate: Tensor | None,
        index: IndexSpec,
        chosen: Tensor,
    ) -> Tensor:
        """Returns `Kernels.attention` over the groups that `select` has `chosen`, and each row's open group.

        `spec` has no window, and is neither `skips_first` nor `bidirectional`. The other tokens' entries do
        not affect the result.
        """

    def latent_attention(
        self,
        q_latent: Tensor,
        q_rotary: Tensor,
        spec: LatentSpec,
        cache: Tensor,
        batch: Batch,
        index: IndexSpec,
        chosen: Tensor,
    ) -> Tensor:
        """Returns `Kernels.latent_attention` over the same tokens as `attention`."""
