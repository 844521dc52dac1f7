"""Residual blocks. A block takes the residual stream and updates it, with its own norms and scales."""

from typing import Protocol, runtime_checkable

from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.models.parts import Part
from disagg.models.residual import Stream


class Layer(Protocol):
    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        """Adds `scale` times this rank's part of the layer's output for x [T, hidden] to `residual`."""


@runtime_checkable
class Cached(Protocol):
    """A layer that looks at earlier tokens, through parts of the cache.

    `parts` has those that it writes, and so is empty for a layer that only reads another layer's.
    """

    @property
    def parts(self) -> tuple[Part, ...]: ...


@runtime_checkable
class KeepsState(Protocol):
    """A cached layer with a part in the state slot, which a batch with drafts reads and does not write."""

    def apply_accepted(self, batch: Batch, rows: Tensor) -> None:
        """Advances the state slots by the given `rows` of the last batch that had drafts."""


class Block:
    """Layers that read one RMSNorm of the residual stream, and each add `scale` times their output to it."""

    def __init__(self, norm: Tensor, *layers: Layer, scale: float = 1.0) -> None:
        self.norm, self.layers, self.scale = norm, layers, scale
        self.cached: list[Cached] = [layer for layer in layers if isinstance(layer, Cached)]

    def update(self, stream: Stream, batch: Batch) -> None:
        x, part = stream.norm(self.norm), stream.part()
        for layer in self.layers:
            layer.add(part, x, batch, self.scale)
        stream.add(part)


class SandwichBlock(Block):
    """A layer between two RMSNorms: the second one normalizes the output before it joins the stream.

    A `scalar` [1] then multiplies the whole stream.
    """

    def __init__(self, norm: Tensor, layer: Layer, output_norm: Tensor, scalar: Tensor | None = None) -> None:
        super().__init__(norm, layer)
        self.output_norm, self.scalar = output_norm, scalar

    def update(self, stream: Stream, batch: Batch) -> None:
        x, part = stream.norm(self.norm), stream.zeros()
        self.layers[0].add(part, x, batch, 1.0)
        stream.add_normalized(stream.summed(part), self.output_norm, self.scalar)
