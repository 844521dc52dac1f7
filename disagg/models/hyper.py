"""Hyper-connections: a residual of several streams, which each block mixes for its input and adds to.

Every rank holds all of a mixer, so the streams are the same on every rank.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional

from disagg.kernels.hyper import Injection
from disagg.kernels.interface import Batch, Kernels
from disagg.models.blocks import Block, Layer
from disagg.models.loader import Loader
from disagg.models.model import Stack
from disagg.models.parallel.collectives import Collectives
from disagg.models.residual import Stream

_ALIGNMENT = 16  # a GPU stores a product's rows in whole vectors only if this divides their width


class Mixer:
    """The weights that mix the streams into one input, and that share a block's output among the streams."""

    def __init__(self, load: Loader, *, injects: bool = True) -> None:
        """Loads a mixer. The model's last one has no output to share, and so is not one that `injects`."""
        self.count, rank = load.config.size("hc_count"), load.config.size("hc_lowrank")
        width = self.count * load.hidden
        self.norm = load.norm("hc_norm", width, offset=1)
        linear = partial(load.linear, exact=True, replicated=True)
        parts = [linear("input_mix_weight_down", rank, inputs=width)]
        if injects:
            parts.append(linear("block_inject_weight", self.count, inputs=width))
        self.widths = [rank, self.count * injects]
        self.widths.append(padding := -sum(self.widths) % _ALIGNMENT)
        parts[-1] = parts[-1].map_rows(lambda rows: functional.pad(rows, (0, 0, 0, padding)))
        self.down = load.matrix(parts)
        self.up = load.matrix([linear("input_mix_weight_up", width, inputs=rank)])


class HyperStream(Stream):
    """The fp32 streams [T, count * hidden]. A block's output joins them in the next block's first kernel."""

    def __init__(self, values: Tensor, kernels: Kernels[Any, Any], ranks: Collectives, eps: float) -> None:
        super().__init__(values, kernels, ranks, eps)
        self._pending: Injection | None = None

    def mix(self, mixer: Mixer) -> tuple[Tensor, Injection]:
        """Returns a block's input, and an `Injection` to whose zeros the block's layers add their output."""
        kernels, hyper = self._kernels, self._kernels.hyper
        normed = hyper.norm(self._values, mixer.count, mixer.norm, self._eps, self._pending)
        self._pending = None
        narrow, logits, _ = kernels.linear(normed, mixer.down).split_with_sizes(mixer.widths, 1)
        gates = kernels.linear(hyper.activate(narrow, mixer.count), mixer.up)
        x, zeros = hyper.mix(normed, gates, mixer.count)
        return x, Injection(zeros, logits)

    def inject(self, part: Injection) -> None:
        """Adds the sum of all ranks' outputs to the streams. `part` is what `mix` returned."""
        self._pending = part
        if self._ranks.size > 1:
            self._pending = part._replace(output=self._kernels.zeros_like(part.output))
            self._ranks.add(self._pending.output, part.output)

    def finish(self) -> Tensor:
        """Returns the streams, with everything that was injected. A block may add to them in place."""
        if self._pending:
            self._kernels.hyper.inject(self._values, self._pending)
            self._pending = None
        return self._values


class HyperBlock(Block):
    """Layers that read one mixture of the streams, and whose summed output is shared among the streams."""

    def __init__(self, mixer: Mixer, *layers: Layer) -> None:
        super().__init__(mixer.norm, *layers)
        self.mixer = mixer

    def update(self, stream: Stream, batch: Batch) -> None:
        assert isinstance(stream, HyperStream)
        x, part = stream.mix(self.mixer)
        for layer in self.layers:
            layer.add(part.output, x, batch, 1.0)
        stream.inject(part)


class HyperStack(Stack):
    """Blocks over streams that each start as the embedding, with a last mixer in place of the final norm."""

    def __init__(self, load: Loader, blocks: Iterable[Block], mixer: str) -> None:
        self._mixer = Mixer(load / mixer, injects=False)
        super().__init__(load, blocks, self._mixer.norm)
        self._stream = HyperStream

    def _start(self, embedded: Tensor) -> Tensor:
        return self.kernels.hyper.spread(embedded, self._mixer.count)

    def _end(self, residual: Tensor) -> Tensor:
        return HyperStream(residual, self.kernels, self.ranks, self.eps).mix(self._mixer)[0]
