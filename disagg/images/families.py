"""Chooses a checkpoint's processor, and reads its files."""

import json
import logging
from functools import partial

from disagg.checkpoint.hub import Checkpoint
from disagg.checkpoint.vision import (
    UnsupportedTower,
    Vision,
    find_vision,
    image_computation,
    processor_settings,
)
from disagg.errors import DisaggError, InvalidRequestError
from disagg.images.gemma4 import Gemma4Processor
from disagg.images.idefics3 import Idefics3Processor
from disagg.images.processor import Json, Processor, Settings
from disagg.images.qwen import QwenProcessor

# By the module of the model's tower.
_PROCESSORS: dict[str, type[Processor]] = {
    "qwen": QwenProcessor,
    "gemma4": Gemma4Processor,
    "gemma4_unified": Gemma4Processor,
    "idefics3": Idefics3Processor,
}

# Qwen's examples send these options of video with every request, also with one that has only images.
_OF_VIDEO = {"fps", "do_sample_frames", "num_frames", "min_frames", "max_frames", "videos_kwargs"}

log = logging.getLogger(__name__)


class Processors:
    """A vision model's processors: the server's `default`, and those with a request's own settings."""

    def __init__(self, checkpoint: Checkpoint, vision: Vision) -> None:
        """Raises `UnsupportedTower` if the checkpoint's own settings are not valid."""
        config = checkpoint.config()
        self._make = partial(_PROCESSORS[vision.module], vision, Settings(config.outer, "config.json"))
        changes = _flattened(json.loads(checkpoint.files.mm_processor_kwargs or "{}"))
        self._table = _changed(processor_settings(checkpoint.folder), changes)
        where = "preprocessor_config.json" + (" with mm_processor_kwargs" if changes else "")
        try:
            self.default = self._make(settings := Settings(self._table, where))
        except DisaggError as error:
            if changes:
                raise
            raise UnsupportedTower(f"the vision tower is not loaded: {error}") from None
        self.default.salt = json.dumps(image_computation(config)).encode()
        if unread := changes.keys() - settings.read:
            log.warning("mm_processor_kwargs has options that we ignore: %s", sorted(unread))

    def for_request(self, kwargs: Json) -> Processor:
        """Returns the processor for a request's `mm_processor_kwargs`.

        Those settings may not allow a larger tile than the server's do, since the workers have sized their
        memory for the server's.
        """
        changes, field = _flattened(kwargs), "mm_processor_kwargs"
        try:
            processor = self._make(settings := Settings(_changed(self._table, changes), field))
        except DisaggError as error:
            raise InvalidRequestError(str(error), field) from None
        if unread := changes.keys() - settings.read - _OF_VIDEO:
            known = ", ".join(sorted(settings.read))
            raise InvalidRequestError(f"{field}: this model takes {known}; not {min(unread)!r:.100}", field)
        if processor.max_tokens > (limit := self.default.max_tokens):
            problem = f"{field} allow an image {processor.max_tokens} tokens"
            raise InvalidRequestError(f"{problem}, and the limit is {limit} (--mm-processor-kwargs)", field)
        return processor


def processor_for(checkpoint: Checkpoint) -> Processor | None:
    """Returns the default processor of a model's pictures, or None if the model is served without a tower."""
    vision = find_vision(checkpoint.config())
    return Processors(checkpoint, vision).default if vision else None


def _flattened(kwargs: Json) -> Json:
    """Returns the options with those of any `images_kwargs` among them, and without those that are null."""
    if isinstance(nested := kwargs.get("images_kwargs"), dict):
        kwargs = kwargs | {"images_kwargs": None} | nested
    return {name: value for name, value in kwargs.items() if value is not None}


def _changed(published: Json, changes: Json) -> Json:
    """Returns `published` with `changes` applied. A new `size` overrides `min_pixels` and `max_pixels`."""
    if not isinstance(size := changes.get("size"), dict):
        return published | changes
    older = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    replaced = {name: None for edge, name in older.items() if edge in size}
    kept = published["size"] if isinstance(published.get("size"), dict) else {}
    return published | replaced | changes | {"size": kept | size}
