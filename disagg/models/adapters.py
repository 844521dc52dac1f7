"""A model's slots for LoRA adapters: which matrices have them, and how an adapter's factors get there.

The loader calls `AdapterSlots` for each matrix that it has packed, and says how it cut and stacked the
checkpoint's projections. An adapter adds `b @ a` to a projection. So a cut of the projection's rows is the
same cut of b's rows, and a cut of its columns is the same cut of a's columns. Each tensor-parallel rank thus
computes its own share of the adapter's term.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.checkpoint.config import Config
from disagg.checkpoint.tensors import OF_SOUND, OF_TOWER, Stored
from disagg.errors import DisaggError
from disagg.kernels.interface import Kernels
from disagg.kernels.lora import Factors
from disagg.models.adapter_factors import AdapterFile, Whole, common_name, read_tensor
from disagg.models.matrices import MatrixSpec
from disagg.models.parallel.experts import ExpertShare
from disagg.models.parallel.heads import Heads
from disagg.models.weights import StoredWeights

HEAD, EMBEDDING = "lm_head", "embed_tokens"  # the common names of a model's two tables, tied or not
_COMPARED_ROWS = 1024  # how many rows of a table are compared at a time, which bounds the memory
# Returns an adapter's factors for one of a matrix's stacked parts.
_Source = Callable[[AdapterFile], Factors | None]


class AdapterLimits(NamedTuple):
    slots: int
    rank: int


class Cut(NamedTuple):
    """The rows and columns of a projection that one tensor-parallel rank holds."""

    rows: tuple[Callable[[Tensor], Tensor], ...] = ()  # selections of rows, applied in order
    columns: slice = slice(None)

    def of_rows(self, whole: Tensor) -> Tensor:
        for choose in self.rows:
            whole = choose(whole)
        return whole


class AdapterSlots:
    """The adapted matrices of one rank's model. Without `limits`, every matrix stays as it is."""

    def __init__(self, kernels: Kernels[Any, Any], limits: AdapterLimits | None = None) -> None:
        self._kernels, self.limits = kernels, limits
        self._matrices: list[tuple[Any, list[_Source]]] = []
        self._wholes: dict[str, Whole] = {}  # every matrix that an adapter may target, by common name
        self._unused: set[str] = set()

    def select(self, slots: Tensor | None) -> None:
        """Sets the adapter slot of each row that the model computes next."""
        if self.limits:
            self._kernels.lora.select(slots)

    def matrix(self, packed: Any, parts: Sequence[tuple[MatrixSpec, Cut]]) -> Any:
        """Returns a packed matrix with slots for adapters. It stacks `parts`, each a cut of a projection."""
        if not self.limits:
            return packed
        sections = [len(cut.of_rows(torch.empty(spec.outputs, 1))) for spec, cut in parts]
        sources = [partial(_cut_matrix, self._target(spec), cut) for spec, cut in parts]
        return self._add(self._kernels.lora.adapt(packed, sections, *self.limits), sources)

    def table(self, packed: Any, spec: MatrixSpec, rows: range) -> Any:
        """Returns the adapted form of a table's `rows`, which may reach beyond the vocabulary."""

        def padded(held: Tensor) -> Tensor:
            return F.pad(held, (0, 0, 0, len(rows) - len(held)))

        return self.matrix(packed, [(spec, Cut((itemgetter(slice(rows.start, rows.stop)), padded)))])

    def head_matrices(
        self, keys: Any, values: Any, spec: MatrixSpec, heads: Heads, key_dim: int
    ) -> tuple[Any, Any]:
        """Returns the adapted forms of the results of `Loader.head_matrices`."""
        if not self.limits:
            return keys, values
        name, adapt = self._target(spec), self._kernels.lora.adapt_heads

        def half(of_keys: bool, file: AdapterFile) -> Factors | None:
            if not (whole := file.matrix(name)):
                return None
            b = torch.unflatten(heads.take(whole.b), 0, (-1, heads.width))
            a = whole.a.expand(len(b), -1, -1)
            # The keys' half of the matrix is transposed, so its two factors are transposed and swapped.
            a, b = (b[:, :key_dim].mT, a.mT) if of_keys else (a, b[:, key_dim:])
            return Factors(a, b, whole.scale)

        return (
            self._add(adapt(keys, *self.limits), [partial(half, True)]),
            self._add(adapt(values, *self.limits), [partial(half, False)]),
        )

    def experts(
        self, packed: Any, module: str, whole: Whole, share: ExpertShare, *, gated: bool, alternate: bool
    ) -> Any:
        """Returns the adapted form of the experts in `module`. `whole` describes their up projections.

        With `alternate`, the stacked tensor's rows alternate between the gate and the up projection.
        """
        if not self.limits:
            return packed
        module, (held, inner), count = common_name(module), share, whole.experts
        ups, fused = (["gate_proj", "up_proj"], "gate_up_proj") if gated else (["up_proj"], "up_proj")
        self._wholes[f"{module}.{fused}"] = whole._replace(outputs=len(ups) * whole.outputs)
        self._wholes[f"{module}.down_proj"] = Whole(whole.inputs, whole.outputs, count)
        for index in range(count):
            self._wholes |= {f"{module}.{index}.{name}": whole._replace(experts=0) for name in ups}
            self._wholes[f"{module}.{index}.down_proj"] = Whole(whole.inputs, whole.outputs)

        def up(number: int, file: AdapterFile) -> Factors | None:
            if found := file.stacked(f"{module}.{fused}", count, held):
                rows = found.b[:, number::2] if alternate else found.b.chunk(len(ups), 1)[number]
                return found._replace(b=inner.take(rows, 1))
            found = file.each_expert(module, ups[number], held)
            return found and found._replace(b=inner.take(found.b, 1))

        def down(file: AdapterFile) -> Factors | None:
            found = file.stacked(f"{module}.down_proj", count, held)
            found = found or file.each_expert(module, "down_proj", held)
            return found and found._replace(a=inner.take(found.a, 2))

        adapted = self._kernels.lora.adapt_experts(packed, [inner.local] * len(ups), *self.limits)
        return self._add(adapted, [*(partial(up, number) for number in range(len(ups))), down])

    def allow_unused(self, name: str) -> None:
        """Lets adapters have factors of a module that some versions of transformers make and never use."""
        self._unused.add(common_name(name))

    def check(self, path: Path, config: Config, *, has_tower: bool, has_weights: bool) -> None:
        """Raises DisaggError unless the adapter in a bundle fits the model. Any thread may call this."""
        if not self.limits:
            raise DisaggError("the worker was started without --enable-lora")
        file = AdapterFile(path)
        used = [
            name
            for name in file.pairs
            if not (name in self._unused or OF_SOUND.match(name) or (OF_TOWER.match(name) and not has_tower))
        ]
        if not used:
            raise DisaggError("the adapter changes only modules that this server does not compute")
        for name in used:
            if name not in self._wholes:
                raise DisaggError(
                    f"the adapter targets {file.given[name]!r}, which is no matrix of this model"
                )
        file.check_shapes({name: self._wholes[name] for name in used})
        highest = max(used, key=lambda name: file.pairs[name].rank)
        if (rank := file.pairs[highest].rank) > self.limits.rank:
            doubled = highest.endswith("experts.gate_up_proj") and any(
                2 * each.rank == rank for each in file.pairs.values()
            )
            cause = " (PEFT doubles r for the experts' stacked gate and up projections)" * doubled
            raise DisaggError(
                f"the adapter has the rank {rank} in {file.given[highest]!r}{cause}, and --max-lora-rank is "
                f"{self.limits.rank}; start the workers with --max-lora-rank {rank}"
            )
        for name in used:
            pair, dtype = file.pairs[name], self._kernels.dtype
            if not all(read_tensor(each).to(dtype).isfinite().all() for each in (pair.a, pair.b)):
                raise DisaggError(f"the factors of {file.given[name]!r} are not finite in {dtype}")
        for name, stored in file.tables.items():
            if has_weights and not OF_TOWER.match(common_name(name)):
                _check_unchanged(name, stored, config)

    def load(self, slot: int, path: Path) -> None:
        """Fills a slot of every matrix with the adapter in a bundle, which `check` has accepted."""
        if not (self.limits and 1 <= slot <= self.limits.slots):
            raise ValueError(f"the runner has no slot {slot} for an adapter")
        file = AdapterFile(path)
        for adapted, sources in self._matrices:
            self._kernels.lora.fill(adapted, slot, [source(file) for source in sources])

    def _target(self, spec: MatrixSpec) -> str:
        name = common_name(spec.name)
        self._wholes[name] = Whole(spec.outputs, spec.inputs)
        return name

    def _add(self, adapted: Any, sources: Sequence[_Source]) -> Any:
        self._matrices.append((adapted, [*sources]))
        return adapted


