"""The `Tower`, which computes one image at a time, in stages between which a worker's streams can run.

Every tensor-parallel rank holds and computes the whole tower, so an image's embeddings depend on that image
alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from disagg.models.towers.patches import Cutter, Grid
from disagg.protocol.images import Pixels


@dataclass
class Encoding:
    """One image on its way through a tower."""

    grid: Grid
    # Before the first stage, the patches' bytes; then their fp32 residual stream; and last the embeddings.
    state: Tensor
    rotary: Tensor | None = None  # as `VisionKernels.rotate` takes it
    features: list[Tensor] = field(default_factory=list)  # DeepStack's so far, each [tokens, hidden]
    stages_done: int = 0


# One piece of a tower's work, which updates an `Encoding` in place.
Layer = Callable[[Encoding], None]


class Tower:
    """A vision tower, with its projection to the text model's width."""

    def __init__(
        self,
        cutter: Cutter,
        embed: Callable[[Tensor, Grid], Tensor],
        blocks: Sequence[Layer],
        project: Callable[[Tensor], Tensor],
        *,
        hidden: int,
        rotary: Callable[[Grid], Tensor] | None = None,
        deepstack: int = 0,
    ) -> None:
        """Each of `blocks` is a stage. The first stage also embeds the patches, and the last projects them.

        `embed` takes the normalized patches to the residual stream, and `project` takes that to fp32
        [tokens, hidden]. The blocks append `deepstack` features of the same shape.
        """
        self._cutter, self._embed, self._blocks, self._project = cutter, embed, blocks, project
        self._rotary = rotary
        self.stages = max(1, len(blocks))
        # The text model adds the nth DeepStack feature to an image's rows after its nth layer.
        self.deepstack = deepstack
        self.width = (1 + deepstack) * hidden  # of the embeddings
        self.token_side = cutter.side * cutter.merge  # in pixels

    def begin(self, pixels: Pixels) -> Encoding:
        """Returns an image before its first stage. Raises ValueError if its size gives no whole tokens."""
        return Encoding(*self._cutter.cut(pixels))

    def run(self, image: Encoding, first: int, stop: int) -> Tensor | None:
        """Runs an image's next stages, from `first` to before `stop`. After the last, returns its embeddings.

        They are fp32 [tokens, width] in reading order: what replaces the tokens' scaled embeddings, and then
        any DeepStack features.
        """
        if not image.stages_done == first < stop <= self.stages:
            raise ValueError(f"stages {first} to {stop} cannot follow {image.stages_done} of {self.stages}")
        if first == 0:
            image.state = self._embed(self._cutter.normalize(image.state), image.grid)
            image.rotary = self._rotary(image.grid) if self._rotary else None
        for block in self._blocks[first:stop]:
            block(image)
        image.stages_done = stop
        if stop < self.stages:
            return None
        image.state = torch.cat([self._project(image.state), *image.features], dim=1)
        image.rotary, image.features = None, []
        return image.state

    def encode(self, pixels: Pixels) -> Tensor:
        """Returns an image's embeddings, by running all its stages at once."""
        self.run(image := self.begin(pixels), 0, self.stages)
        return image.state
