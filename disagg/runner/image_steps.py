"""Lays out the rows of prompts with images, for both runners.

All tokens after a prompt's last image share one row of rotary offsets, which a table on the device keeps for
each sequence. So their steps are ordinary ones, which a graph or a replay can run. A step that computes any
earlier token of such a prompt has an `Overlay` on its batch, and runs without a graph or a replay.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from msgspec import structs
from numpy.typing import NDArray
from torch import Tensor

from disagg.checkpoint.image_tokens import ImageTokens
from disagg.kernels.images import ImageRows, Offset
from disagg.kernels.interface import Batch
from disagg.protocol.images import FIRST_IMAGE_TOKEN, Image
from disagg.protocol.step import SeqInput, Step
from disagg.runner.embeddings import Embeddings
from disagg.runner.residents import Resident, Residents
from disagg.runner.rotary_offsets import later_offsets, row_offsets

Upload = Callable[[NDArray[Any]], Tensor]


@dataclass(frozen=True)
class Overlay:
    """What a step's batch needs beyond the runner's tables. Its tensors are on the device."""

    images: ImageRows | None
    last_visible: Tensor | None  # the last position that each of the images' rows may attend to
    offsets: tuple[Tensor, Tensor] | None  # some rows, and their rotary offsets

    def on(self, batch: Batch) -> Batch:
        """Returns `batch` with this overlay's image rows, rotary offsets and `last_visible`."""
        batch = replace(batch, images=self.images)
        if self.offsets and batch.rotary_offsets is not None:
            batch = replace(batch, rotary_offsets=batch.rotary_offsets.index_copy(0, *self.offsets))
        if self.images and self.last_visible is not None:
            last_visible = batch.positions.index_copy(0, self.images.rows, self.last_visible)
            batch = replace(batch, last_visible=last_visible)
        return batch


class ImageSteps:
    """A runner's handling of image tokens. Without `embeddings`, their K and V must already be cached."""

    def __init__(
        self, rules: ImageTokens, residents: Residents, embeddings: Embeddings | None, device: torch.device
    ) -> None:
        self._rules, self._residents, self._embeddings = rules, residents, embeddings
        # Each sequence's `later_offsets`, by its index. The table never moves, so a graph may read it.
        size = residents.table_shape[1], Offset.WIDTH
        self.offsets = torch.zeros(size, dtype=torch.int32, device=device) if rules.sections else None
        self._shifted: set[int] = set()  # the indices whose row of `offsets` belongs to a prompt with images

    def prepare(self, step: Step, started: list[Resident], upload: Upload) -> tuple[Step, Overlay | None]:
        """Does a step's tower work. Call it after `Residents` has recorded the step.

        Returns the step with the placeholder for each image token, and its batch's overlay, if it needs one.
        """
        if self._embeddings:
            self._embeddings.update(step.dropped_images, step.tower)
        elif step.tower:
            raise ValueError("a step has work for a tower, and this model has none")
        self._write_offsets(started, upload)
        if not any(self._residents[item.sequence].images for item in step.inputs):
            return step, None
        inputs = [self._with_placeholders(item) for item in step.inputs]
        return structs.replace(step, inputs=inputs), self._overlay(step, upload)

    def _write_offsets(self, started: list[Resident], upload: Upload) -> None:
        if self.offsets is None:
            return
        if changed := [each for each in started if each.images or each.index in self._shifted]:
            self._shifted -= {each.index for each in changed}
            self._shifted |= {each.index for each in changed if each.images}
            entries = np.stack([later_offsets(each.images, self._rules.group) for each in changed])
            self.offsets.index_copy_(0, upload(np.array([each.index for each in changed])), upload(entries))

    def _with_placeholders(self, item: SeqInput) -> SeqInput:
        placeholder = self._rules.placeholder
        requests = [
            structs.replace(each, token=placeholder) if (each.token or 0) >= FIRST_IMAGE_TOKEN else each
            for each in item.requests
        ]
        return structs.replace(item, tokens=self._residents.in_vocabulary(item.tokens), requests=requests)

    def _overlay(self, step: Step, upload: Upload) -> Overlay | None:
        rows: list[int] = []
        last_visible: list[int] = []
        features: list[Tensor] = []
        for item, first_row, images in self._among_images(step):
            for image in images:
                first, stop = max(image.start, item.start), min(image.end, item.end)
                if first >= stop:
                    continue
                if self._rules.bidirectional and stop < image.end:
                    raise ValueError("a chunk ends within an image whose tokens attend to each other")
                rows += range(first_row + first - item.start, first_row + stop - item.start)
                last_visible += [image.end - 1] * (stop - first)
                features.append(self._features(image)[first - image.start : stop - image.start])
        offsets = self._offsets(step, upload) if self._rules.sections else None
        if not rows:
            return Overlay(None, None, offsets) if offsets else None
        reach = upload(np.array(last_visible, np.int32)) if self._rules.bidirectional else None
        return Overlay(ImageRows(upload(np.array(rows)), torch.cat(features).float()), reach, offsets)

    def _offsets(self, step: Step, upload: Upload) -> tuple[Tensor, Tensor] | None:
        """Returns the rows that cannot use their sequence's row of `offsets`, and the offsets of each."""
        rows, entries = [], []
        for item, first_row, images in self._among_images(step):
            rows.append(np.arange(first_row, first_row + len(item.tokens)))
            entries.append(row_offsets(images, item.start, item.end, self._rules.group))
        return (upload(np.concatenate(rows)), upload(np.concatenate(entries))) if rows else None

    def _among_images(self, step: Step) -> Iterator[tuple[SeqInput, int, list[Image]]]:
        """Yields each input that starts before its last image's end, its first row, and all its images."""
        streams = step.streams
        row = sum(1 + len(streams.drafts.get(sequence, ())) for sequence in streams.sequences)
        for item in step.inputs:
            images = self._residents[item.sequence].images
            if images and item.start < images[-1].end:
                yield item, row, images
            row += len(item.tokens)

    def _features(self, image: Image) -> Tensor:
        if not self._embeddings:
            raise ValueError("an input holds an image's tokens, and this model has no tower")
        return self._embeddings.of(image)
