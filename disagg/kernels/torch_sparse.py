"""Sparse attention in plain torch: the reference for the other sets."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from disagg.kernels.images import AXES, Offset
from disagg.kernels.interface import AttentionSpec, Batch, LatentSpec
from disagg.kernels.sparse import IndexSpec
from disagg.kernels.torch_pages import angles_at, attend, indexable, rotate, store_entries

_MAX_ELEMENTS = 1 << 24  # of the scores, or the gathered entries, of the rows that are computed together


class TorchSparse:
    """`SparseKernels` for a batch without padding."""

    def pool_store(self, qk: Tensor, spec: IndexSpec, keys: Tensor, recent: Tensor, batch: Batch) -> Tensor:
        def prepared(x: Tensor, norm: Tensor | None, positions: Tensor, offsets: Tensor | None) -> Tensor:
            normalized = functional.rms_norm(x.float(), [spec.head_dim], norm, spec.eps)
            return rotate(normalized, angles_at(spec.rotary, positions, offsets, spec.sections))

        q, k = qk.unflatten(1, (-1, spec.head_dim)).split_with_sizes([spec.heads, 1], 1)
        for sequence, (first, last, length) in enumerate(_spans(batch)):
            start = length - (last - first)
            earlier = recent[batch.slots[sequence], recent.shape[1] - start % spec.every :]
            groups = torch.arange(start // spec.every, length // spec.every, device=qk.device)
            raw = torch.cat([earlier, k[first:last, 0].to(recent.dtype)])[: len(groups) * spec.every]
            means = raw.float().view(len(groups), spec.every, spec.head_dim).mean(1, keepdim=True)
            entries, places = _groups(keys, spec, batch.page_table[sequence], groups)
            firsts = groups * spec.every
            offsets = _group_offsets(batch, firsts, firsts + spec.every - 1 - start + first)
            entries[places] = prepared(means, spec.k_norm, firsts, offsets)[:, 0].to(keys.dtype)
        return prepared(q, spec.q_norm, batch.positions, batch.rotary_offsets).flatten(1).to(qk.dtype)

    def token_store(self, q: Tensor, k: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch) -> Tensor:
        angles = spec.rotary[batch.positions]
        key = functional.layer_norm(k.float(), [spec.head_dim], spec.k_norm, spec.k_bias, spec.eps)
        store_entries(rotate(key[:, None], angles)[:, None], keys, batch.page_table, batch)
        return rotate(q.unflatten(1, (spec.heads, -1)), angles).flatten(1).to(q.dtype)

    def keep_recent(self, k: Tensor, recent: Tensor, batch: Batch) -> None:
        for sequence, (first, last) in enumerate(pairwise(batch.starts.tolist())):
            if batch.trial is None or not batch.trial[sequence]:
                slot = recent[int(batch.slots[sequence])]
                earlier = torch.zeros_like(slot) if batch.fresh[sequence] else slot
                slot.copy_(torch.cat([earlier, k[first:last].to(recent.dtype)])[-len(slot) :])

    def select(
        self, q: Tensor, spec: IndexSpec, keys: Tensor, batch: Batch, weights: Tensor | None = None
    ) -> Tensor:
        chosen = torch.arange(spec.top, dtype=torch.int32, device=q.device).repeat(len(q), 1)
        for (first, last, length), pages in zip(_spans(batch), batch.page_table, strict=True):
            if length <= spec.reach:
                continue
            groups = torch.arange(length // spec.every, device=q.device)
            entries, places = _groups(keys, spec, pages, groups)
            held = entries[places].float()
            for rows in _slabs(max(first, last - (length - spec.reach)), last, spec.heads * len(groups)):
                by_head = (q[rows].float().unflatten(1, (spec.heads, -1)) @ held.T).relu()
                scores = (by_head if weights is None else by_head * weights[rows, :, None]).sum(1)
                scores.masked_fill_(groups >= (batch.positions[rows, None] + 1) // spec.every, -torch.inf)
                best = scores.argsort(dim=1, descending=True, stable=True)[:, : spec.top]
                chosen[rows] = best.sort(1).values.int()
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
        out = _attend(q.unflatten(1, (spec.heads, -1)), spec.scale, cache, batch, index, chosen).flatten(1)
        return out if gate is None else out * gate.float().sigmoid()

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
        queries = torch.cat([q.unflatten(1, (spec.heads, -1)) for q in (q_latent, q_rotary)], 2)
        return _attend(queries, spec.scale, cache, batch, index, chosen)[:, :, : spec.rank].flatten(1)


def _attend(
    queries: Tensor, scale: float, cache: Tensor, batch: Batch, index: IndexSpec, chosen: Tensor
) -> Tensor:
    """Returns sparse attention for `queries` [T, heads, dim], over a cache like that of `attend`."""
    if int(batch.lengths.max()) <= index.reach:
        return attend(queries, cache, batch, scale)
    out = torch.empty_like(queries)
    for rows in _slabs(0, len(queries), index.reach * 2 * queries[0].numel()):
        out[rows] = _attend_chosen(queries[rows], scale, cache, batch, index.every, chosen[rows], rows)
    return out


def _attend_chosen(
    queries: Tensor, scale: float, cache: Tensor, batch: Batch, every: int, chosen: Tensor, rows: slice
) -> Tensor:
    """Returns attention for some `rows` of the batch, each over a copy of its own tokens' entries."""
    own = batch.positions[rows, None]
    open_group = ((own + 1) // every).clamp(min=chosen.shape[1])
    firsts = torch.cat([chosen, open_group], 1) * every
    positions = (firsts[:, :, None] + torch.arange(every, device=own.device)).flatten(1)
    visible = positions <= own
    # A masked place repeats the row's first token, since an unwritten entry may be NaN.
    positions = torch.where(visible, positions, positions[:, :1])
    entries = indexable(cache).unflatten(3, (-1, queries.shape[2]))
    page_size = entries.shape[3]
    pages = batch.page_table[batch.sequences[rows, None], positions // page_size]
    held = entries[pages, :, :, positions % page_size].view(cache.dtype)
    held = held.to(queries.dtype).permute(3, 0, 2, 1, 4)
    grouped, mask = queries.unflatten(1, (cache.shape[1], -1)), visible[:, None, None]
    out = functional.scaled_dot_product_attention(grouped, held[0], held[-1], mask, scale=scale)
    return out.flatten(1, 2)


def _group_offsets(batch: Batch, firsts: Tensor, rows: Tensor) -> Tensor | None:
    """Returns the rotary offsets of the groups that start at the positions `firsts`, and end at `rows`."""
    if batch.rotary_offsets is None:
        return None
    offsets = batch.rotary_offsets[rows]
    anchored = offsets[:, Offset.ANCHOR] == firsts
    return torch.where(anchored[:, None], offsets[:, Offset.OF_ANCHOR :], offsets[:, :AXES])


def _spans(batch: Batch) -> list[tuple[int, int, int]]:
    """Returns each sequence's first row, the row after its last, and its length."""
    starts = batch.starts.tolist()
    return [*zip(starts[:-1], starts[1:], batch.lengths.tolist(), strict=True)]


def _groups(
    keys: Tensor, spec: IndexSpec, pages: Tensor, groups: Tensor
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Returns `keys` as [pages, groups of a page, head_dim], and the indices of a sequence's `groups`."""
    per_page = spec.page_size // spec.every
    return keys[:, 0, 0].unflatten(1, (per_page, -1)), (pages[groups // per_page], groups % per_page)


def _slabs(first: int, last: int, row_elements: int) -> list[slice]:
    """Cuts the rows from `first` to `last` into slices of at most `_MAX_ELEMENTS`, or else of one row."""
    step = max(1, _MAX_ELEMENTS // row_elements)
    return [slice(row, min(row + step, last)) for row in range(first, last, step)]
