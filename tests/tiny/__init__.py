"""Tiny configs of further families, for `tests.checkpoints`.

`vision` makes checkpoints with a tower. Each other module has `FAMILIES`, like that of `tests.checkpoints`.
It may also have:

- `sensitive(name, tensor, generator)`, which returns a tensor's values, or None for the usual ones;
- `publish(folder)`, which respells what transformers saved as the model's publisher does.
"""

import importlib
import pkgutil

MODULES = {
    family: module
    for module in (
        importlib.import_module(each.name) for each in pkgutil.iter_modules(__path__, f"{__name__}.")
    )
    for family in getattr(module, "FAMILIES", ())
}
