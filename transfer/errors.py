"""What can go wrong."""


class TransferError(Exception):
    """A pull failed, or an endpoint cannot be made as asked."""


class TransportUnavailable(TransferError):
    """A transport cannot run on this host, or between this pair of endpoints."""


class Refused(TransferError):
    """One pull failed, and the connection is good for the next."""
