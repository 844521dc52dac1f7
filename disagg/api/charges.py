"""Accounts for the memory of a front end's requests, from the parsing of a body to its reply's last byte."""

import asyncio
import itertools

from disagg.errors import OverloadedError

BUDGET_BYTES = 256 << 20
DOWNLOAD_BYTES = 1 << 30  # the budget for pictures' files that are fetched, until they are decoded
PIXEL_BYTES = 4 << 30  # the budget for decoded pictures, which a request holds until it ends
SMALL_BYTES = 32 << 10  # a request that holds no more than this never waits for room
PROMPT_TOKEN_BYTES = 36  # a Python integer in a list; the router holds each token too
# Prompts have a budget of their own, which grows to this many times the tokens that the workers' pools hold.
# It exceeds the pools because prompts that share a prefix can all run at once.
POOLS_OF_PROMPTS = 8
_MAX_UNPREPARED = 4096  # requests that are waiting, or being parsed, rendered or compiled
_VALUE_BYTES, _CONTAINER_BYTES = 48, 128
_SCAN_BYTES = 64 << 10


def parsed_bytes(json: bytes | bytearray) -> int:
    """Estimates the memory of a JSON text once it is parsed, without parsing it."""
    values, containers = json.count(b",") + json.count(b":"), json.count(b"{") + json.count(b"[")
    return min(2 * len(json) + _VALUE_BYTES * values + _CONTAINER_BYTES * containers, 40 * len(json))


def count_containers(json: bytes) -> int:
    """Counts the objects and arrays of a JSON text, in steps that each hold the GIL briefly."""
    unescaped, count, in_string = json.replace(b"\\\\", b"").replace(b'\\"', b""), 0, 0
    for start in range(0, len(unescaped), _SCAN_BYTES):
        parts = unescaped[start : start + _SCAN_BYTES].split(b'"')
        outside = b"".join(parts[in_string::2])
        count += outside.count(b"{") + outside.count(b"[")
        in_string = (in_string + len(parts) - 1) % 2
    return count


class Charges:
    """A memory budget, and the requests that wait for room in it.

    A request may take at most half of the room that is left, so large requests leave some for smaller ones.
    """

    def __init__(self, budget: int = BUDGET_BYTES) -> None:
        self.budget = budget
        self.held = 0  # bytes charged, by the requests that hold more than `SMALL_BYTES`
        self.unprepared = 0
        self._waiting: dict[tuple[int, int], tuple[Charge, asyncio.Future[None]]] = {}  # by (bytes, arrival)
        self._arrivals = itertools.count()

    def fits(self, nbytes: int, own: int = 0) -> bool:
        """Returns whether a request that is now charged `own` bytes may be charged `nbytes` instead.

        If no other request is charged, any size fits.
        """
        others = self.held - own
        return nbytes <= max(SMALL_BYTES, own) or not others or 2 * nbytes <= self.budget - others

    def admit(self, charge: "Charge", nbytes: int) -> asyncio.Future[None]:
        """Returns a future that is done once there is room and `charge` has taken `nbytes`.

        Cancelling the future gives up the request's place in the queue.
        """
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
        """Admits the waiting requests that now fit, smallest first."""
        for (nbytes, _), (charge, admitted) in sorted(self._waiting.items()):
            if not admitted.done() and self.fits(nbytes):
                charge.take(nbytes)
                admitted.set_result(None)


class Charge:
    """The bytes that one request holds of a `Charges` budget."""

    def __init__(self, charges: Charges) -> None:
        self._charges, self.nbytes, self.prepared = charges, 0, True

    def take(self, nbytes: int) -> None:
        """Sets the charge to `nbytes` without checking for room. A small request is charged nothing."""
        counted = nbytes if nbytes > SMALL_BYTES else 0
        self._charges.held += counted - self.nbytes
        self.nbytes = counted

    async def wait_for(self, nbytes: int, seconds: float, what: str) -> None:
        """Takes `nbytes` once there is room. After `seconds` without room, raises an error about `what`."""
        try:
            async with asyncio.timeout(seconds):
                await self._charges.admit(self, nbytes)
        except TimeoutError:
            raise OverloadedError(f"the server has no room for {what}; try again later") from None
        self.keep(nbytes)

    def keep(self, nbytes: int) -> None:
        """Ends the request's preparation, and sets its charge to `nbytes`. Raises if that does not fit."""
        charges, before = self._charges, self.nbytes
        if not charges.fits(nbytes, before):
            raise OverloadedError("the server's requests hold too much memory for this one; try again later")
        charges.unprepared -= not self.prepared
        self.prepared = True
        self.take(nbytes)
        if self.nbytes < before:
            charges.admit_waiting()
