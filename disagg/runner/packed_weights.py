"""Keeps track of a model's packed weights, so that they can be filled again or freed."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from disagg.kernels.interface import GATED, Kernels
from disagg.kernels.native import NativeKernels
from disagg.kernels.native.arena import MovableRegion
from disagg.kernels.native.shared import SharedWeights, has_copy
from disagg.kernels.native.weights import Matrix
from disagg.models.loader import Keep


class PackedWeights:
    """All the packed weights of one rank's model, in the order in which its loader asked for them.

    With a `key`, the native kernels share one copy of them with this user's other processes. The key must
    cover everything that the packed bytes depend on, apart from an update's digest.
    """

    def __init__(self, kernels: Kernels[Any, Any], key: object = None) -> None:
        self._native = kernels if isinstance(kernels, NativeKernels) else None
        self._key = key if self._native else None
        self._kept: list[tuple[str, Any]] = []
        self._sizes: list[int] = []
        self.shared: SharedWeights | None = None

    @property
    def moves(self) -> bool:
        """Whether `refilling` moves the weights to new addresses, as it must if workers share them."""
        return self._native is not None

    @property
    def nbytes(self) -> int:
        return sum(self._sizes)

    def refill_bytes(self, digest: str | None, *, released: bool) -> int:
        """Returns the most memory that `refilling` takes beside what the weights hold now.

        A shared copy counts in full, since other processes may keep the old one.
        """
        if self._key and has_copy((self._key, digest)):
            return 0
        return self.nbytes * (released or bool(self._key)) + max(self._sizes, default=0)

    def keep(self, name: str, pack: Callable[[], Any]) -> Any:
        """Packs a matrix, records it, and returns it.

        This is the loader's `Keep` for the model's first build, which must run within `packing`.
        """
        packed = self._pack(name, pack)
        if self._native:
            packed = tuple(Matrix(each.layout, MovableRegion(each.block)) for each in packed)
        self._kept.append((name, packed))
        self._sizes.append(sum(map(self._piece_bytes, _pieces(packed))))
        return packed

    @contextlib.contextmanager
    def packing(self, digest: str | None = None) -> Iterator[None]:
        """Shares the weights that are packed during the block with the host's other workers.

        They are written to the shared copy for the update `digest`, or read from it if it exists. Without a
        `key`, nothing is shared.
        """
        if not (self._native and self._key):
            yield
            return
        with SharedWeights(self._native.packer, (self._key, digest)) as self.shared:
            yield

    @contextlib.contextmanager
    def refilling(self, digest: str | None) -> Iterator[Keep]:
        """Yields the `Keep` for another build of the model, which puts each matrix into the live one's place.

        Only one matrix at a time therefore exists twice. A shared copy is released first, because memory that
        was just freed is much quicker to fill than a virtual machine's untouched memory.
        """
        if self._key:
            self.release()
        waiting = defaultdict[str, deque[Any]](deque)
        for name, packed in self._kept:
            waiting[name].append(packed)

        def keep(name: str, pack: Callable[[], Any]) -> None:
            live, new = _pieces(waiting[name].popleft()), _pieces(self._pack(name, pack))
            for ours, theirs in zip(live, new, strict=True):
                _fill(ours, theirs)

        with self.packing(digest):
            yield keep
        # The matrices that were not built again: those of a tower that failed to load.
        for piece in _pieces([[*left] for left in waiting.values()]):
            _release(piece)

    def release(self) -> None:
        """Frees the weights' memory. No kernel may read them until they have been refilled."""
        self.shared = None
        for piece in _pieces([packed for _, packed in self._kept]):
            _release(piece)

    def _pack(self, name: str, pack: Callable[[], Any]) -> Any:
        return self.shared(name, pack) if self.shared else pack()

    def _piece_bytes(self, piece: Tensor | Matrix) -> int:
        if isinstance(piece, Tensor):
            return piece.nbytes
        assert self._native
        layout = piece.layout
        rows = layout.outputs * (2 if layout.activation in GATED else 1)
        return layout.experts * -(-rows // self._native.panel) * layout.panel_bytes


def _pieces(packed: Any) -> Iterator[Tensor | Matrix]:
    """Yields what holds the memory of packed weights: tensors, or matrices of the native kernels."""
    if isinstance(packed, Tensor | Matrix):
        yield packed
    elif isinstance(packed, list | tuple):
        for each in packed:
            yield from _pieces(each)


def _fill(live: Any, new: Any) -> None:
    forms = [each.layout if isinstance(each, Matrix) else (each.shape, each.dtype) for each in (live, new)]
    if forms[0] != forms[1]:
        raise ValueError(f"packed weights of the form {forms[1]} cannot replace {forms[0]}")
    if isinstance(live, Matrix):
        assert isinstance(live.block, MovableRegion)
        live.block.move_to(new.block)
        return
    if not (storage := live.untyped_storage()).nbytes():
        storage.resize_(new.untyped_storage().nbytes())
    live.copy_(new)


def _release(piece: Tensor | Matrix) -> None:
    if isinstance(piece, Tensor):
        piece.untyped_storage().resize_(0)
    else:
        assert isinstance(piece.block, MovableRegion)
        piece.block.move_to(None)
