"""Vision towers, which turn an image's pixels into the embeddings of its tokens.

Each `TowerKind` names a module here with `build(load: Loader, vision: Vision) -> Tower`.
"""

import importlib
import logging

from disagg.errors import DisaggError
from disagg.models.loader import Loader
from disagg.models.towers.tower import Encoding, Tower

__all__ = ["Encoding", "Tower", "load_tower"]


log = logging.getLogger(__name__)


def load_tower(load: Loader) -> Tower | None:
    """Returns the model's tower, or None if it takes no images. A tower that cannot be read is left out."""
    if not (vision := load.vision):
        return None
    try:
        tower: Tower = importlib.import_module(f"{__name__}.{vision.module}").build(load, vision)
    except DisaggError as error:
        log.warning("the vision tower is not loaded: %s. The model serves only text.", error)
        return None
    return tower
