"""Reads an adapter's factors, before ranks divide them, under one common name for each module.

Publishers, transformers 4 and transformers 5 name some modules differently, and store experts either as a
module for each or as stacked tensors. An adapter may follow any of them, whatever the checkpoint follows.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.checkpoint.adapters import Pair, read_bundle
from disagg.checkpoint.tensors import Stored
from disagg.errors import DisaggError
from disagg.kernels.lora import Factors

_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_RESPELLINGS = [
    (re.compile(old), new)
    for old, new in (
        (r"^((model|backbone|language_model|text_model)\.)+", ""),
        (r"^blocks\.", "layers."),
        (r"^embeddings$", "embed_tokens"),
        (r"^vision_embedder\.", "embed_vision."),
        (r"\.multimodal_embedder\.", "."),
        (r"\.block_sparse_moe\.", ".mlp."),
        (r"\.forget_gate\.", "."),
        (r"\.router\.layer$", ".router"),
        (r"\.weight$", ""),
        (r"(\.experts\.\d+)\.w1$", r"\1.gate_proj"),
        (r"(\.experts\.\d+)\.w3$", r"\1.up_proj"),
        (r"(\.experts\.\d+)\.w2$", r"\1.down_proj"),
    )
]
_SWAPPED_REMEDY = "merge the adapter into the model with the PEFT that trained it, and serve the result"
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)")


def common_name(name: str) -> str:
    """Returns the one name that stands for all spellings of a module's name."""
    for old, new in _RESPELLINGS:
        name = old.sub(new, name)
    return name


class Whole(NamedTuple):
    """The shape of a matrix before ranks divide it."""

    outputs: int
    inputs: int
    experts: int = 0  # how many such matrices a tensor stacks; 0 for a single matrix


class AdapterFile:
    """An adapter's bundle. Tensors are read only when they are asked for."""

    def __init__(self, path: Path) -> None:
        pairs, self.tables, self._may_swap_stacks = read_bundle(path)
        self.given = {common_name(name): name for name in pairs}  # each name as the adapter spells it
        self.pairs = {common: pairs[name] for common, name in self.given.items()}
        if len(self.pairs) < len(pairs):
            raise DisaggError("the adapter has factors of one matrix under two names")
        self._by_expert: defaultdict[tuple[str, str], dict[int, str]] = defaultdict(dict)
        for name in self.pairs:
            if found := _EXPERT.fullmatch(name):
                self._by_expert[found[1], found[3]][int(found[2])] = name
        for experts, projection in self._by_expert:
            stacks = [projection] + ["gate_up_proj"] * (projection != "down_proj")
            if any(f"{experts}.{stack}" in self.pairs for stack in stacks):
                raise DisaggError(f"the adapter has factors of {experts!r} both stacked and for each expert")

    def check_shapes(self, wholes: dict[str, Whole]) -> None:
        """Raises unless the factors of each name fit a matrix of its shape, and have the config's rank."""
        for name, whole in wholes.items():
            self._check_shape(name, whole)
        # An old PEFT swaps the inputs and outputs of all of an adapter's stacked tensors, or of none. So if
        # one that is not square has passed the check above, the square ones are right too.
        stacks = {name: whole for name, whole in wholes.items() if whole.experts}
        if self._may_swap_stacks and stacks and all(each.inputs == each.outputs for each in stacks.values()):
            raise DisaggError(
                f"PEFT before 0.19.1 may swap the inputs and outputs of {self.given[min(stacks)]!r}, and the "
                f"shapes of square matrices do not show whether it did; {_SWAPPED_REMEDY}"
            )

    def _check_shape(self, name: str, whole: Whole) -> None:
        pair = self.pairs[name]
        rank = pair.rank * max(1, whole.experts)
        inputs, outputs = (whole.outputs, whole.inputs) if pair.embedding else (whole.inputs, whole.outputs)
        found = [(each.shape[0], torch.Size(each.shape[1:]).numel()) for each in (pair.a, pair.b)]
        if whole.experts and inputs != outputs and found == [(rank, outputs), (inputs, rank)]:
            raise DisaggError(
                f"the factors of {self.given[name]!r} have their inputs and outputs swapped, as PEFT before "
                f"0.19.1 wrote them; {_SWAPPED_REMEDY}"
            )
        if found != [(rank, inputs), (outputs, rank)]:
            raise DisaggError(
                f"the factors of {self.given[name]!r} have the shapes {list(pair.a.shape)} and "
                f"{list(pair.b.shape)}, but this model and the rank {pair.rank} imply {[rank, inputs]} and "
                f"{[outputs, rank]}"
            )

    def matrix(self, name: str) -> Factors | None:
        """Returns the factors of a projection or a table, or None if the adapter does not change it."""
        if not (pair := self.pairs.get(name)):
            return None
        a, b = _read_pair(pair)
        if pair.embedding:
            return Factors(b.T, a.T, pair.scale)
        # For a tower's convolution, put the channels innermost, as they are in its packed matrix.
        return Factors(a.movedim(1, -1).flatten(1), b.flatten(1), pair.scale)

    def stacked(self, name: str, count: int, held: range) -> Factors | None:
        """Returns the factors of the `held` experts, from those of a tensor that stacks `count` experts."""
        if not (pair := self.pairs.get(name)):
            return None
        (a, b), own = _read_pair(pair), slice(held.start, held.stop)
        # PEFT orders the rows of A by expert and then by rank, and the columns of B the other way.
        a, b = a.view(count, pair.rank, -1), b.view(-1, pair.rank, count).permute(2, 0, 1)
        return Factors(a[own], b[own], pair.scale)

    def each_expert(self, experts: str, projection: str, held: range) -> Factors | None:
        """Returns the factors of the `held` experts' modules, stacked, with zeros for any that has none."""
        names = self._by_expert.get((experts, projection), {})
        found = {index - held.start: self.pairs[name] for index, name in names.items() if index in held}
        if not found:
            return None
        # Take the highest LoRA rank among all experts, so that it does not depend on which are `held` here.
        rank, first = max(self.pairs[name].rank for name in names.values()), next(iter(found.values()))
        a, b = torch.zeros(len(held), rank, first.a.shape[1]), torch.zeros(len(held), first.b.shape[0], rank)
        for index, pair in found.items():
            own_a, own_b = _read_pair(pair)
            a[index, : pair.rank], b[index, :, : pair.rank] = own_a, own_b.float() * pair.scale
        return Factors(a, b, 1.0)


def read_tensor(stored: Stored, rows: slice = slice(None)) -> Tensor:
    """Returns a copy of a stored tensor, or of some consecutive rows of it."""
    held, row_bytes = range(stored.shape[0])[rows], (stored.end - stored.start) // stored.shape[0]
    data = torch.empty(len(held) * row_bytes, dtype=torch.uint8)
    with stored.path.open("rb") as file:
        file.seek(stored.start + held.start * row_bytes)
        file.readinto(data.numpy().data)
    return data.view(_DTYPES[stored.dtype]).view(len(held), *stored.shape[1:])


def _read_pair(pair: Pair) -> tuple[Tensor, Tensor]:
    return read_tensor(pair.a), read_tensor(pair.b)
