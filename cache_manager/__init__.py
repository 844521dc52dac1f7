"""Paged KV caches and recurrent state: allocation, prefix reuse and hand-off between processes."""

from typing import TYPE_CHECKING

from cache_manager.allocation import PageAllocation
from cache_manager.blocks import Copies
from cache_manager.errors import CacheError, InvalidHandle, LeaseLost, OutOfPages
from cache_manager.groups import Groups
from cache_manager.index import CacheEvent
from cache_manager.layout import CacheLayout, PartSpec, StateSpec
from cache_manager.manager import KVCacheManager
from cache_manager.remote import RemoteHandle
from cache_manager.tokens import page_digests, snapshot_digest, window_digest

if TYPE_CHECKING:
    from cache_manager.pool import KVPool
else:

    def __getattr__(name: str) -> object:
        # Only the pool needs torch, which a scheduler or a router should not have to import.
        if name == "KVPool":
            from cache_manager.pool import KVPool

            return KVPool
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "CacheError",
    "CacheEvent",
    "CacheLayout",
    "Copies",
    "Groups",
    "InvalidHandle",
    "KVCacheManager",
    "KVPool",
    "LeaseLost",
    "OutOfPages",
    "PageAllocation",
    "PartSpec",
    "RemoteHandle",
    "StateSpec",
    "page_digests",
    "snapshot_digest",
    "window_digest",
]
