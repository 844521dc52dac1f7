"""`NgramKernels` in plain torch: the reference for the other sets."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from disagg.kernels.interface import Batch
from disagg.kernels.ngram import MIN_GATE, GateSpec, Hashing, HostTable
from disagg.kernels.torch_hyper import normalize_streams

_DTYPES = {1: torch.float8_e4m3fn, 2: torch.bfloat16, 4: torch.float32}  # by `HostTable.item_bytes`


class TorchNgram:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def table(self, rows: HostTable, hashing: Hashing) -> tuple[HostTable, Hashing]:
        return rows, hashing

    def embed(self, table: tuple[HostTable, Hashing], history: Tensor, batch: Batch) -> Tensor:
        rows, hashing = table
        hashes, ended = [batch.tokens.long() * hashing.multipliers[0]], torch.zeros_like(batch.tokens).bool()
        for distance, multiplier in enumerate(hashing.multipliers[1:], 1):
            token = _earlier(batch.tokens[:, None], distance, history, batch)[:, 0].long()
            ended |= (batch.positions < distance) | (token == hashing.end_of_text)
            hashes.append(hashes[-1] ^ token.masked_fill(ended, hashing.end_of_text) * multiplier)
        by_head = torch.stack(hashes[1:], 1).repeat_interleave(len(hashing.sizes) // len(hashes[1:]), 1)
        ids = by_head.cpu().numpy() % hashing.sizes + hashing.offsets
        shard_of, row_of = np.divmod(ids, rows.shard_rows)
        found = np.empty((*ids.shape, rows.width), rows.shards[0].dtype)
        for shard in np.unique(shard_of):
            found[shard_of == shard] = rows.shards[shard][row_of[shard_of == shard]]
        values = torch.from_numpy(found).view(_DTYPES[rows.item_bytes]).float() * rows.scale
        return values.flatten(1).to(history.device, self._dtype)

    def gate_add(self, streams: Tensor, projected: Tensor, spec: GateSpec) -> Tensor:
        keys, value = projected[:, : streams.shape[1]], projected[:, streams.shape[1] :].float()
        queries = normalize_streams(streams, spec.count, spec.query_norm, spec.eps)
        keys = normalize_streams(keys, spec.count, spec.key_norm, spec.eps)
        product = (queries * keys).sum(2, keepdim=True) / value.shape[1] ** 0.5
        gate = (product.sign() * product.abs().clamp_min(MIN_GATE).sqrt()).sigmoid()
        gated = (gate * value[:, None]).flatten(1)
        streams += gated
        return normalize_streams(gated, spec.count, spec.output_norm, spec.eps).flatten(1).to(self._dtype)

    def convolve_add(self, streams: Tensor, x: Tensor, taps: Tensor, history: Tensor, batch: Batch) -> None:
        distances = range(history.shape[1], -1, -history.shape[1] // (len(taps) - 1))
        earlier = torch.stack([_earlier(x, distance, history, batch) for distance in distances], 1)
        streams += functional.silu((earlier.float() * taps).sum(1))

    def advance(self, x: Tensor, history: Tensor, batch: Batch) -> None:
        for sequence, joined in enumerate(_joined(x, history, batch)):
            if len(joined) > history.shape[1] and (batch.trial is None or not batch.trial[sequence]):
                history[batch.slots[sequence]] = joined[-history.shape[1] :]


def _joined(x: Tensor, history: Tensor, batch: Batch) -> Iterator[Tensor]:
    """Yields each sequence's history followed by its rows of x. A fresh sequence's history is zeros."""
    spans = pairwise(batch.starts.tolist())
    for (start, end), slot, fresh in zip(spans, batch.slots.tolist(), batch.fresh.tolist(), strict=True):
        past = torch.zeros_like(history[slot]) if fresh else history[slot]
        yield torch.cat([past, x[start:end].to(history.dtype)])


def _earlier(x: Tensor, distance: int, history: Tensor, batch: Batch) -> Tensor:
    """Returns, for each row of x, the one that lies `distance` rows earlier in its sequence, or zeros."""
    first = history.shape[1] - distance
    found = torch.cat([joined[first : len(joined) - distance] for joined in _joined(x, history, batch)])
    return found.masked_fill(batch.positions[:, None] < distance, 0)
