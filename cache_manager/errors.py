"""The cache manager's exceptions. Arguments that are simply wrong raise `ValueError` or `TypeError`."""


class CacheError(RuntimeError):
    """An allocation was used after its release or before its commit, or an invariant is broken."""


class OutOfPages(CacheError):
    """Too few pages or state slots are free or evictable. Nothing has changed."""


class InvalidHandle(CacheError, ValueError):
    """A remote handle is malformed, or does not fit this manager or this sequence."""


class LeaseLost(CacheError):
    """The lease has been acknowledged or has expired."""
