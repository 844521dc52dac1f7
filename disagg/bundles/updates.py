"""The receiver's work on one trainer's updates: it writes broadcasts to a file, and then makes the bundle."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from disagg.bundles import files
from disagg.bundles.broadcasts import DTYPES, MAX_TENSORS, InitInfo, UpdateInfo, broadcasts
from disagg.bundles.files import OpenFile
from disagg.bundles.groups import Group
from disagg.bundles.shelf import overlay
from disagg.checkpoint.tensors import Stored, usual_name
from disagg.errors import DisaggError, InvalidRequestError
from disagg.protocol.desired import Bundle

_COPY_BYTES = 16 << 20  # how much is brought from a GPU at a time
_NOT_BEGUN = "no update has begun: call /start_weight_update first"


@dataclass
class _Received:
    """What an update has received so far. The file has the tensors in the order of their arrival."""

    file: OpenFile
    end: int = 0
    tensors: dict[str, Stored] = field(default_factory=dict)
    failure: str | None = None  # why some announced tensors are missing from `file`


class Updates:
    def __init__(self, group: Group, init: InitInfo) -> None:
        self._group, self._init = group, init
        self._announced: dict[int, UpdateInfo] = {}  # what each of the trainer's ranks sent last
        self._received: _Received | None = None
        # The tensors of a whole update: those that the trainer has declared, or those of its last whole one.
        self._whole = {usual_name(name) for name, _, _ in init.metadata or ()}

    def begin(self) -> None:
        self._received = None
        self._received = _Received(files.create(0))

    def receive(self, update: UpdateInfo, progress: Callable[[], None]) -> str | None:
        """Receives an update's broadcasts into its file. Returns why they could not be stored, or None.

        `progress` is called before each broadcast. All broadcasts are received even if the disk is full,
        since a trainer reads the reply only after it has sent them.
        """
        if not (received := self._received):
            raise InvalidRequestError(_NOT_BEGUN)
        if update.src >= self._init.rank_offset:
            raise InvalidRequestError(f"src must be a rank of the trainer, below {self._init.rank_offset}")
        if update.names:
            self._announced[update.src] = update
        update = self._announced.get(update.src, update)
        start = received.end
        for name, dtype, shape, span in zip(
            update.names, update.dtype_names, update.shapes, update.spans(), strict=True
        ):
            received.end = start + span.stop
            stored = Stored(
                received.file, DTYPES[dtype].stored, tuple(shape), start + span.start, received.end
            )
            received.tensors[usual_name(name)] = stored
        if len(received.tensors) > MAX_TENSORS:
            raise InvalidRequestError(f"an update may have at most {MAX_TENSORS} tensors")
        self._store(received, files.reserve, start, received.end - start)
        buffer = torch.empty(0, dtype=torch.uint8, device=self._group.device)
        for span, dtype in broadcasts(self._init, update):
            if len(buffer) < len(span):
                del buffer
                buffer = torch.empty(len(span), dtype=torch.uint8, device=self._group.device)
            progress()
            self._group.broadcast(buffer[: len(span)], dtype, update.src)
            for at in range(0, len(span), _COPY_BYTES):
                piece = buffer[at : min(at + _COPY_BYTES, len(span))].cpu().numpy().data
                self._store(received, files.write, piece, start + span.start + at)
        del buffer
        torch.cuda.empty_cache()  # a worker may share this GPU
        return received.failure

    def finish(self, over: Bundle | None, *, partial: bool) -> tuple[Bundle, OpenFile]:
        """Makes the update's bundle. Unless it is `partial`, it must have every tensor of a whole update.

        That check is needed because TRL finishes an update even when an exception has ended its loop over the
        parameters.
        """
        received, self._received = self._received, None
        if not received:
            raise InvalidRequestError(_NOT_BEGUN)
        if received.failure:
            raise InvalidRequestError(f"the update is dropped, since a part of it failed: {received.failure}")
        if not received.tensors:
            raise InvalidRequestError("the update has no tensors: send them with /update_weights")
        if not partial:
            if missing := self._whole.difference(received.tensors):
                raise InvalidRequestError(
                    f"the update is dropped, since it lacks {len(missing)} of this trainer's tensors, "
                    f"such as {min(missing)}; send them all, or finish it with partial=true"
                )
            self._whole = set(received.tensors)
        return overlay(received.tensors, over)

    @staticmethod
    def _store(received: _Received, action: Callable[..., None], *arguments: object) -> None:
        """Calls `action` on an update's file, and records its failure. After a failure it does nothing."""
        try:
            if not received.failure:
                action(received.file, *arguments)
        except DisaggError as error:
            received.failure = str(error)
