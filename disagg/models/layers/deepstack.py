"""DeepStack, by which Qwen3-VL's first decoder layers get features from inside its vision tower."""

from torch import Tensor

from disagg.kernels.interface import Batch
from disagg.models.loader import Loader


class DeepStack:
    """A layer that adds one of the tower's intermediate features to the rows of images, as in Qwen3-VL.

    The first decoder layers get one feature each. In a later one, this layer does nothing.
    """

    def __init__(self, load: Loader, index: int) -> None:
        self._columns = slice((index + 1) * load.hidden, (index + 2) * load.hidden)
        # Only rank 0 adds the feature, because the ranks' results are summed.
        self._adds = not load.ranks.rank

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        if self._adds and batch.images and self._columns.stop <= batch.images.features.shape[1]:
            rows, features = batch.images
            total = residual.index_select(0, rows) + scale * features[:, self._columns]
            residual.index_copy_(0, rows, total.to(residual.dtype))
