"""Residual blocks. A block takes the residual stream and updates it, with its own norms and scales."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.models.parts import Part
from disagg.models.residual import Stream


class Layer(Protocol):
    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        """Adds `scale` times this rank's part of the layer's output for x [T, hidden] to `residual`."""


@runtime_checkable
class Projects(Protocol):
    """A layer that reads its input only through one matrix, so that a norm can be fused into that product."""

    project: Any

    def add_projected(self, residual: Tensor, projected: Tensor, batch: Batch, scale: float) -> None:
        """Does what `add` does, given the product of x and `project`."""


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
        self._sole = layers[0] if len(layers) == 1 and isinstance(layers[0], Projects) else None

    def update(self, stream: Stream, batch: Batch) -> None:
        stream.add(self._output(stream, batch, stream.part))

    def _output(self, stream: Stream, batch: Batch, target: Callable[[], Tensor]) -> Tensor:
        """Adds the layers' outputs to the tensor that `target` gives after the norm, and returns it."""
        if self._sole:
            projected, part = stream.project(self.norm, self._sole.project), target()
            self._sole.add_projected(part, projected, batch, self.scale)
            return part
        x, part = stream.norm(self.norm), target()
        for layer in self.layers:
            layer.add(part, x, batch, self.scale)
        return part


class SandwichBlock(Block):
    """A layer between two RMSNorms: the second one normalizes the output before it joins the stream.

    A `scalar` [1] then multiplies the whole stream.
    """

    def __init__(self, norm: Tensor, layer: Layer, output_norm: Tensor, scalar: Tensor | None = None) -> None:
        super().__init__(norm, layer)
        self.output_norm, self.scalar = output_norm, scalar

    def update(self, stream: Stream, batch: Batch) -> None:
        part = self._output(stream, batch, stream.zeros)
        stream.add_normalized(stream.summed(part), self.output_norm, self.scalar)
