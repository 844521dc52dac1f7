"""Checks of a step's batch and of a layer's pages, each made once and kept as the fields of C structs."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.images import AXES, Offset
from disagg.kernels.interface import AttentionSpec, Batch, LatentSpec
from disagg.kernels.sparse import IndexSpec
from linear_attn.native import Sequences
from linear_attn.runtime import address

PagedSpec = AttentionSpec | LatentSpec | IndexSpec

_SPAN = 32  # the max tokens of one sequence that attention.c computes in one pass over the keys


def check_indices(name: str, indices: Tensor, limit: int, blank: int | None = None) -> None:
    """Raises ValueError unless every int32 index is from 0 to `limit` - 1, or is `blank`.

    The indices are read as unsigned, so a negative one counts as too large.
    """
    values = indices.numpy().view(np.uint32)
    if (values if blank is None else values[values != blank]).max(initial=0) >= limit:
        raise ValueError(f"{name} must be from 0 to {limit - 1}")


class CheckedLayer:
    """An attention layer's or indexer's spec and cache, validated and laid out as fields of C structs."""

    pages: tuple[int, ...]  # pages.h's `struct pages`, or indexer.h's `struct index`
    rope: tuple[float, ...]  # the fields that follow it in the struct of the kernel that fills the pages
    max_positions: int

    def __init__(self, spec: PagedSpec, cache: Tensor) -> None:
        self.spec, self.cache, self.num_pages = spec, cache, len(cache)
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


class _Table(NamedTuple):
    """One group's page table, validated."""

    fields: tuple[int, ...]  # pages.h's `struct batch`, with this table
    width: int
    highest_page: int


class CheckedBatch:
    """A `Batch`, validated and laid out as fields of the C kernels' structs.

    The caller must not change the batch's tensors while this object is in use.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.rows = batch.tokens.numel()
        self.sequences = Sequences(self.rows, batch.starts, batch.slots, batch.fresh, batch.trial)
        edges = self.sequences.edges
        count = len(edges) - 1
        address("lengths", batch.lengths, count, dtype=torch.int32)
        by_row = (
            self.rows,
            address("positions", batch.positions, self.rows, dtype=torch.int32),
            address("sequences", batch.sequences, self.rows, dtype=torch.int32),
        )
        self._tables: dict[int, _Table] = {}  # by window, where 0 stands for no window
        for window in (0, *batch.window_tables):
            table = batch.table(window)
            name, width = f"window {window}'s table" if window else "page_table", table.shape[-1]
            fields = *by_row, address(name, table, count, width, dtype=torch.int32), width
            self._tables[window] = _Table(fields, width, int(table.numpy().view(np.uint32).max(initial=0)))
        lengths = batch.lengths.tolist()
        positions: list[int] = []
        owners: list[int] = []
        spans: list[int] = []
        for s, (start, end) in enumerate(pairwise(edges)):
            positions += range(max(0, lengths[s] - (end - start)), lengths[s])
            owners += [s] * (end - start)
            spans += range(start, end, _SPAN)
        if batch.positions.tolist() != positions or batch.sequences.tolist() != owners:
            raise ValueError("the batch's positions and sequences do not follow from its starts and lengths")
        self.rotary_offsets, self.last_visible = _rotary_offsets(batch), _last_visible(batch)  # addresses
        self._spans = np.array([*spans, self.rows], dtype=np.int32)
        self.spans = (self._spans.ctypes.data, len(spans), _SPAN)
        self._length = max(lengths, default=0)
        self._layers: dict[CheckedLayer, None] = {}  # the layers for which `check_fits` has passed

    def form(self) -> tuple[object, ...]:
        """Returns a key of the batch's shapes. Batches with equal keys differ only in their values."""
        widths = tuple((window, table.width) for window, table in self._tables.items())
        absent = (
            self.batch.trial is None,
            not self.rotary_offsets,
            not self.last_visible,
            self.batch.adapters is None,
        )
        return self.rows, len(self.sequences.edges), widths, len(self._spans), absent

    def become(self, other: "CheckedBatch") -> None:
        """Copies the values of `other`, a batch of the same `form`, into this batch's tensors for a replay.

        It first checks that `other` fits every layer and state pool that this batch was used with.
        """
        for layer in self._layers:
            other.check_fits(layer)
        if self.sequences.state_slots:
            other.sequences.check_slots(self.sequences.state_slots)
        self._spans[:] = other._spans
        for name, own in vars(self.batch).items():
            if isinstance(own, Tensor):
                own.copy_(getattr(other.batch, name))
        for window, own in self.batch.window_tables.items():
            own.copy_(other.batch.window_tables[window])

    def fields(self, layer: CheckedLayer) -> tuple[int, ...]:
        """Returns the fields of pages.h's `struct batch` for a layer that has passed `check_fits`."""
        return self._tables[layer.window].fields

    def check_fits(self, layer: CheckedLayer) -> None:
        """Raises ValueError if the batch would reach beyond the cache, the page table or the rotary table."""
        if (table := self._tables.get(layer.window)) is None:
            raise ValueError(f"the batch has no page table for a window of {layer.window} tokens")
        if table.highest_page >= layer.num_pages:
            raise ValueError(f"the page table names a page outside the cache's {layer.num_pages}")
        if self._length > table.width * layer.spec.page_size or self._length > layer.max_positions:
            raise ValueError(f"{self._length} tokens do not fit the page table or the rotary table")
        self._layers[layer] = None


def _rotary_offsets(batch: Batch) -> int:
    """Returns the address of the batch's `rotary_offsets`, which must stay within the rotary table, or 0."""
    if batch.rotary_offsets is None:
        return 0
    rows = len(batch.positions)
    first = address("rotary_offsets", batch.rotary_offsets, rows, Offset.WIDTH, dtype=torch.int32)
    offsets = batch.rotary_offsets.numpy()
    if offsets.any():
        positions, anchors = batch.positions.numpy()[:, None], offsets[:, Offset.ANCHOR, None]
        for own, position in ((offsets[:, :AXES], positions), (offsets[:, Offset.OF_ANCHOR :], anchors)):
            if (own > 0).any() or (own < -position).any():
                raise ValueError("a rotary position must be from 0 to the token's position in the cache")
    return first


def _last_visible(batch: Batch) -> int:
    """Returns the address of the batch's `last_visible`, which must stay within each sequence, or 0."""
    if batch.last_visible is None:
        return 0
    first = address("last_visible", batch.last_visible, len(batch.positions), dtype=torch.int32)
    last, owners = batch.last_visible.numpy(), batch.sequences.numpy()
    falls = (last[1:] < last[:-1]) & (owners[1:] == owners[:-1])
    if falls.any() or (last < batch.positions.numpy()).any() or (last >= batch.lengths.numpy()[owners]).any():
        raise ValueError("last_visible must lie between a row and its sequence's end, and never fall")
    return first