def _cut_matrix(name: str, cut: Cut, file: AdapterFile) -> Factors | None:
    whole = file.matrix(name)
    return whole and Factors(whole.a[:, cut.columns], cut.of_rows(whole.b), whole.scale)


def _check_unchanged(name: str, stored: Stored, config: Config) -> None:
    """Raises if an embedding or a head that PEFT saved whole differs from the checkpoint's.

    If the checkpoint's is quantized, only the shapes are compared.
    """
    weights = StoredWeights(config.folder, config.quantization)
    tables, shape = weights.tables(config), (config.size("vocab_size"), config.size("hidden_size"))
    if stored.shape != shape:
        raise DisaggError(
            f"the adapter has its own {name!r} of shape {list(stored.shape)}, and the model's is "
            f"{list(shape)}; a resized vocabulary is not implemented"
        )
    ours = weights.matrix(tables.head if name.endswith(HEAD) else tables.embedding, *shape)
    for first in () if ours.is_quantized else range(0, len(ours.codes), _COMPARED_ROWS):
        rows = slice(first, first + _COMPARED_ROWS)
        # The trainer may have rounded the table to bf16 or fp16.
        if not torch.allclose(read_tensor(stored, rows).float(), ours.codes[rows].float(), 2**-8, 1e-7):
            raise DisaggError(
                f"the adapter has its own {name!r}, which differs from the checkpoint's that the worker "
                "started on; modules that were trained whole are not implemented, and if this one was not, "
                "save the adapter with save_embedding_layers=False"
            )
