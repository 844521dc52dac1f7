"""Checks of a step's batch and of a layer's pages, each made once and kept as the fields of C structs."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.kernels.images import AXES, Offset
from disagg.kernels.interface import AttentionSpec, Batch, LatentSpec
from disagg.kernels.sparse import IndexSpec
from linear_attn.native import Sequences
from linear_attn.runtime import address

PagedSpec = AttentionSpec | LatentSpec | IndexSpec

_SPAN = 32  # the max tokens of one sequence that attention.c computes in one pass over the keys


def check_indices(name: str, indices: NDArray[np.int32], limit: int, blank: int | None = None) -> None:
    """Raises ValueError unless every int32 index is from 0 to `limit` - 1, or is `blank`.

    The indices are read as unsigned, so a negative one counts as too large.
    """
    values = indices.view(np.uint32)
    if (values if blank is None else values[values != blank]).max(initial=0) >= limit:
        raise ValueError(f"{name} must be from 0 to {limit - 1}")


def span_starts(starts: list[int]) -> list[int]:
    """Cuts each sequence's rows into spans of up to `_SPAN`, and returns the first row of each span."""
    return [first for start, end in pairwise(starts) for first in range(start, end, _SPAN)]


class _Limits(NamedTuple):
    """What a layer requires of a batch. Most of a model's layers have the same limits."""

    window: int
    num_pages: int
    page_size: int
    max_positions: int


