"""The memory that a front end's requests hold, charged to each from its parsing to its last byte."""

import asyncio
import itertools

from disagg.errors import OverloadedError

BUDGET_BYTES = 256 << 20
SMALL_BYTES = 32 << 10  # a request that holds no more than this never waits for room
PROMPT_TOKEN_BYTES = 36  # an integer in a list, which the router holds too
# Prompts have a budget of their own. It grows to so many times the tokens that the workers' pools hold, since
# prompts that share a prefix all run at once.
POOLS_OF_PROMPTS = 8
_MAX_UNPREPARED = 4096  # requests that are waiting, or being parsed, rendered or compiled
_VALUE_BYTES, _CONTAINER_BYTES = 48, 128
_SCAN_BYTES = 64 << 10


def parsed_bytes(json: bytes | bytearray) -> int:
    """Estimate the memory of a JSON text once it is parsed, without parsing it."""
    values, containers = json.count(b",") + json.count(b":"), json.count(b"{") + json.count(b"[")
    return min(2 * len(json) + _VALUE_BYTES * values + _CONTAINER_BYTES * containers, 40 * len(json))


def count_containers(json: bytes) -> int:
    """Count the objects and arrays of a JSON text, in steps that each hold the GIL briefly."""
    unescaped, count, in_string = json.replace(b"\\\\", b"").replace(b'\\"', b""), 0, 0
    for start in range(0, len(unescaped), _SCAN_BYTES):
        parts = unescaped[start : start + _SCAN_BYTES].split(b'"')
        outside = b"".join(parts[in_string::2])
        count += outside.count(b"{") + outside.count(b"[")
        in_string = (in_string + len(parts) - 1) % 2
    return count


class Charges:
    """A request may take at most half of the room that is left, so large ones leave some for smaller."""

    def __init__(self) -> None:
        self.budget = BUDGET_BYTES
        self.held = 0  # bytes, of the requests that are not small
        self.unprepared = 0
        self._waiting: dict[tuple[int, int], tuple[Charge, asyncio.Future[None]]] = {}  # by (bytes, arrival)
        self._arrivals = itertools.count()

    def fits(self, nbytes: int, own: int = 0) -> bool:
        """Return whether a request that has `own` bytes may have `nbytes`. Alone, it may have any."""
        others = self.held - own
        return nbytes <= max(SMALL_BYTES, own) or not others or 2 * nbytes <= self.budget - others

    def admit(self, charge: "Charge", nbytes: int) -> asyncio.Future[None]:
        """Charge these bytes once there is room. Cancelling the future gives up the place."""
        if self.unprepared >= _MAX_UNPREPARED:
            raise OverloadedError("too many requests are waiting to be read; try again later")
        charge.prepared = False
        self.unprepared += 1
        admitted: asyncio.Future[None] = asyncio.Future()
        if self.fits(nbytes):
            charge.take(nbytes)
            admitted.set_result(None)
        else:
            self._waiting[key := (nbytes, next(self._arrivals))] = charge, admitted
            admitted.add_done_callback(lambda _: self._waiting.pop(key))
        return admitted

    def admit_waiting(self) -> None:
        for (nbytes, _), (charge, admitted) in sorted(self._waiting.items()):
            if not admitted.done() and self.fits(nbytes):
                charge.take(nbytes)
                admitted.set_result(None)


class Charge:
    """One request's share."""

    def __init__(self, charges: Charges) -> None:
        self._charges, self.nbytes, self.prepared = charges, 0, True

    def take(self, nbytes: int) -> None:
        counted = nbytes if nbytes > SMALL_BYTES else 0
        self._charges.held += counted - self.nbytes
        self.nbytes = counted

    def keep(self, nbytes: int) -> None:
        """End the request's preparation, after which it holds only this much."""
        charges, before = self._charges, self.nbytes
        if not charges.fits(nbytes, before):
            raise OverloadedError("the server's requests hold too much memory for this one; try again later")
        charges.unprepared -= not self.prepared
        self.prepared = True
        self.take(nbytes)
        if self.nbytes < before:
            charges.admit_waiting()
