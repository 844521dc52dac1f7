"""Checks of a step's batch and of a layer's pages, each made once and kept as the fields of C structs."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.interface import AttentionSpec, Batch
from linear_attn.native import Sequences
from linear_attn.runtime import address

_SPAN = 32  # the max tokens of one sequence that attention.c computes in one pass over the keys


def check_indices(name: str, indices: Tensor, limit: int) -> None:
    """Raises ValueError unless every int32 index is from 0 to `limit` - 1.

    The indices are read as unsigned, so a negative one counts as too large.
    """
    if indices.numpy().view(np.uint32).max(initial=0) >= limit:
        raise ValueError(f"{name} must be from 0 to {limit - 1}")


class CheckedLayer:
    """One attention layer's spec and cache, validated and laid out as fields of the C kernels' structs."""

    def __init__(self, spec: AttentionSpec, cache: Tensor) -> None:
        self.spec, self.cache = spec, cache
        heads, kv_heads, dim, page_size = spec.heads, spec.kv_heads, spec.head_dim, spec.page_size
        if min(heads, kv_heads, dim, page_size) < 1 or heads % kv_heads or dim % 2 or page_size % 2:
            raise ValueError(
                f"the native kernels need an even head size ({dim}) and page size ({page_size}), "
                f"and query heads ({heads}) that are a multiple of the KV heads ({kv_heads})"
            )
        item = cache.itemsize
        dtype = torch.float8_e4m3fn if item == 1 else torch.bfloat16
        address("a page's K and V", cache[0, 0], 2, page_size * dim, dtype=dtype)
        if cache.shape[1] != kv_heads:
            raise ValueError(f"the cache has {cache.shape[1]} KV heads, not {kv_heads}")
        self.num_pages = len(cache)
        self.query_width, self.qkv_width = heads * dim, (heads + 2 * kv_heads) * dim
        strides = cache.stride(0) * item, cache.stride(1) * item
        self.pages = (cache.data_ptr(), *strides, heads, kv_heads, dim, page_size, item)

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


class CheckedBatch:
    """A `Batch`, validated and laid out as fields of the C kernels' structs.

    The caller must not change the batch's tensors while this object is in use.
    """

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.rows = batch.tokens.numel()
        self.sequences = Sequences(self.rows, batch.starts, batch.slots, batch.fresh, batch.trial)
        edges, table = self.sequences.edges, batch.page_table
        count, self._table_width = len(edges) - 1, table.shape[-1]
        address("lengths", batch.lengths, count, dtype=torch.int32)
        self.fields = (
            self.rows,
            address("positions", batch.positions, self.rows, dtype=torch.int32),
            address("sequences", batch.sequences, self.rows, dtype=torch.int32),
            address("page_table", table, count, self._table_width, dtype=torch.int32),
            self._table_width,
        )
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
        self._spans = np.array([*spans, self.rows], dtype=np.int32)
        self.spans = (self._spans.ctypes.data, len(spans), _SPAN)
        self._length = max(lengths, default=0)
        self._highest_page = int(table.numpy().view(np.uint32).max(initial=0))
        self._layers: dict[CheckedLayer, None] = {}  # the layers for which `check_fits` has passed

    def form(self) -> tuple[object, ...]:
        """Returns a key of the batch's shapes. Batches with equal keys differ only in their values."""
        return self.rows, self.batch.page_table.shape, len(self._spans), self.batch.trial is None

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

    def check_fits(self, layer: CheckedLayer) -> None:
        """Raises ValueError if the batch would reach beyond the cache, the page table or the rotary table."""
        if self._highest_page >= layer.num_pages:
            raise ValueError(f"the page table names a page outside the cache's {layer.num_pages}")
        if self._length > self._table_width * layer.spec.page_size or self._length > layer.max_positions:
            raise ValueError(f"{self._length} tokens do not fit the page table or the rotary table")
        self._layers[layer] = None
