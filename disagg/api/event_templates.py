"""Templates for a stream's events. Most differ only in a token's text, so the rest is encoded just once."""

import uuid

import msgspec

# Stands in an event for a value that varies. It is random, so no text of a client's can be mistaken for it.
BLANK = uuid.uuid4().hex

encode = msgspec.json.Encoder().encode


def template_of(event: bytes) -> bytes:
    """Returns an encoded event as a template for `%`, which takes an `encode`d value for each `BLANK`."""
    return event.replace(b"%", b"%%").replace(encode(BLANK), b"%b")
