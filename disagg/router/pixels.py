"""Both ends of a pull of pixels: a front end's server, and a worker's puller.

The pixels go straight from the front end to the worker, encrypted under the cluster key. Each end has threads
of its own, so that no stream waits for an image.
"""

import contextlib
import ipaddress
import threading
from collections.abc import Callable, Mapping

import zmq

from disagg import net
from disagg.errors import DisaggError
from disagg.protocol import wire
from disagg.protocol.images import Pixels

_PURPOSE = b"pixels"  # keeps this socket's key apart from the router's
_SILENCE_SECONDS = 5.0  # a pull fails if its next image takes this long


def listening_host(router: str, control: str) -> str:
    """Returns the host on which a front end serves pixels, so that the router's workers can reach it.

    The front end reaches the router at `router`, and the router listens at `control`. On the router's host, a
    front end listens where the router does. Elsewhere it listens on its address on the route to the router.
    """
    own = net.address_towards(router)
    return net.resolve(control)[0] if control and ipaddress.ip_address(own).is_loopback else own


class PixelServer(net.Responder):
    """Answers each digest that a worker sends with that image's size and bytes, if `held` has them."""

    def __init__(
        self, host: str, key: bytes, held: Mapping[bytes, Pixels], advertise: str | None = None
    ) -> None:
        self._held = held
        super().__init__(host, key, _PURPOSE, self._reply, advertise)

    def _reply(self, digest: bytes) -> list[bytes]:
        pixels = self._held.get(digest)
        return [wire.encode((pixels.height, pixels.width)), pixels.data] if pixels else [b""]


class PixelPuller:
    """Pulls pixels for a worker that reaches its router at `router`."""

    def __init__(self, router: str, key: bytes) -> None:
        self._router, self._key = router, key

    def start(self, source: str, digests: list[bytes], ended: Callable[[list[Pixels] | str], None]) -> None:
        """Starts a pull on a new thread, which calls `ended` with the pixels or with why it failed."""

        def run() -> None:
            try:
                result: list[Pixels] | str = self.pull(source, digests)
            except (DisaggError, wire.MalformedError, zmq.ZMQError) as error:
                result = str(error)
            ended(result)

        threading.Thread(target=run, name="disagg pixels", daemon=True).start()

    def pull(self, source: str, digests: list[bytes]) -> list[Pixels]:
        """Returns the pixels with these digests, from the front end at `source`."""
        # A front end that listens on every address is on the router's host.
        address = net.reachable(source, net.split_address(self._router)[0])
        with contextlib.closing(net.Caller(address, self._key, _PURPOSE)) as caller:
            return [self._ask(caller.socket, address, digest) for digest in digests]

    @staticmethod
    def _ask(socket: net.Socket, address: str, digest: bytes) -> Pixels:
        socket.send(digest)
        if not socket.poll(int(_SILENCE_SECONDS * 1000)):
            raise DisaggError(f"the front end at {address} does not answer; it may need --advertise")
        size, *data = socket.recv_multipart()
        if not data:
            raise DisaggError(f"the front end at {address} no longer has the image")
        height, width = wire.decode(size, tuple[int, int])
        pixels = Pixels(height, width, data[0])
        if pixels.digest() != digest:
            raise DisaggError(f"the front end at {address} sent other pixels than were asked for")
        return pixels
