"""Adapters and new weights as bundles: files named by their content, and pulled between processes."""

from typing import TYPE_CHECKING

from disagg.bundles.files import find

if TYPE_CHECKING:
    from disagg.bundles.shelf import Shelf

__all__ = ["Shelf", "find"]


def __getattr__(name: str) -> object:
    """Imports `Shelf` at its first use, because it needs ZeroMQ, which a runner's `find` does not."""
    if name != "Shelf":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from disagg.bundles.shelf import Shelf

    return Shelf
