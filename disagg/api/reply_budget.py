"""Limits on the real bytes of replies, counted as they are encoded: on each reply, and on their total."""

from disagg.errors import InvalidRequestError, OverloadedError

_REPLIES_HELD = 2  # all replies together may hold this many times `--max-reply-bytes`
_MIN_HELD_BYTES = 64 << 20


def too_large(size: int, max_bytes: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"the reply could take {size:,} bytes or more, and the server's --max-reply-bytes is {max_bytes:,}: "
        "ask for fewer prompts, samples (n), tokens or logprobs, or for no echo"
    )


class ReplyBudget:
    """One front end's memory budget for replies. An unstreamed reply is held until all of it is written."""

    def __init__(self, max_reply_bytes: int) -> None:
        self._max_reply_bytes = max_reply_bytes
        self._max_held = max(_REPLIES_HELD * max_reply_bytes, _MIN_HELD_BYTES)
        self._held: dict[object, int] = {}  # bytes, by reply
        self.held = 0  # bytes of all replies

    def check_size(self, size: int) -> None:
        """Raises if a reply of `size` bytes exceeds `--max-reply-bytes`."""
        if size > self._max_reply_bytes:
            raise too_large(size, self._max_reply_bytes)

    def hold(self, reply: object, more: int) -> None:
        """Charges `reply` for `more` bytes.

        Raises if the budget is exceeded and this reply holds more than an equal share of it.
        """
        own = self._held[reply] = self._held.get(reply, 0) + more
        self.held += more
        if self.held > self._max_held and own * len(self._held) > self._max_held:
            raise OverloadedError("too many large replies are being gathered: stream it, or try again later")

    def release(self, reply: object) -> None:
        self.held -= self._held.pop(reply, 0)
