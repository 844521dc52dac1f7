"""The kernel sets, which all implement `interface.Kernels`. `traits` says how they differ."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from disagg.kernels.load import load_kernels

__all__ = ["load_kernels"]


def __getattr__(name: str) -> object:
    """Imports `load_kernels` on first use, so that a process can read `traits` without torch."""
    if name not in __all__:
        raise AttributeError(f"module 'disagg.kernels' has no attribute {name!r}")
    return getattr(importlib.import_module("disagg.kernels.load"), name)
