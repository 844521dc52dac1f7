"""Copies the small parameters of a model that has been built again into the running one, in place.

Both models come from the same code and config, so their objects have the same structure. Walking the two side
by side therefore pairs every tensor with its new values, however a layer derived it and wherever it keeps it.
"""

from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from disagg.kernels.ngram import HostTable
from disagg.models.adapters import AdapterSlots
from disagg.models.loader import Loader
from disagg.models.parts import Part

_NO_WEIGHTS = (Loader, Part, AdapterSlots, type, ModuleType)


class Parameters:
    """Copies every tensor of a model but its packed weights, in whose places the new model must have None."""

    def __init__(self, skipped: Iterable[object]) -> None:
        self._seen = {id(each): each for each in skipped}  # holds the objects, so that no id is reused
        # Whether a constant has changed that a captured graph would have recorded.
        self.graphs_are_stale = False

    def copy(self, live: Any, new: Any) -> None:
        if new is None or new is live or id(new) in self._seen or isinstance(new, _NO_WEIGHTS):
            return
        self._seen[id(new)] = new
        if isinstance(new, Tensor):
            _copy(live, new)
        elif isinstance(new, list) and new and all(isinstance(each, float) for each in new):
            live[:] = new  # numbers that a layer has read from a checkpoint's tensors
        elif isinstance(new, list | tuple):
            if any(each is not None for each in new):  # a sequence of Nones stands for packed weights
                for ours, theirs in zip(live, new, strict=True):
                    self.copy(ours, theirs)
        elif isinstance(new, dict):
            for ours, theirs in zip(live.values(), new.values(), strict=True):
                self.copy(ours, theirs)
        elif isinstance(new, partial):
            self.copy([live.func, live.args, live.keywords], [new.func, new.args, new.keywords])
        elif isinstance(new, MethodType):
            self.copy(live.__self__, new.__self__)
        elif isinstance(new, FunctionType):
            self.copy(_captured(live), _captured(new))
        else:
            for name, theirs in _attributes(new).items():
                if any(isinstance(field, HostTable) for field in _fields(theirs)):
                    self._move_table(getattr(live, name), theirs)
                    setattr(live, name, theirs)
                else:
                    self.copy(getattr(live, name), theirs)

    def _move_table(self, live: Any, new: Any) -> None:
        """Prepares `new`, a kernel set's form of a `HostTable`, to replace `live`.

        The rows of the two lie in different files. `new` takes over the tensors through which kernels find
        the rows, filled with its own values, so that captured graphs stay valid.
        """
        for ours, theirs in zip(_fields(live), _fields(new), strict=True):
            if isinstance(theirs, HostTable):
                numbers = [(each.shard_rows, each.item_bytes, each.scale) for each in (ours, theirs)]
                self.graphs_are_stale |= numbers[0] != numbers[1]
            elif isinstance(theirs, list) and not self.graphs_are_stale:
                self.copy(ours, theirs)
                theirs[:] = ours


def _copy(live: Tensor, new: Tensor) -> None:
    if (live.shape, live.dtype) != (new.shape, new.dtype):
        raise ValueError(f"{new.dtype} {list(new.shape)} cannot replace {live.dtype} {list(live.shape)}")
    live.copy_(new)


def _captured(function: Any) -> list[Any]:
    return [*(cell.cell_contents for cell in function.__closure__ or ()), function.__defaults__]


def _attributes(owner: object) -> dict[str, Any]:
    slots = getattr(owner, "__slots__", ())
    return getattr(owner, "__dict__", {}) | {name: getattr(owner, name) for name in slots}


def _fields(owner: object) -> list[Any]:
    return [*owner] if isinstance(owner, tuple) else [*_attributes(owner).values()]
