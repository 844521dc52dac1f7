"""The supported model types, and which options of config.json each reads, refuses or ignores.

Each module here but `family` and `towers` has `ROWS`: the `Family` of each of some related model types.
"""

import importlib
import pkgutil

from disagg.checkpoint.model_types.family import INERT, ONLY, ROPE, SHARED, Family

__all__ = ["FAMILIES", "INERT", "ONLY", "ROPE", "SHARED", "Family", "family_of"]

FAMILIES: dict[str, Family] = {
    model_type: family
    for module in pkgutil.iter_modules(__path__, f"{__name__}.")
    for model_type, family in getattr(importlib.import_module(module.name), "ROWS", {}).items()
}


def family_of(model_type: object) -> Family | None:
    """Returns the family of a config's `model_type`, or None if that type is not supported."""
    return FAMILIES.get(str(model_type).removesuffix("_text"))
