"""The `Tower`, which computes one image at a time, in stages between which a worker's streams can run.

Every tensor-parallel rank holds and computes the whole tower, so an image's embeddings depend on that image
alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.kernels.vision import Attend, PatchAttentionSpec
from disagg.models.loader import Loader
from disagg.models.towers.patches import Cutter, Grid
from disagg.protocol.images import Piece, Pixels, TowerInfo

# The number of patches in a band, which one stage computes. On one CPU core, the attention of 48 patches to
# the largest image takes about 0.2 s. A GPU needs more patches to be kept busy.
_CPU_BAND, _GPU_BAND = 48, 1024
PATCHES_AT_ONCE = 4096  # the most rows of a product, which bounds a layer's activations


class Layer(NamedTuple):
    """One layer of a vision transformer, as the functions before and after its attention.

    Each function takes rows of the residual stream.
    """

    spec: PatchAttentionSpec
    qkv: Callable[[Tensor], Tensor]  # returns the rows' queries, keys and values, before RoPE
    finish: Callable[[Tensor, Tensor], None]  # also takes the rows' attention, and updates the rows in place
    feature: Callable[[Tensor], Tensor] | None = None  # makes a DeepStack feature from the updated rows


@dataclass
class Encoding:
    """One image on its way through a tower."""

    grid: Grid
    patches: Tensor  # the patches' pixels, as bytes
    rotary: Tensor | None  # as `VisionKernels.rotate` takes it
    embeddings: Tensor  # the result, which the last stages fill
    residual: Tensor | None = None  # fp32
    qkv: Tensor | None = None  # of the current layer
    attend: Attend | None = None  # set once `qkv` is complete
    stages_done: int = 0
    adapter: int = 0  # the slot of the adapter that the next stages use


class Tower:
    """A vision tower, with its projection to the text model's width.

    `TowerInfo` describes its stages. A patch's bits do not depend on which stages run together.
    """

    def __init__(
        self,
        load: Loader,
        cutter: Cutter,
        embed: Callable[[Tensor, Grid], Tensor],
        layers: Sequence[Layer],
        project: Callable[[Tensor], Tensor],
        rotary: Callable[[Grid], Tensor] | None = None,
    ) -> None:
        """Makes a tower that runs `embed` before its first layer, and `project` after its last.

        `embed` takes some tokens' normalized patches to the residual stream, and `project` takes that to fp32
        [tokens, hidden].
        """
        self._cutter, self._embed, self._layers, self._project = cutter, embed, layers, project
        self._kernels, self._hidden, self._rotary = load.kernels, load.hidden, rotary
        self._adapters = load.adapters
        band = _GPU_BAND if load.kernels.traits.on_gpu else _CPU_BAND
        # The runner adds what depends on its memory and on the text model.
        self.info = TowerInfo(max(1, 2 * len(layers)), capacity=0, band=-(-band // cutter.merge**2))
        self._featured = [index for index, layer in enumerate(layers) if layer.feature]
        # The text model adds the nth DeepStack feature to an image's rows after its nth layer.
        self.deepstack = len(self._featured)
        self.width = (1 + self.deepstack) * load.hidden  # of the embeddings
        self.token_side = cutter.side * cutter.merge  # in pixels

    def begin(self, pixels: Pixels, dtype: torch.dtype = torch.float32) -> Encoding:
        """Returns an image before its first stage. Raises ValueError if its size gives no whole tokens.

        Its embeddings will have `dtype`.
        """
        grid, patches = self._cutter.cut(pixels)
        embeddings = patches.new_empty(grid.tokens, self.width, dtype=dtype)
        return Encoding(grid, patches, self._rotary(grid) if self._rotary else None, embeddings)

    def run(self, image: Encoding, first: int, stop: int) -> Tensor | None:
        """Runs an image's next stages, from `first` to before `stop`. After the last, returns its embeddings.

        They are [tokens, width] in reading order: what replaces the tokens' scaled embeddings, and then
        any DeepStack features.
        """
        stages = self.info.stages(image.grid.tokens)
        if not image.stages_done == first < stop <= stages:
            raise ValueError(f"stages {first} to {stop} cannot follow {image.stages_done} of {stages}")
        most = max(1, PATCHES_AT_ONCE // image.grid.merge**2)
        self._select(image.adapter, min(most, image.grid.tokens) * image.grid.merge**2)
        for piece in self.info.pieces(image.grid.tokens, first, stop):
            for done in range(0, piece.tokens, most):
                self._run_piece(
                    image, piece._replace(start=piece.start + done, tokens=min(most, piece.tokens - done))
                )
        image.stages_done = stop
        return image.embeddings if stop == stages else None

    def encode(self, pixels: Pixels, dtype: torch.dtype = torch.float32) -> Tensor:
        """Returns an image's embeddings, by running all its stages at once."""
        image = self.begin(pixels, dtype)
        self.run(image, 0, self.info.stages(image.grid.tokens))
        return image.embeddings

    def _select(self, slot: int, rows: int) -> None:
        """Selects the adapter in `slot` for all rows of the next products, which have at most `rows`."""
        kernels = self._kernels
        # The Triton kernels get a tensor even for slot 0, which is no adapter, so that the rehearsal at the
        # start compiles the kernels that adapters need.
        given = slot or (self._adapters.limits and kernels.traits.graphs)
        slots = torch.full((rows,), slot, dtype=torch.int32, device=kernels.device) if given else None
        self._adapters.select(slots)

    def _run_piece(self, image: Encoding, piece: Piece) -> None:
        tokens, per_token = slice(piece.start, piece.start + piece.tokens), image.grid.merge**2
        patches, total = slice(tokens.start * per_token, tokens.stop * per_token), len(image.patches)
        if piece.number == 0:
            embedded = self._embed(self._cutter.normalize(image.patches[patches]), image.grid.part(patches))
            image.residual = self._filled(image.residual, embedded, patches, total)
        assert image.residual is not None
        rows, index = image.residual[patches], piece.number // 2
        outputs = image.embeddings[tokens].split_with_sizes([self._hidden] * (1 + self.deepstack), 1)
        if piece.attends:
            assert image.attend
            layer = self._layers[index]
            layer.finish(rows, image.attend(patches))
            if layer.feature:
                outputs[1 + self._featured.index(index)].copy_(layer.feature(rows))
            if patches.stop == total:
                image.qkv = image.attend = None
        elif self._layers:
            layer, vision = self._layers[index], self._kernels.vision
            qkv = layer.qkv(rows)
            if image.rotary is not None:
                vision.rotate(qkv, layer.spec, image.rotary[patches])
            image.qkv = self._filled(image.qkv, qkv, patches, total)
            if patches.stop == total:
                image.attend = vision.attention(image.qkv, layer.spec)
        if piece.number == self.info.passes - 1:
            outputs[0].copy_(self._project(rows))

    def _filled(self, whole: Tensor | None, part: Tensor, rows: slice, total: int) -> Tensor:
        """Writes `part` into the `rows` of `whole`, a tensor of `total` rows, which is made if it is None.

        Returns `whole`, or `part` itself if that has all the rows.
        """
        if len(part) == total:
            return part
        if whole is None:
            whole = self._kernels.vision.empty_rows(part, total)
        whole[rows] = part
        return whole
