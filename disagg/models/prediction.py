"""A checkpoint's multi-token-prediction layer, which shares the model's embedding and head.

From the model's hidden state at position i - 1 and token i, the layer predicts token i + 1. It caches the K
and V of that pair at position i, so its pages depend only on the tokens up to their own, as every layer's do,
and any prompt with the same prefix can reuse them. Training puts the pair at i - 1, which gives the same
result, since attention sees only distances. Position 0 has no pair, so attention skips it.

The hidden state that a sequence's next token will pair with is kept in its state slot. So that state is
cached, stored and handed off together with the recurrent states.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.models.blocks import Block
from disagg.models.layers.attention import Attention
from disagg.models.loader import Loader
from disagg.models.model import Model, Stack
from disagg.models.parallel.heads import Heads
from disagg.models.parts import LATEST


class Names(NamedTuple):
    """A family's names for the layer's modules outside its blocks."""

    embedding_norm: str
    hidden_norm: str
    join: str  # projects the two norms' outputs, the embedding's first, to the blocks' residual stream
    final_norm: str


class PredictionLayer:
    """The layer's weights and its parts of the cache. Every method can be captured in a CUDA graph."""

    def __init__(
        self, load: Loader, model: Model, blocks: Iterable[Block], names: Names, norm_offset: float = 0
    ) -> None:
        """Loads the layer. Only the first of `blocks` has a cache: it is attention with `skips_first`."""
        self._model, self._kernels, self._eps = model, load.kernels, load.eps
        self._embedding_norm = load.norm(names.embedding_norm, offset=norm_offset)
        self._hidden_norm = load.norm(names.hidden_norm, offset=norm_offset)
        self._join = load.matrix(
            [load.linear(names.join, load.hidden, inputs=2 * load.hidden, replicated=True)]
        )
        self.stack = Stack(load, blocks, load.norm(names.final_norm, offset=norm_offset))
        (attention,) = (layer for block in self.stack.blocks for layer in block.cached)
        assert isinstance(attention, Attention)
        self._attention = attention
        whole = Heads(1, load.hidden, range(1))  # as a single head, of which every rank holds a copy
        # In the weights' dtype this part comes last in a slot, as the K and V do in each head of a page. So a
        # store can add or drop the layer's bytes.
        self._hidden = load.declare("hidden", LATEST, (load.hidden,), [whole], load.dtype)

    def remember(self, batch: Batch, hidden: Tensor, kept: Tensor) -> None:
        """Caches the K and V of a step's rows, and saves the hidden state of each sequence's last kept row.

        `hidden` is the model's output for all of `batch`. `kept` is int32 [S], and at least 1 unless the
        sequence is padding.
        """
        previous = self._kernels.shift_rows(hidden, kept, self._hidden.tensor, batch)
        x = self._kernels.rms_norm(self._pairs(batch, previous), self.stack.blocks[0].norm, self._eps)
        self._attention.store(x, batch)

    def latest(self, slots: Tensor) -> Tensor:
        """Returns the hidden states that `remember` saved in these slots, as fp32 [len(slots), hidden]."""
        return self._hidden.tensor.index_select(0, slots).float()

    def predict(self, batch: Batch, hidden: Tensor) -> Tensor:
        """Returns the input of `Model.logits` for the token after each row.

        It caches the rows' K and V, and leaves the state slots as they are.
        A row's `hidden` is that of the position before it: from `latest`, or the previous call's result.
        """
        return self.stack.forward(self._pairs(batch, hidden.float()), batch, None)

    def _pairs(self, batch: Batch, previous: Tensor) -> Tensor:
        """Returns the blocks' residual stream, from each row's token and the hidden state before it."""
        embedded = self._kernels.rms_norm(self._model.embed(batch), self._embedding_norm, self._eps)
        hidden = self._kernels.rms_norm(previous, self._hidden_norm, self._eps)
        return self._kernels.logits(torch.cat([embedded, hidden], dim=1), self._join)
