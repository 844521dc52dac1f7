"""Adapters and new weights as bundles: files named by their content, and pulled between processes."""

from disagg.bundles.shelf import Shelf, find

__all__ = ["Shelf", "find"]
