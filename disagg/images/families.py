"""Chooses a checkpoint's processor, and reads its files."""

import json
import logging
from pathlib import Path

from disagg.checkpoint.config import read_json
from disagg.checkpoint.hub import Checkpoint
from disagg.checkpoint.vision import find_vision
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

log = logging.getLogger(__name__)


def processor_for(checkpoint: Checkpoint) -> Processor | None:
    """Returns the processor of a model's pictures, or None if the model is served without a tower."""
    config, files = checkpoint.config(), checkpoint.files
    if not (vision := find_vision(config)):
        return None
    changes: Json = json.loads(files.mm_processor_kwargs or "{}")
    changes |= changes.pop("images_kwargs") if isinstance(changes.get("images_kwargs"), dict) else {}
    where = "preprocessor_config.json" + (" with mm_processor_kwargs" if changes else "")
    settings = Settings(_changed(_published(checkpoint.folder), changes), where)
    processor = _PROCESSORS[vision.module](vision, Settings(config.outer, "config.json"), settings)
    if unread := changes.keys() - settings.read:
        log.warning("mm_processor_kwargs has options that we ignore: %s", sorted(unread))
    return processor


def _published(folder: Path) -> Json:
    """Returns the image processor's settings. Since version 5, transformers saves them in the processor's."""
    own, outer = folder / "preprocessor_config.json", folder / "processor_config.json"
    if outer.exists() and isinstance(nested := read_json(outer).get("image_processor"), dict):
        return nested
    return read_json(own) if own.exists() else {}


def _changed(published: Json, changes: Json) -> Json:
    """Returns the settings with the operator's changes. A new `size` wins over its older spellings."""
    if not isinstance(size := changes.get("size"), dict):
        return published | changes
    older = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    replaced = {name: None for edge, name in older.items() if edge in size}
    kept = published["size"] if isinstance(published.get("size"), dict) else {}
    return published | replaced | changes | {"size": kept | size}
