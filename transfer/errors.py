"""The transfer library's exceptions."""


class TransferError(Exception):
    """A pull failed, or an endpoint cannot be made as asked."""


class TransportUnavailable(TransferError):
    """A transport cannot run on this host, or between this pair of endpoints."""


class Refused(TransferError):
    """One pull failed, but the connection can still serve the next pull."""
