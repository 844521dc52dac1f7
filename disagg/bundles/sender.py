"""A trainer's side of an update over Gloo, which needs no GPU and no vLLM."""

import bisect
import threading
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec
import torch
from torch import Tensor
from torch._C._distributed_c10d import TCPStore

from disagg import client, net
from disagg.bundles.broadcasts import STALL_SECONDS, InitInfo, UpdateInfo, broadcasts, parse
from disagg.bundles.groups import JOINED_KEY, Gloo
from disagg.errors import DisaggError

_BUFFER_BYTES = 16 << 20
_POLL_SECONDS, _GRACE_SECONDS = 0.01, 2.0


class WeightSender:
    """Sends new weights to a server that has `--weight-transfer-config '{"backend": "gloo"}'`.

    The server connects back to `host` and `port`, by default a free port at this host's address on the route
    to the server. That connection is not encrypted. A new sender takes the place of any earlier one.
    """

    def __init__(self, url: str, admin_key: str, host: str | None = None, port: int = 0) -> None:
        self._url, self._key, self._port = client.base_url(url), admin_key, port
        self._host = host or net.address_towards(net.join_address(urlsplit(self._url).hostname or "", 1))
        self._link: _Link | None = None

    def send(
        self,
        tensors: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]],
        weight_version: str | None = None,
        *,
        partial: bool = False,
    ) -> None:
        """Replaces the server's tensors of these names, and returns once every worker has the new ones.

        Set `partial` if they are only some of the model's. The first call connects, and so does the next
        after a failure.
        """
        named = dict(tensors)
        fields = {
            "names": list(named),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in named.values()],
            "shapes": [list(tensor.shape) for tensor in named.values()],
        }
        update = parse(fields, UpdateInfo)
        if not named:
            raise DisaggError("there are no tensors to send")
        try:
            link = self._link = self._link or self._connect()
            self._post("/start_weight_update", {})
            self._post_beside(
                "/update_weights", {"update_info": fields}, lambda: link.broadcast(update, [*named.values()])
            )
            self._post(
                "/finish_weight_update", {"weight_version": weight_version or None, "partial": partial}
            )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Disconnects, which ends the server's receiver."""
        if self._link:
            self._link.close()
        self._link = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> "_Link":
        link = self._link = _Link(self._host, self._port)
        fields = msgspec.structs.asdict(link.info)
        self._post_beside("/init_weight_transfer_engine", {"init_info": fields}, link.join)
        return link

    def _post(self, path: str, body: dict[str, Any]) -> None:
        client.call(self._url, path, self._key, body, timeout=None)

    def _post_beside(self, path: str, body: dict[str, Any], work: Callable[[], None]) -> None:
        """Calls a route while a thread runs `work`, the trainer's side of that call.

        If either fails, the connection is closed, so that the other does not wait for it.
        """
        failures: list[Exception] = []

        def run() -> None:
            try:
                work()
            except Exception as error:
                failures.append(error.with_traceback(None))  # the traceback would keep the group open
                self.close()

        thread = threading.Thread(target=run, name="disagg sender", daemon=True)
        thread.start()
        try:
            self._post(path, body)
        except DisaggError as error:
            self.close()
            thread.join(_GRACE_SECONDS)
            raise DisaggError(f"{error} (the sender saw: {failures[0]})" if failures else error) from None
        thread.join()
        if failures:
            raise DisaggError(f"cannot send the weights: {failures[0]}")


class _Link:
    """The trainer's rank of a group of two, and the store in which the receiver meets it."""

    def __init__(self, host: str, port: int) -> None:
        listener = net.bind(host, port, " for the server")
        listener.setblocking(True)
        self._host, port = host, listener.getsockname()[1]
        self.info = InitInfo(
            master_address=host,
            master_port=port,
            rank_offset=1,
            world_size=2,
            packed=True,
            packed_buffer_size_bytes=_BUFFER_BYTES,
        )
        timeout = timedelta(seconds=STALL_SECONDS)
        self._store: Any = TCPStore(
            host, port, 2, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self._group: Gloo | None = None
        self._closed = threading.Event()

    def join(self) -> None:
        store = self._store
        while store and not self._closed.wait(_POLL_SECONDS):
            if store.check([JOINED_KEY]):
                self._group = Gloo(store, 0, 2, self._host, STALL_SECONDS)
                return

    def broadcast(self, update: UpdateInfo, tensors: list[Tensor]) -> None:
        group, spans = self._group, update.spans()
        assert group
        buffer, flat = (
            torch.zeros(min(_BUFFER_BYTES, spans[-1].stop), dtype=torch.uint8),
            (-1, torch.empty(0)),
        )
        for chunk, dtype in broadcasts(self.info, update):
            first = bisect.bisect_right(spans, chunk.start, key=lambda span: span.stop)
            for index in range(first, bisect.bisect_left(spans, chunk.stop, key=lambda span: span.start)):
                if not (span := spans[index]):
                    continue
                if flat[0] != index:
                    flat = index, _as_bytes(tensors[index])
                start, stop = max(span.start, chunk.start), min(span.stop, chunk.stop)
                buffer[start - chunk.start : stop - chunk.start] = flat[1][
                    start - span.start : stop - span.start
                ]
            group.broadcast(buffer[: len(chunk)], dtype, 0)

    def close(self) -> None:
        self._closed.set()
        self._store = self._group = None


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)
