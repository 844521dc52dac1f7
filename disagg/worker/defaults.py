"""Chooses the options that depend on a worker's model and memory: its proposer, tower and chunk size."""

import logging
from dataclasses import replace

from disagg.checkpoint.image_tokens import ImageTokens
from disagg.checkpoint.overrides import read_config
from disagg.checkpoint.vision import UnsupportedTower, find_vision
from disagg.errors import DisaggError
from disagg.settings.specs import WorkerSpec
from disagg.worker import proposer
from disagg.worker.image_sizing import max_image_tokens, text_only, wants_images
from disagg.worker.sizing import card_sizes, host_budget, requested_bytes, room_on_card

_MAX_SHARE = 0.5  # by default, a tower and its images may take at most this share of the cache's memory

log = logging.getLogger(__name__)


def settle(spec: WorkerSpec, card_bytes: float | None = None) -> WorkerSpec:
    """Returns `spec` with those options filled in, and logs any choice. `spec.model` is a folder.

    `card_bytes` is the memory of the worker's GPU, by default that of the host's smallest.
    """
    return settle_images(proposer.settle(spec, card_bytes), card_bytes)


def settle_images(spec: WorkerSpec, card_bytes: float | None = None) -> WorkerSpec:
    """Returns `spec` with the options for images chosen.

    The tower is left out if it is not supported, or if it was not asked for and takes too much memory.
    Otherwise the chunk is made large enough for an image whose tokens cannot be split.
    """
    config = read_config(spec.model, spec.files)
    if not find_vision(config):
        return spec
    try:
        largest = max_image_tokens(spec, config)
    except UnsupportedTower as error:
        log.warning("%s. The model serves only text.", error)
        return text_only(spec)
    if not wants_images(spec) and not _tower_fits(spec, card_bytes):
        log.warning(
            "the vision tower is not loaded, since it would take too much of the cache's memory. To load it "
            "anyway, give --mm-processor-kwargs: '{}', or better a smaller limit on an image's size"
        )
        return text_only(spec)
    if ImageTokens.of(config).bidirectional and largest > spec.chunk:
        log.info("a step may prefill %d tokens, since an image's tokens cannot be split", largest)
        return replace(spec, options=replace(spec.options, max_num_batched_tokens=largest))
    return spec


def _tower_fits(spec: WorkerSpec, card_bytes: float | None) -> bool:
    """Returns whether the tower leaves enough memory for the cache, by `_MAX_SHARE`.

    On a GPU, it must also leave room for the pool that the options ask for.
    """
    from disagg.worker.rehearsal import worker_outline  # imports torch

    configs = [read_config(spec.model, each.files) for each in (text_only(spec), spec)]
    if not spec.gpus:
        try:
            without, left = (host_budget(spec, config) for config in configs)
        except DisaggError:  # the weights alone do not fit
            return False
        return left >= (1 - _MAX_SHARE) * without
    if not (card := card_bytes or min(card_sizes(), default=0)):
        return True
    text_room, room = (room_on_card(spec, config, card) for config in configs)
    return room >= max((1 - _MAX_SHARE) * text_room, requested_bytes(spec, worker_outline(spec).layout))
