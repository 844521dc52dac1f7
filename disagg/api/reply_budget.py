"""Bounds on the real bytes of replies, counted as they are encoded: on each, and on all that are held."""

from disagg.errors import InvalidRequestError, OverloadedError

_REPLIES_HELD = 2  # all replies together may hold the bytes of this many of the largest
_LEAST_HELD = 64 << 20


def too_large(size: int, most: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"the reply could take {size:,} bytes or more, and the server's --max-reply-bytes is {most:,}: "
        "ask for fewer prompts, samples (n), tokens or logprobs, or for no echo"
    )


class ReplyBudget:
    """One front end's. A reply that is not streamed is held in memory until all of it is written."""

    def __init__(self, max_reply_bytes: int) -> None:
        self._max_reply_bytes = max_reply_bytes
        self._max_held = max(_REPLIES_HELD * max_reply_bytes, _LEAST_HELD)
        self._held: dict[object, int] = {}  # by reply
        self.held = 0  # bytes

    def check_size(self, size: int) -> None:
        """Raises if one reply may not be so large."""
        if size > self._max_reply_bytes:
            raise too_large(size, self._max_reply_bytes)

    def hold(self, reply: object, more: int) -> None:
        """Charges a reply for more memory. If the budget is spent, one that has over its share fails."""
        own = self._held[reply] = self._held.get(reply, 0) + more
        self.held += more
        if self.held > self._max_held and own * len(self._held) > self._max_held:
            raise OverloadedError("too many large replies are being gathered: stream it, or try again later")

    def release(self, reply: object) -> None:
        self.held -= self._held.pop(reply, 0)
