"""The largest image that a worker may get, and an estimate of the memory that its images take."""

from dataclasses import replace

from disagg.checkpoint.config import Config
from disagg.checkpoint.hub import Checkpoint
from disagg.checkpoint.overrides import read_config
from disagg.checkpoint.vision import find_vision
from disagg.images.families import processor_for
from disagg.protocol.images import MAX_BEGUN_IMAGES
from disagg.settings.specs import WorkerSpec

# How many tensors of the tower's width are alive in one of its layers: the residual stream, its norm, the
# queries, keys and values, and attention's output.
_WIDE_TENSORS = 6


def wants_images(spec: WorkerSpec) -> bool:
    """Returns whether the operator has asked for the tower, so that it is loaded however much it takes."""
    return spec.files.mm_processor_kwargs is not None


def text_only(spec: WorkerSpec) -> WorkerSpec:
    return replace(spec, files=replace(spec.files, language_model_only=True))


def required_config(spec: WorkerSpec) -> Config:
    """Returns the config of what a worker must load, which has a tower only if the operator asked for it."""
    return read_config(spec.model, (spec if wants_images(spec) else text_only(spec)).files)


def max_image_tokens(spec: WorkerSpec, config: Config) -> int:
    """Returns the most tokens of one input of the tower, or 1 if the model takes no images."""
    processor = find_vision(config) and processor_for(Checkpoint(spec.model, config.folder, files=spec.files))
    return min(processor.max_tokens, spec.options.context_length(config.max_positions)) if processor else 1


def image_bytes(spec: WorkerSpec, config: Config) -> int:
    """Returns an estimate of a rank's memory for kept embeddings, and for the tower on the largest image.

    A graph runner measures the tower's part instead, once it has loaded.
    """
    from disagg.models.towers.tower import PATCHES_AT_ONCE  # both import torch
    from disagg.runner.embeddings import capacity

    if not (vision := find_vision(config)):
        return 0
    options, largest, element_bytes = vision.options, max_image_tokens(spec, config), 2 if spec.gpus else 4
    features = (1 + len(options.get("deepstack_visual_indexes", ()))) * config.size("hidden_size")
    token_bytes = features * element_bytes
    merge = options.get("spatial_merge_size") or options.get("scale_factor") or options["pooling_kernel_size"]
    width = options.get("hidden_size") or options["mm_embed_dim"] // merge**2  # of a patch
    # Between two stages, a patch keeps its fp32 residual stream, its query, key and value, and about one more
    # vector of that size: its pixels and RoPE's angles, or on a CPU a packed copy of its key and value.
    begun_bytes = MAX_BEGUN_IMAGES * width * (4 + 4 * element_bytes)
    layer_bytes = (_WIDE_TENSORS * width + options.get("intermediate_size", 0)) * element_bytes
    patches = largest * merge**2
    working = patches * begun_bytes + min(patches, PATCHES_AT_ONCE) * layer_bytes
    return capacity(largest, token_bytes) * token_bytes + int(working)