class CheckedLayer:
    """An attention layer's or indexer's spec and cache, validated and laid out as fields of C structs."""

    pages: tuple[int, ...]  # pages.h's `struct pages`, or indexer.h's `struct index`
    rope: tuple[float, ...]  # the fields that follow it in the struct of the kernel that fills the pages
    max_positions: int

    def __init__(self, spec: PagedSpec, cache: Tensor) -> None:
        self.spec, self.cache = spec, cache
        self.window, self._first = (
            (spec.window, spec.skips_first) if isinstance(spec, AttentionSpec) else (0, 0)
        )
        if self.window < 0:
            raise ValueError(f"a window cannot have {self.window} tokens")
        if isinstance(spec, LatentSpec):
            self._check_latent(spec)
        elif isinstance(spec, IndexSpec):
            self._check_index(spec)
            self._check_rope(spec)
        else:
            self._check_pages(spec.kv_heads, spec.head_dim, rank=0)
            self._check_rope(spec)
            self.rope += spec.pair_distance, len(spec.inputs) - 1, spec.v_norm
        self.limits = _Limits(self.window, len(cache), spec.page_size, self.max_positions)

    def _check_index(self, spec: IndexSpec) -> None:
        sizes = spec.heads, spec.head_dim, spec.page_size, spec.every, spec.top
        if min(sizes) < 1 or spec.head_dim % 2 or spec.page_size % spec.every:
            raise ValueError(
                f"the native indexer needs positive sizes, an even head size ({spec.head_dim}), "
                f"and a page size ({spec.page_size}) that is a multiple of a group's {spec.every} tokens"
            )
        width = spec.page_size // spec.every * spec.head_dim
        first = address("a page's pooled keys", self.cache[0], 1, 1, width, dtype=torch.bfloat16)
        self.pages = (first, self.cache.stride(0), *sizes)

    def _check_rope(self, spec: AttentionSpec | IndexSpec) -> None:
        dim = spec.head_dim
        self.max_positions, half = (1 << 31, 0) if spec.rotary is None else spec.rotary.shape[::2]
        if 2 * half > dim:
            raise ValueError(f"{2 * half} rotary dimensions do not fit a head of {dim}")
        self.rope = (
            address("rotary", spec.rotary, self.max_positions, 2, half),
            address("q_norm", spec.q_norm, dim),
            address("k_norm", spec.k_norm, dim),
            half,
            spec.eps,
        )

    def _check_latent(self, spec: LatentSpec) -> None:
        if min(spec.rank, spec.rotary_dim) < 1 or spec.rank % 2 or spec.rotary_dim % 2:
            raise ValueError(
                f"the native kernels need a positive, even latent rank ({spec.rank}) "
                f"and rotary size ({spec.rotary_dim})"
            )
        self._check_pages(1, spec.rank + spec.rotary_dim, spec.rank)
        self.max_positions = 1 << 31 if spec.rotary is None else len(spec.rotary)
        self.rope = (
            address("rotary", spec.rotary, self.max_positions, 2, spec.rotary_dim // 2),
            address("norm", spec.norm, spec.rank),
            spec.eps,
        )

    def _check_pages(self, kv_heads: int, dim: int, rank: int) -> None:
        cache, heads, page_size = self.cache, self.spec.heads, self.spec.page_size
        if min(heads, kv_heads, dim, page_size) < 1 or heads % kv_heads or dim % 2 or page_size % 2:
            raise ValueError(
                f"the native kernels need an even head size ({dim}) and page size ({page_size}), "
                f"and query heads ({heads}) that are a multiple of the KV heads ({kv_heads})"
            )
        item = cache.itemsize
        dtype = torch.float8_e4m3fn if item == 1 else torch.bfloat16
        name, tensors = ("a page's latents", 1) if rank else ("a page's K and V", 2)
        address(name, cache[0, 0], tensors, page_size * dim, dtype=dtype)
        if cache.shape[1] != kv_heads:
            raise ValueError(f"the cache has {cache.shape[1]} KV heads, not {kv_heads}")
        strides = cache.stride(0) * item, cache.stride(1) * item
        sizes = heads, kv_heads, dim, page_size, item, rank
        self.pages = (cache.data_ptr(), *strides, *sizes, self.window, self._first)


class CheckedBatch:
    """A `Batch`, validated and laid out as fields of the C kernels' structs.

    After any change to the values in the batch's tensors, no kernel may run until `recheck` has passed.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.rows = rows = batch.tokens.numel()
        self.sequences = Sequences(rows, batch.starts, batch.slots, batch.fresh, batch.trial)
        count = len(self.sequences.edges) - 1
        address("lengths", batch.lengths, count, dtype=torch.int32)
        by_row = (
            rows,
            address("positions", batch.positions, rows, dtype=torch.int32),
            address("sequences", batch.sequences, rows, dtype=torch.int32),
        )
        # By window, where 0 stands for no window: the fields of pages.h's `struct batch`, and the page table.
        self._fields: dict[int, tuple[int, ...]] = {}
        self._tables: dict[int, NDArray[np.uint32]] = {}
        for window in (0, *batch.window_tables):
            table = batch.table(window)
            name, width = f"window {window}'s table" if window else "page_table", table.shape[-1]
            self._fields[window] = *by_row, address(name, table, count, width, dtype=torch.int32), width
            self._tables[window] = table.numpy().view(np.uint32)
        # The addresses of the two optional tensors, or 0.
        self.rotary_offsets = address(
            "rotary_offsets", batch.rotary_offsets, rows, Offset.WIDTH, dtype=torch.int32
        )
        self.last_visible = address("last_visible", batch.last_visible, rows, dtype=torch.int32)
        self._positions, self._owners = batch.positions.numpy(), batch.sequences.numpy()
        self._lengths = batch.lengths.numpy()
        self._offsets = None if batch.rotary_offsets is None else batch.rotary_offsets.numpy()
        self._check_values()
        self._spans = np.array([*span_starts(self.sequences.edges), rows], dtype=np.int32)
        self.spans = (self._spans.ctypes.data, len(self._spans) - 1, _SPAN)
        self._passed: set[_Limits] = set()  # the limits that `check_fits` has found the batch to meet

    def recheck(self) -> None:
        """Checks the tensors' new values, also against every layer and state that the batch was used with.

        The batch must still have as many spans, since a recorded call holds that number.
        """
        self.sequences.recheck()
        self._check_values()
        for limits in self._passed:
            self._check_limits(limits)
        spans = [*span_starts(self.sequences.edges), self.rows]
        if len(spans) != len(self._spans):
            raise ValueError(f"the batch must keep its {len(self._spans) - 1} spans")
        self._spans[:] = spans

    def fields(self, layer: CheckedLayer) -> tuple[int, ...]:
        """Returns the fields of pages.h's `struct batch` for a layer that has passed `check_fits`."""
        return self._fields[layer.window]

    def check_fits(self, layer: CheckedLayer) -> None:
        """Raises ValueError if the batch would reach beyond the cache, the page table or the rotary table."""
        if layer.limits not in self._passed:
            self._check_limits(layer.limits)
            self._passed.add(layer.limits)

    def _check_limits(self, limits: _Limits) -> None:
        if (table := self._tables.get(limits.window)) is None:
            raise ValueError(f"the batch has no page table for a window of {limits.window} tokens")
        if table.max(initial=0) >= limits.num_pages:
            raise ValueError(f"the page table names a page outside the cache's {limits.num_pages}")
        if self._longest > min(table.shape[1] * limits.page_size, limits.max_positions):
            raise ValueError(f"{self._longest} tokens do not fit the page table or the rotary table")

    def _check_values(self) -> None:
        """Checks the rows' positions, which no layer affects, and notes the longest sequence's length."""
        lengths = self._lengths.tolist()
        positions: list[int] = []
        owners: list[int] = []
        for s, (start, end) in enumerate(pairwise(self.sequences.edges)):
            positions += range(max(0, lengths[s] - (end - start)), lengths[s])
            owners += [s] * (end - start)
        if self._positions.tolist() != positions or self._owners.tolist() != owners:
            raise ValueError("the batch's positions and sequences do not follow from its starts and lengths")
        self._longest: int = max(lengths, default=0)
        if self._offsets is not None and self._offsets.any():
            self._check_rotary_offsets(self._offsets)
        if self.batch.last_visible is not None:
            self._check_last_visible(self.batch.last_visible.numpy())

    def _check_rotary_offsets(self, offsets: NDArray[np.int32]) -> None:
        """Raises ValueError unless each row's rotary positions stay within the rotary table."""
        positions, anchors = self._positions[:, None], offsets[:, Offset.ANCHOR, None]
        for own, position in ((offsets[:, :AXES], positions), (offsets[:, Offset.OF_ANCHOR :], anchors)):
            if (own > 0).any() or (own < -position).any():
                raise ValueError("a rotary position must be from 0 to the token's position in the cache")

    def _check_last_visible(self, last: NDArray[np.int32]) -> None:
        """Raises ValueError unless each row's last visible position stays within its sequence."""
        owners = self._owners
        falls = (last[1:] < last[:-1]) & (owners[1:] == owners[:-1])
        if falls.any() or (last < self._positions).any() or (last >= self._lengths[owners]).any():
            raise ValueError("last_visible must lie between a row and its sequence's end, and never fall")
