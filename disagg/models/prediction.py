"""The multi-token-prediction layer of Qwen3-Next and Qwen3.5, which shares the model's embedding and head."""

from collections.abc import Iterable

import torch
from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.models.blocks import Block
from disagg.models.loader import Loader
from disagg.models.model import Model, Stack


class PredictionLayer:
    """A layer that predicts token i + 2 from the model's hidden state at position i and token i + 1."""

    def __init__(self, load: Loader, model: Model, blocks: Iterable[Block]) -> None:
        self._model, self._eps = model, load.eps
        self._norms = [load.norm(f"pre_fc_norm_{name}", offset=1) for name in ("embedding", "hidden")]
        self._join = load.matrix([load.linear("fc", load.hidden, inputs=2 * load.hidden)])
        self.stack = Stack(load, blocks, load.norm("norm", offset=1))

    def forward(self, batch: Batch, hidden: Tensor, rows: Tensor | None = None) -> Tensor:
        """Runs the layer, and returns the input of `Model.logits` for `rows`, by default all.

        For the row at position i, `hidden` has the hidden state at i, and `batch.tokens` has token i + 1.
        """
        kernels, inputs = self._model.kernels, (self._model.embed(batch.tokens), hidden.float())
        x = [kernels.rms_norm(each, norm, self._eps) for each, norm in zip(inputs, self._norms, strict=True)]
        return self.stack.forward(kernels.logits(torch.cat(x, dim=1), self._join), batch, rows)
