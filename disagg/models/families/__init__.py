"""One module for each family in `model_types.FAMILIES`, with `build(load: Loader) -> Model`.

A family with a prediction layer also has `prediction_layer(load: Loader, model: Model) -> PredictionLayer`.
"""

import importlib
from types import ModuleType

from disagg.checkpoint.config import Config


def family_module(config: Config) -> ModuleType:
    """Returns the module that builds the model of `config`."""
    return importlib.import_module(f"{__name__}.{config.family.module}")
