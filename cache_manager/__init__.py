"""Paged KV caches and recurrent state: allocation, prefix reuse and hand-off between processes."""

from typing import TYPE_CHECKING

from cache_manager.layout import CacheLayout, StateSpec

if TYPE_CHECKING:
    from cache_manager.pool import KVPool
else:

    def __getattr__(name: str) -> object:
        # Only the pool needs torch, which a scheduler or a router should not have to import.
        if name == "KVPool":
            from cache_manager.pool import KVPool

            return KVPool
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["CacheLayout", "KVPool", "StateSpec"]
