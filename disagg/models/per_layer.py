"""Gemma 4's per-layer embeddings: each layer gates a narrow vector of the token's, and adds it to the stream.

A token's vectors for all layers are its row of a second embedding table, plus a projection of its ordinary
embedding. Ranks divide that table's vocabulary, and each layer's width.
"""

from collections.abc import Iterable

from torch import Tensor

from disagg.checkpoint.image_tokens import ImageTokens
from disagg.errors import DisaggError
from disagg.kernels.interface import Batch
from disagg.models.blocks import Block
from disagg.models.loader import Loader
from disagg.models.model import Stack, look_up, vocabulary_share
from disagg.models.residual import Stream

WIDTH = "hidden_size_per_layer_input"  # the config's option for the width of one layer's vector
_TABLE = "model.embed_tokens_per_layer"


class PerLayerInputs:
    """The weights that make the tokens' vectors, and the vectors of the forward pass that is running."""

    values: Tensor  # fp32 [T, layers * width]; there are none between two passes

    def __init__(self, load: Loader) -> None:
        config, model = load.config, load / "model"
        if config.size("vocab_size_per_layer_input") != config.size("vocab_size"):
            raise DisaggError(
                "config.json: a vocab_size_per_layer_input unlike vocab_size is not implemented"
            )
        self._kernels, self._ranks, self._width = load.kernels, load.ranks, config.size(WIDTH)
        total, self._held = len(config.layer_types()) * self._width, vocabulary_share(load)
        table = load.table(_TABLE, self._held, embeds=True, width=total)
        self._table = load.adapters.table(table, load.matrices[_TABLE], self._held)
        self._project = load.matrix([model.linear("per_layer_model_projection", total, replicated=True)])
        # The sum is divided by the root of 2, which each term does for itself. The projection is divided by
        # the root of the hidden size before its norm, which only makes the norm's epsilon count for more.
        self._norm = model.norm("per_layer_projection_norm", self._width) * 0.5**0.5
        self._scale, self._eps = (self._width / 2) ** 0.5, load.eps * load.hidden
        self._padding = ImageTokens.of(config).padding

    def compute(self, embedded: Tensor, batch: Batch) -> None:
        """Sets `values` for a batch whose embeddings are `embedded`. Images take the padding token's row."""
        kernels, each, tokens = self._kernels, (-1, self._width), batch.tokens
        if batch.images:
            tokens = tokens.index_fill(0, batch.images.rows, self._padding)
        self.values = look_up(kernels, self._ranks, tokens, self._table, len(self._held), self._scale)
        projected = kernels.logits(kernels.pointwise.as_activation(embedded), self._project)
        kernels.norm_add(self.values.view(each), projected.view(each), self._norm, self._eps)


class PerLayerBlock(Block):
    """Adds the RMSNorm of a projection of one layer's vector, which the stream gates with no norm before.

    `scalar` [1] then multiplies the whole stream.
    """

    def __init__(self, load: Loader, inputs: PerLayerInputs, index: int, scalar: Tensor) -> None:
        super().__init__(load.norm("post_per_layer_input_norm"))
        self._kernels, self._inputs, self._scalar = load.kernels, inputs, scalar
        inner = load.heads(WIDTH)
        self._gate = load.matrix(load.rows("per_layer_input_gate", inner))
        self._projection = load.output("per_layer_projection", inner)
        self._columns = slice(index * inner.whole + inner.held.start, index * inner.whole + inner.held.stop)

    def update(self, stream: Stream, batch: Batch) -> None:
        kernels, part = self._kernels, stream.zeros()
        gate = kernels.linear(kernels.pointwise.as_activation(stream.values), self._gate)
        gated = kernels.pointwise.geglu(gate, self._inputs.values[:, self._columns])
        kernels.linear_add(part, gated, self._projection)
        stream.add_normalized(stream.summed(part), self.norm, self._scalar)


class PerLayerStack(Stack):
    """Blocks among which are `PerLayerBlock`s, whose inputs it computes first."""

    def __init__(self, load: Loader, blocks: Iterable[Block], inputs: PerLayerInputs) -> None:
        super().__init__(load, blocks, load.norm("model.norm"))
        self._inputs, self._stream = inputs, Stream

    def forward(self, embedded: Tensor, batch: Batch, rows: Tensor | None) -> Tensor:
        self._inputs.compute(embedded, batch)
        try:
            return super().forward(embedded, batch, rows)
        finally:
            del self._inputs.values

    def _select(self, residual: Tensor, rows: Tensor) -> Tensor:
        self._inputs.values = self._inputs.values.index_select(0, rows)
        return super()._select(residual, rows)
