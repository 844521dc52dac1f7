"""Puts new weights into a running model, by building it again and moving each result into the live one.

Whatever a layer derives from its tensors is thus derived again by the same code, and the model has the same
bits as one that was started on the new weights. No model family needs code of its own for this.
"""

import contextlib
from copy import copy
from functools import cached_property
from typing import Any

from disagg.bundles import find, layout
from disagg.checkpoint.overlay import Overlay, lay_over
from disagg.checkpoint.tensors import OF_SOUND, OF_TOWER, Stored, tensor_names
from disagg.errors import DisaggError
from disagg.models.adapters import AdapterSlots
from disagg.models.families import family_module
from disagg.models.forms import FormKernels
from disagg.models.host_tables import MappedFiles
from disagg.models.loader import Keep, Loader
from disagg.models.model import Model
from disagg.models.overlaid import DummyCatalog, OverlaidDummy, OverlaidWeights
from disagg.models.parameters import Parameters
from disagg.models.parts import Parts
from disagg.models.prediction import PredictionLayer
from disagg.models.weights import StoredWeights, Weights
from disagg.runner.heap import recycling_memory
from disagg.runner.packed_weights import PackedWeights

_Built = tuple[Model, PredictionLayer | None]


class Reloader:
    """Fills one rank's model, which `load` has built, from its checkpoint with an update laid over it.

    An update is named by the digest of its bundle, and None stands for the checkpoint alone. The checkpoint's
    files are held open, so they may be removed or replaced, but not written.
    """

    def __init__(self, load: Loader, built: _Built, packed: PackedWeights) -> None:
        self._load, self._built, self.packed = load, built, packed
        self._vision = load.vision if built[0].tower else None
        self._tables = load.weights.tables(load.config)
        self._stored = load.weights.entries if isinstance(load.weights, StoredWeights) else None
        self._files = MappedFiles()
        for path in {stored.path for stored in (self._stored or {}).values()}:
            self._files.open(path)
        self.digest: str | None = None  # the digest of the update that the model was last filled with
        self.mapped_files = load.weights.mapped_files  # the files that the model reads as it runs

    def check(self, digest: str | None) -> None:
        """Raises DisaggError if `fill` would fail. It changes nothing, so steps may run meanwhile."""
        overlay, is_new = self._overlay(digest), digest != self.digest
        compares_forms = is_new and bool(self._load.config.quantization)
        # `lay_over` has already checked the shapes of plain floats against the checkpoint's, so those need
        # not be read.
        unchecked = is_new and not (overlay.plain and self._stored)
        reads = unchecked or compares_forms or bool(self._files.changed())
        weights = self._weights(overlay)
        try:
            forms = self._rehearse(weights, reads_matrices=reads)
        finally:
            weights.check_files()
        if compares_forms and forms != self._rehearse(self._weights(self._overlay(None))):
            raise DisaggError(
                "the update's matrices are quantized differently from the checkpoint's, in their groups, "
                "zero points or order of columns: start the server on the new weights"
            )

    def check_whole(self, digest: str | None) -> None:
        """Raises DisaggError if `fill` would take any tensor from the checkpoint, and not from the update."""
        overlay = self._overlay(digest)
        own_files = {stored.path for stored in (self._stored or self._dummy_tensors).values()}
        kept = {
            name
            for name, stored in overlay.tensors.items()
            if any(piece.path in own_files for piece in overlay.joined.get(name, [stored]))
        }
        if kept and self._stored:  # files may have tensors that no layer reads
            self._rehearse(weights := self._weights(overlay))
            kept &= weights.names_read
        if kept:
            raise DisaggError(
                "the worker was started on another checkpoint than the one that the server updates, and no "
                f"update has brought {min(kept)}: send every tensor, or restart the worker on that checkpoint"
            )

    def fill(self, digest: str | None) -> bool:
        """Gives the model an update that `check` has accepted. No step may run meanwhile.

        Returns whether graphs and replays of the model are stale now.
        """
        untouched = self._stored is None and digest is None  # dummy weights, which a GPU makes itself
        overlaid = None if untouched else self._weights(self._overlay(digest))
        load = copy(self._load)  # shares the rotary tables
        load.weights, load.matrices = overlaid or load.weights, {}
        # A copy, so that the live kernels do not count the weights' bytes twice.
        load.kernels = kernels = copy(load.kernels)
        load.adapters, load.parts = AdapterSlots(kernels), Parts(load.page_size, load.dtype, kernels)
        with recycling_memory(), self.packed.refilling(digest) as keep:
            built = self._build(load, keep)
            if overlaid:  # check within the block, so that no other worker maps a copy of mixed weights
                overlaid.check_files()
        parameters = Parameters([kernels])
        parameters.copy(self._built, built)
        self.digest, self.mapped_files = digest, load.weights.mapped_files
        return self.packed.moves or parameters.graphs_are_stale

    def _build(self, load: Loader, keep: Keep) -> _Built:
        load.keep, load.vision = keep, self._vision
        family = family_module(load.config)
        model: Model = family.build(load)
        if self._vision and not model.tower:
            raise DisaggError(
                "the vision tower cannot be loaded from these weights; the worker's log says why"
            )
        return model, self._built[1] and family.prediction_layer(load, model)

    def _rehearse(self, weights: Weights, *, reads_matrices: bool = True) -> list[Any]:
        """Builds the model on the CPU and keeps nothing. Returns the forms of the matrices that it read."""
        own, kernels = self._load, FormKernels()
        load = Loader(own.config, weights, kernels, own.ranks, own.page_size, 0)
        self._build(load, lambda _, pack: pack() if reads_matrices else None)
        return kernels.forms

    def _overlay(self, digest: str | None) -> Overlay:
        update = layout.read(find(digest)) if digest else {}
        return lay_over(self._stored or self._dummy_tensors, update, self._tables, self._is_unread)

    def _weights(self, overlay: Overlay) -> OverlaidWeights:
        if self._stored:
            return OverlaidWeights(self._load.config, overlay, self._tables, self._files)
        return OverlaidDummy(self._load.config, overlay, self._tables, self._dummy_tensors)

    @cached_property
    def _dummy_tensors(self) -> dict[str, Stored]:
        self._rehearse(catalog := DummyCatalog())
        return catalog.tensors

    @cached_property
    def _names_in_folder(self) -> set[str]:
        with contextlib.suppress(DisaggError, OSError):
            return tensor_names(self._load.config.folder)
        return set()

    def _is_unread(self, name: str) -> bool:
        """Returns whether a tensor that the checkpoint lacks belongs to a part that this model leaves out."""
        outer = self._load.config.outer
        if OF_TOWER.match(name):
            return not self._vision and outer.get("vision_config") is not None
        if OF_SOUND.match(name):
            return outer.get("audio_config") is not None
        if self._stored:
            return False
        # Dummy weights have only the tensors that the model reads.
        return (name.startswith("mtp.") and not self._built[1]) or name in self._names_in_folder
