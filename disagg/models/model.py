"""The forward pass that all families share. T is the number of tokens in a flat batch.

The pass never waits for the device or branches on a tensor's values, so it can be captured in a CUDA graph.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from disagg.kernels.interface import Batch, Kernels
from disagg.models.adapters import EMBEDDING, HEAD
from disagg.models.blocks import Block, KeepsState
from disagg.models.loader import Loader
from disagg.models.matrices import MatrixSpec
from disagg.models.parallel.collectives import Collectives
from disagg.models.residual import FusedStream, Stream, fuses_sums
from disagg.models.towers import load_tower

# Each GPU holds all of an embedding with at most this many elements, which saves a sum over the ranks.
_SMALL_TABLE = 1 << 29


class Stack:
    """Residual blocks over one residual stream, and the final norm after them."""

    def __init__(self, load: Loader, blocks: Iterable[Block], norm: Tensor) -> None:
        self.kernels, self.ranks, self.eps = load.kernels, load.ranks, load.eps
        self.blocks, self.norm, self._adapters = list(blocks), norm, load.adapters
        self._stream = FusedStream if fuses_sums(load.kernels, load.ranks) else Stream
        self._stateful = [
            layer for block in self.blocks for layer in block.cached if isinstance(layer, KeepsState)
        ]
        # After the last block that writes to the cache, a row matters only if its logits are wanted.
        writes = [any(layer.parts for layer in block.cached) for block in self.blocks]
        cut = max((index + 1 for index, each in enumerate(writes) if each), default=0)
        self._body, self._tail = self.blocks[:cut], self.blocks[cut:]

    def forward(self, embedded: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
        """Runs the blocks, and returns the final norm of `rows`, or of all rows. Overwrites `embedded`."""
        self._adapters.select(batch.adapters)
        residual = self._run(self._body, self._start(embedded), batch)
        if rows is not None:
            if not len(rows):
                return embedded[:0]
            residual = self._select(residual, rows)
            if batch.adapters is not None:
                self._adapters.select(batch.adapters.index_select(0, rows))
            if any(block.cached for block in self._tail):
                batch = batch.of_rows(rows)
        return self._end(self._run(self._tail, residual, batch))

    def apply_accepted(self, batch: Batch, rows: Tensor) -> None:
        """Advances the state slots by `rows` of the last batch with drafts. `batch` has only those rows."""
        self._adapters.select(batch.adapters)
        for layer in self._stateful:
            layer.apply_accepted(batch, rows)

    def _start(self, embedded: Tensor) -> Tensor:
        """Returns the residual that the first block takes."""
        return embedded

    def _select(self, residual: Tensor, rows: Tensor) -> Tensor:
        """Returns the residual of `rows`, which are all that the remaining blocks compute."""
        return self.kernels.take_rows(residual, rows)

    def _end(self, residual: Tensor) -> Tensor:
        """Returns the head's input, from the last block's residual."""
        return self.kernels.rms_norm(residual, self.norm, self.eps)

    def _run(self, blocks: list[Block], residual: Tensor, batch: Batch) -> Tensor:
        stream = self._stream(residual, self.kernels, self.ranks, self.eps)
        for block in blocks:
            block.update(stream, batch)
        return stream.finish()


class Model:
    """One rank's share of a language model: an embedding, a `Stack` of blocks and an LM head.

    Each rank computes the logits of `vocab_shard` tokens. All ranks end with the same residual and logits.
    """

    def __init__(
        self,
        load: Loader,
        blocks: Iterable[Block],
        *,
        norm: str = "model.norm",
        norm_offset: float = 0,
        embedding_scale: float = 1.0,
        logit_divisor: float = 1.0,
        logit_cap: float | None = None,
        stack: Callable[[Loader, Iterable[Block]], Stack] | None = None,
    ) -> None:
        """Loads the model. `stack` builds another kind of `Stack`, with its own end in place of `norm`.

        With a `logit_cap`, the logits pass through cap * tanh(logit / cap).
        """
        self.kernels, self.ranks, self.adapters = load.kernels, load.ranks, load.adapters
        self.embedding_scale, self.logit_divisor = embedding_scale, logit_divisor
        self.logit_cap = logit_cap
        self.vocab_size = load.config.size("vocab_size")
        own = vocabulary_share(load)
        self.vocab_shard = len(own)
        tables = load.weights.tables(load.config)
        # A matrix is in memory twice while it is copied, so the largest go first and `blocks` is lazy.
        head = load.table(tables.head, own, multiplies=True, embeds=tables.tied)
        small = self.vocab_size * load.hidden <= _SMALL_TABLE
        self._replicated = small and fuses_sums(load.kernels, load.ranks)
        embedded = range(self.vocab_size) if self._replicated else own
        shares_head = tables.tied and not self._replicated
        embedding = head if shares_head else load.table(tables.embedding, embedded, embeds=True)
        # An adapter changes the head and the embedding separately, even if they are tied.
        shape = self.vocab_size, load.hidden
        self.head = load.adapters.table(head, MatrixSpec(HEAD, *shape), own)
        self.embedding = load.adapters.table(embedding, MatrixSpec(EMBEDDING, *shape), embedded)
        self.stack = (
            stack(load, blocks) if stack else Stack(load, blocks, load.norm(norm, offset=norm_offset))
        )
        self.tower = load_tower(load)

    def forward(self, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Runs a batch and writes its cache. Returns the input of `logits` for `rows`, by default all."""
        embedded, images = self.embed(batch), batch.images
        has_deepstack = images is not None and images.features.shape[1] > embedded.shape[1]
        if rows is not None and (has_deepstack or batch.last_visible is not None):
            # DeepStack and `last_visible` index the whole batch's rows, so the last blocks cannot leave any
            # out.
            return self.stack.forward(embedded, batch, None).index_select(0, rows)
        return self.stack.forward(embedded, batch, rows)

    def logits(self, hidden: Tensor, adapters: Tensor | None = None) -> Tensor:
        """Returns the logits of the whole vocabulary, as fp32 [rows, vocab_size].

        `adapters` has the slot of each row of `hidden`, as `Batch.adapters` does.
        """
        self.adapters.select(adapters)
        logits = self.kernels.logits(hidden, self.head)
        if self.logit_cap:
            self.kernels.pointwise.soft_cap(logits, self.logit_cap)
        if self.ranks.size > 1:
            logits = torch.cat(self.ranks.gather(logits), dim=1)[:, : self.vocab_size]
        return logits if self.logit_divisor == 1 else logits.div_(self.logit_divisor)

    def embed(self, batch: Batch) -> Tensor:
        """Returns the residual stream at its start, as fp32 [T, hidden].

        A row has its token's scaled embedding, or within an image the tower's, which is not scaled.
        """
        self.adapters.select(batch.adapters)
        embedded = self._look_up(batch.tokens)
        if batch.images:
            embedded.index_copy_(0, batch.images.rows, batch.images.features[:, : embedded.shape[1]])
        return embedded

    def _look_up(self, tokens: Tensor) -> Tensor:
        if self._replicated:
            return self.kernels.embed(tokens, self.embedding, self.embedding_scale)
        return look_up(
            self.kernels, self.ranks, tokens, self.embedding, self.vocab_shard, self.embedding_scale
        )


def vocabulary_share(load: Loader) -> range:
    """Returns the rows of a table that this rank holds. The last rank's may reach beyond the vocabulary."""
    count = -(-load.config.size("vocab_size") // load.ranks.size)
    return range(load.ranks.rank * count, (load.ranks.rank + 1) * count)


def look_up(
    kernels: Kernels[Any, Any], ranks: Collectives, tokens: Tensor, table: Any, held: int, scale: float
) -> Tensor:
    """Returns `scale` times the tokens' rows, in fp32, of a table of which each rank holds `held` rows."""
    if ranks.size == 1:
        return kernels.embed(tokens, table, scale)
    local = tokens - ranks.rank * held
    clamped = local.clamp(0, held - 1)
    part = kernels.embed(clamped, table, scale) * (clamped == local)[:, None]
    total = torch.zeros_like(part)
    ranks.add(total, part)
    return total
