"""The bundles that one process holds: it stages them, obtains them from others, and serves them to others."""

import functools
import math
import os
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from disagg import net
from disagg.bundles import files, folders, layout, pulling
from disagg.bundles.files import OpenFile, find
from disagg.checkpoint.adapters import read_adapter
from disagg.checkpoint.hub import fetch_adapter
from disagg.checkpoint.overlay import merged
from disagg.checkpoint.tensors import Stored, stored_tensors
from disagg.errors import DisaggError
from disagg.protocol.desired import Bundle

__all__ = ["Shelf", "find", "overlay"]


class Shelf:
    """The bundles that one process holds open. Any thread may call it, and its methods block.

    The process reaches its router at `router`. It serves its bundles on `host`, by default its address on the
    route to the router, and other hosts reach it at `advertise`.
    """

    def __init__(
        self, router: str, key: bytes, advertise: str | None = None, host: str | None = None
    ) -> None:
        self._router, self._key, self._advertise, self._host = router, key, advertise, host
        self._held: dict[str, OpenFile] = {}
        self._taken_at: dict[str, float] = {}  # by digest: when the bundle was last staged or obtained
        self._server: net.Responder | None = None
        self._lock = threading.Lock()

    def stage_adapter(self, path: str) -> Bundle:
        """Copies the adapter in a folder, or with this name on Hugging Face, into a bundle."""
        folder = folders.existing(path) if _is_path(path) else fetch_adapter(path)
        with folders.unchanged(folder):
            config, tensors = read_adapter(folder)
            staged = layout.write(tensors, {"adapter_config": config})
        return self._hold(*staged)

    def stage_weights(self, folder: str, over: Bundle | None) -> Bundle:
        """Copies a folder's tensors into a bundle, with those of `over` that the folder lacks.

        A process of this host must hold `over`.
        """
        path = folders.existing(folder)
        with folders.unchanged(path):
            if not (tensors := stored_tensors(path)):
                raise DisaggError(f"the weight files in {path} have no tensors")
            staged = overlay(tensors, over)
        return self._hold(*staged)

    def obtain(self, bundle: Bundle, sources: list[str]) -> Path:
        """Holds a bundle, and returns its path. If this host lacks it, it is pulled from one of `sources`."""
        file = files.search(bundle.digest) or pulling.obtain(bundle, self._others(sources), self._key)
        self._hold(bundle, file)
        return file

    def holds(self, bundle: Bundle) -> bool:
        return bundle.digest in self._held

    def keep_only(self, bundles: Iterable[Bundle], since: float = math.inf) -> None:
        """Drops every bundle but `bundles`, and those staged or obtained since the monotonic time `since`."""
        wanted = {bundle.digest for bundle in bundles}
        with self._lock:
            wanted.update(digest for digest, taken in self._taken_at.items() if taken >= since)
            self._taken_at = {digest: taken for digest, taken in self._taken_at.items() if digest in wanted}
            dropped = [self._held.pop(digest) for digest in self._held.keys() - wanted]
        if dropped:  # freeing a large file takes long, so another thread closes it
            threading.Thread(target=dropped.clear, name="disagg dropper", daemon=True).start()

    def address(self, host: str | None = None) -> str:
        """Returns the address from which others pull this shelf's bundles.

        The first call starts serving, on `host` if that is given.
        """
        with self._lock:
            if not self._server:
                host = host or self._host or net.address_towards(self._router)
                answer = functools.partial(pulling.answer, self._held)
                self._server = net.Responder(host, self._key, pulling.PURPOSE, answer, self._advertise)
            return self._server.address

    def close(self) -> None:
        with self._lock:
            if self._server:
                self._server.close()
            self._server = None
            self._held.clear()

    def _hold(self, bundle: Bundle, file: OpenFile) -> Bundle:
        with self._lock:
            self._held[bundle.digest], self._taken_at[bundle.digest] = file, time.monotonic()
        return bundle

    def _others(self, sources: list[str]) -> list[str]:
        # A process that listens on every address is on the router's host.
        own = self._server.address if self._server else None
        others = (source for source in dict.fromkeys(sources) if source and source != own)
        return [net.reachable(source, net.split_address(self._router)[0]) for source in others]


def _is_path(name: str) -> bool:
    return os.path.lexists(name) or name.startswith((".", "/", "~"))


def overlay(tensors: Mapping[str, Stored], over: Bundle | None) -> tuple[Bundle, OpenFile]:
    """Writes a bundle of weights: `tensors`, and those of the bundle `over` that they do not replace."""
    earlier = layout.read(find(over.digest)) if over else {}
    return layout.write(merged(earlier, tensors), {}, finite=True)
