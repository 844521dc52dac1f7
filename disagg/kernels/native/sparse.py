"""Sparse attention on the C library."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from disagg.kernels.interface import AttentionSpec, Batch, LatentSpec
from disagg.kernels.native.checks import CheckedBatch, check_indices
from disagg.kernels.sparse import IndexSpec
from linear_attn.runtime import address, rows

if TYPE_CHECKING:
    from disagg.kernels.native.kernel_set import NativeKernels

# The `struct` module's formats for C's `struct index`, `recent` and `batch`. "Pl" is a `struct rows`.
_INDEX, _RECENT, _BATCH = "P6l", "l5P2l", "l3Pl"


class NativeSparse:
    """`SparseKernels` for `NativeKernels`."""

    def __init__(self, kernels: NativeKernels) -> None:
        self._kernels: NativeKernels = weakref.proxy(kernels)  # a cycle would keep the threads alive
        self._keep_recent = kernels.bind("keep_recent", f"{_RECENT} l Pl")
        self._pool_store = kernels.bind("pool_store", f"{_INDEX} 3P l d {_BATCH} P2l {_RECENT} Pl P")
        self._select = kernels.bind("select_groups", f"{_INDEX} {_BATCH} Pl Pl P")
        self._token_store = kernels.bind("token_store", f"{_INDEX} 3P l d P {_BATCH} Pl Pl P")

    def pool_store(self, qk: Tensor, spec: IndexSpec, keys: Tensor, recent: Tensor, batch: Batch) -> Tensor:
        layer, step = self._kernels.paged(spec, keys, batch)
        if spec.q_norm is None:
            raise ValueError("pool_store needs the weights of the queries' norm")
        if recent.shape[1] < spec.every - 1:
            raise ValueError(
                f"groups of {spec.every} need {spec.every - 1} recent keys, not {recent.shape[1]}"
            )
        source = rows("qk", qk, step.rows, (spec.heads + 1) * spec.head_dim)
        q = self._kernels.runtime.empty(step.rows, spec.heads * spec.head_dim)
        inputs = step.rotary_offsets, *spec.sections, *_recent(recent, spec.head_dim, step), *source
        self._pool_store(*layer.pages, *layer.rope, *step.fields(layer), *inputs, q.data_ptr())
        return q

    def token_store(self, q: Tensor, k: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch) -> Tensor:
        layer, step = self._kernels.paged(spec, keys, batch)
        if spec.every != 1 or spec.k_bias is None:
            raise ValueError("token_store needs groups of one token, and the bias of a LayerNorm")
        width = spec.heads * spec.head_dim
        inputs = *rows("q", q, step.rows, width), *rows("k", k, step.rows, spec.head_dim)
        out, bias = (
            self._kernels.runtime.empty(step.rows, width),
            address("k_bias", spec.k_bias, spec.head_dim),
        )
        self._token_store(*layer.pages, *layer.rope, bias, *step.fields(layer), *inputs, out.data_ptr())
        return out

    def keep_recent(self, k: Tensor, recent: Tensor, batch: Batch) -> None:
        step, dim = self._kernels.checked(batch), recent.shape[2]
        self._keep_recent(*_recent(recent, dim, step), dim, *rows("k", k, step.rows, dim))

    def select(
        self, q: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch, weights: Tensor | None = None
    ) -> Tensor:
        layer, step = self._kernels.paged(spec, keys, batch)
        source = rows("q", q, step.rows, spec.heads * spec.head_dim)
        chosen = self._kernels.runtime.empty(step.rows, spec.top).view(torch.int32)
        by_head = (0, 0) if weights is None else rows("weights", weights, step.rows, spec.heads)
        self._select(*layer.pages, *step.fields(layer), *source, *by_head, chosen.data_ptr())
        return chosen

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
        if spec.window or spec.skips_first:
            raise ValueError("sparse attention takes neither a window nor skips_first")
        if spec.bidirectional:
            raise ValueError("sparse attention cannot be bidirectional")
        choice = _choice(index, chosen, spec.page_size, batch)
        return self._kernels.attention(q, spec, cache, batch, gate, choice)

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
        choice = _choice(index, chosen, spec.page_size, batch)
        return self._kernels.latent_attention(q_latent, q_rotary, spec, cache, batch, choice)


def _choice(index: IndexSpec, chosen: Tensor, page_size: int, batch: Batch) -> tuple[int, int, int]:
    """Checks the chosen groups, and returns the fields of chosen.h's `struct choice`."""
    if min(index.top, index.every) < 1 or page_size % index.every:
        raise ValueError(f"cannot read {index.top} groups of {index.every} in pages of {page_size}")
    groups = address("chosen", chosen, len(batch.tokens), index.top, dtype=torch.int32)
    in_table = batch.page_table.shape[1] * page_size // index.every
    check_indices("chosen groups", chosen.numpy(), max(index.top, in_table))
    return groups, index.top, index.every


def _recent(recent: Tensor, dim: int, step: CheckedBatch) -> tuple[int, ...]:
    """Checks the state of recent keys, and returns the fields of indexer.c's `struct recent`."""
    count = recent.shape[1]
    return *step.sequences.fields, *step.sequences.state(recent, torch.bfloat16, count, dim), count
