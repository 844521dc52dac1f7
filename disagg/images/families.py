"""Chooses a checkpoint's processor, and reads its files."""

import json
import logging
from pathlib import Path

from disagg.checkpoint.config import read_json
from disagg.checkpoint.hub import Checkpoint
from disagg.images.gemma4 import Gemma4Processor
from disagg.images.idefics3 import Idefics3Processor
from disagg.images.processor import Json, Processor, Settings
from disagg.images.qwen import QwenProcessor

_QWEN = "qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe qwen4 qwen4_moe qwen4_exp"
_PROCESSORS: dict[str, type[Processor]] = {
    **dict.fromkeys(_QWEN.split(), QwenProcessor),
    "gemma4": Gemma4Processor,
    "idefics3": Idefics3Processor,
}

log = logging.getLogger(__name__)


def processor_for(checkpoint: Checkpoint) -> Processor | None:
    """Returns the processor of a model's pictures, or None if the model is served without a tower."""
    files = checkpoint.files
    config = read_json(checkpoint.folder / "config.json") | json.loads(files.hf_overrides or "{}")
    kind = _PROCESSORS.get(str(config.get("model_type")))
    text_only = files.language_model_only or config.get("language_model_only")
    if not kind or text_only or not config.get("vision_config"):
        return None
    changes: Json = json.loads(files.mm_processor_kwargs or "{}")
    changes |= changes.pop("images_kwargs") if isinstance(changes.get("images_kwargs"), dict) else {}
    where = "preprocessor_config.json" + (" with mm_processor_kwargs" if changes else "")
    settings = Settings(_changed(_published(checkpoint.folder), changes), where)
    processor = kind(Settings(config, "config.json"), settings)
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
