"""The `Loader`, which gives layers the config, this rank's share of the weights, and room in the cache."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.checkpoint.config import Config
from disagg.checkpoint.vision import Vision, find_vision
from disagg.errors import DisaggError
from disagg.kernels.interface import Activation, Kernels
from disagg.kernels.ngram import HostTable
from disagg.kernels.weight import Weight
from disagg.kernels.weight_formats import Kind, head_kind
from disagg.models.adapters import AdapterSlots, Cut
from disagg.models.matrices import MatrixSpec
from disagg.models.parallel.collectives import Collectives
from disagg.models.parallel.heads import Heads, held_rows
from disagg.models.parallel.sharding import divisible, share
from disagg.models.parts import Kept, Part, Parts
from disagg.models.rotary import rotary_table
from disagg.models.weights import Weights


class Linear(NamedTuple):
    """A projection, or some of its rows. Its weights are read only if no packed copy of them exists yet."""

    spec: MatrixSpec  # describes the whole projection
    read: Callable[[], Weight]
    bias: Tensor | None = None
    cut: Cut = Cut()  # an adapter's factors are cut as the weights are

    def map_rows(self, choose: Callable[[Tensor], Tensor]) -> "Linear":
        bias = None if self.bias is None else choose(self.bias)
        cut = self.cut._replace(rows=(*self.cut.rows, choose))
        return self._replace(read=lambda: self.read().map_rows(choose), bias=bias, cut=cut)

    def take(self, *sections: Heads) -> list["Linear"]:
        """Returns this rank's rows of each section that a fused projection stacks, such as Q, K and V."""
        once = self._replace(read=cache(self.read))
        return [once.map_rows(itemgetter(rows)) for rows in held_rows(sections)]

    def deinterleave(self, *widths: int) -> list["Linear"]:
        """Splits rows that alternate in runs of these widths, such as each head's query and then its gate."""

        def part(number: int, tensor: Tensor) -> Tensor:
            return (
                torch.unflatten(tensor, 0, (-1, sum(widths)))
                .split_with_sizes(widths, 1)[number]
                .flatten(0, 1)
            )

        once = self._replace(read=cache(self.read))
        return [once.map_rows(partial(part, number)) for number in range(len(widths))]

    def columns(self, inputs: Heads, remedy: str = "") -> "Linear":
        """Returns the projection cut to the input columns of this rank's heads.

        `remedy` ends the error, if a quantized projection cannot be cut there.
        """
        (held,) = held_rows([inputs])

        def read() -> Weight:
            try:
                return self.read().columns(held.start, held.stop)
            except ValueError as error:
                raise DisaggError(
                    f"so many tensor-parallel ranks cannot divide {self.spec.name}: {error}{remedy}"
                ) from None

        return self._replace(read=read, cut=self.cut._replace(columns=held))


@dataclass(frozen=True)
class Formats:
    """The formats that `--quantization` and `--kv-cache-dtype` ask for."""

    weights: Kind | None = None
    fp8_pages: bool = False


class Keep(Protocol):
    def __call__(self, name: str, pack: Callable[[], Any], /) -> Any:
        """Returns the packed weights called `name`: the result of `pack`, or another process's copy of it."""


class Loader:
    """Loads a rank's weights into the kernels' layout, and records the matrices and the cache's parts.

    `load / "name"` is the same loader, with weight names relative to that module.
    """

    def __init__(
        self,
        config: Config,
        weights: Weights,
        kernels: Kernels[Any, Any],
        ranks: Collectives,
        page_size: int,
        max_model_len: int,
        formats: Formats | None = None,
    ) -> None:
        self.config, self.weights, self.kernels, self.ranks = config, weights, kernels, ranks
        self.page_size, self.max_model_len = page_size, max_model_len
        self.hidden = config.size("hidden_size")
        self.eps = config.number("rms_norm_eps")
        self.dtype = str(kernels.dtype).removeprefix("torch.")
        self.formats = formats or Formats()
        self.keep: Keep = lambda _, pack: pack()
        self.adapters = AdapterSlots(kernels)
        # The most tokens of one input of the tower; a runner reserves memory for it.
        self.max_image_tokens = 1
        self._prefix = ""
        # These containers are shared with every loader that `/` derives from this one.
        self._rotary: dict[tuple[int, float | None], Tensor] = {}
        self.matrices: dict[str, MatrixSpec] = {}
        self.parts = Parts(page_size, "float8_e4m3fn" if self.formats.fp8_pages else self.dtype, kernels)

    def __truediv__(self, module: str) -> "Loader":
        inner = copy(self)
        inner._prefix += module + "."
        return inner

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self.weights

    @cached_property
    def vision(self) -> Vision | None:
        """The options of the tower to load. They are read from the checkpoint's folder, unless set first."""
        return find_vision(self.config)

    def full_name(self, name: str) -> str:
        return self._prefix + name

    def heads(self, option: str, width: int = 1, *, shared_by: Heads | None = None) -> Heads:
        """Returns this rank's share of the heads that the config option `option` counts.

        KV heads are `shared_by` query heads. With fewer KV heads than ranks, each rank gets a copy of the one
        that its query heads use.
        """
        total, size = self.config.size(option, shared_by and shared_by.total), self.ranks.size
        if shared_by and shared_by.total % total:
            raise DisaggError(f"config.json: {option} ({total}) does not divide the {shared_by.total} heads")
        if not (divisible(total, size) if shared_by else total % size == 0):
            raise DisaggError(f"a tensor-parallel size of {size} does not divide {option} ({total})")
        return Heads(total, width, share(total, self.ranks.rank, size))

    def read(self, name: str, *shape: int) -> Tensor:
        """Returns a whole tensor. It may be a view of a file, so the caller must copy what it keeps."""
        return self.weights.read(self._prefix + name, shape)

    def integers(self, name: str, dummy: Sequence[int]) -> list[int]:
        """Returns a vector of integers as long as `dummy`, which stands in for it without a checkpoint."""
        return self.weights.integers(self._prefix + name, dummy)

    def linear(
        self,
        name: str,
        outputs: int,
        bias: bool = False,
        inputs: int | None = None,
        *,
        exact: bool = False,
        replicated: bool = False,
    ) -> Linear:
        spec = MatrixSpec(self._prefix + name, outputs, inputs or self.hidden, exact, replicated=replicated)
        read = partial(self.weights.matrix, spec.name, spec.outputs, spec.inputs)
        return Linear(spec, read, self.read(f"{name}.bias", outputs) if bias else None)

    def stacked(
        self, name: str, count: int, outputs: int, inputs: int, *, transposed: bool = False
    ) -> list[Linear]:
        """Returns the projections of `count` experts, which the checkpoint stacks in the tensor `name`."""
        spec = MatrixSpec(self._prefix + name, outputs, inputs)
        readers = self.weights.stacked(spec.name, count, outputs, inputs, transposed=transposed)
        return [Linear(spec, read) for read in readers]

    def rows(self, name: str, *sections: Heads, bias: bool = False, exact: bool = False) -> list[Linear]:
        """Returns this rank's rows of each section of a projection whose input is the residual stream."""
        return self.linear(name, sum(heads.whole for heads in sections), bias, exact=exact).take(*sections)

    def matrix(
        self, parts: Sequence[Linear], activation: Activation | None = None, *, fp32: bool = False
    ) -> Any:
        """Returns one packed matrix with the rows of all `parts`, in order. Their formats may differ."""

        def pack() -> Any:
            weights = [self._weight(part) for part in parts]
            runs = _runs_of_like(_alike(weights) if activation else weights)
            matrices, remaining = [], iter(parts)
            for run in runs:
                biases = [part.bias for part in islice(remaining, len(run)) if part.bias is not None]
                bias = torch.cat(biases) if biases else None
                matrices.append(self.kernels.matrix(Weight.stack(run), bias, activation, fp32=fp32))
            return matrices[0] if len(matrices) == 1 else self.kernels.side_by_side(matrices)

        self.matrices.update((part.spec.name, part.spec) for part in parts)
        packed = self.keep(parts[0].spec.name, pack)
        return self.adapters.matrix(packed, [(part.spec, part.cut) for part in parts])

    def head_matrices(self, name: str, heads: Heads, key_dim: int, inputs: int) -> tuple[Any, Any]:
        """Returns the two halves of a projection from a latent to keys and values, for `linear_by_head`.

        Each of `heads` has `key_dim` rows for its key, and the rest of its width for its value. The keys'
        half is transposed, so that it takes a head's query to the latent's space of `inputs` dimensions. The
        values' half takes a latent to the head's output. Both are floats, whatever the checkpoint's format.
        """
        whole = self.linear(name, heads.whole, inputs=inputs, exact=True)
        self.matrices[whole.spec.name] = whole.spec

        @cache
        def held() -> Tensor:
            return torch.unflatten(whole.take(heads)[0].read().values(), 0, (len(heads.held), heads.width))

        pack = self.kernels.head_matrices
        keys = self.keep(f"{whole.spec.name}.keys", lambda: pack(held()[:, :key_dim].mT.contiguous()))
        values = self.keep(f"{whole.spec.name}.values", lambda: pack(held()[:, key_dim:].contiguous()))
        return self.adapters.head_matrices(keys, values, whole.spec, heads, key_dim)

    def output(self, name: str, inputs: Heads, bias: bool = False, *, replicated: bool = False) -> Any:
        """Returns this rank's columns of a projection into the residual stream, packed.

        The ranks' results are summed, so only rank 0 has the bias.
        """
        has_bias = bias and not self.ranks.rank
        whole = self.linear(name, self.hidden, has_bias, inputs.whole, replicated=replicated)
        return self.matrix([whole.columns(inputs)])

    def table(
        self, name: str, rows: range, *, multiplies: bool = False, embeds: bool = False, width: int = 0
    ) -> Any:
        """Returns `rows` of an embedding or an LM head, packed, with zeros for rows beyond the vocabulary.

        A table that `multiplies` is used as a head, and `--quantization` may round it. One that `embeds`
        has its rows looked up. A tied table does both. `width` defaults to the hidden size.
        """
        spec = MatrixSpec(self._prefix + name, self.config.size("vocab_size"), width or self.hidden)
        # A rank may load a tied table twice: its share as the head, and all of it as the embedding.
        spec = self.matrices.get(spec.name, spec)
        self.matrices[spec.name] = replace(spec, embeds=spec.embeds or embeds, head=spec.head or multiplies)

        def pack() -> Any:
            whole = self.weights.matrix(spec.name, spec.outputs, spec.inputs)
            weight = whole.map_rows(itemgetter(slice(rows.start, rows.stop)))
            if missing := len(rows) - weight.outputs:
                weight = weight.map_rows(lambda held: F.pad(held, (0, 0, 0, missing)))
            if not weight.is_quantized and multiplies and (kind := head_kind(self.formats.weights)):
                weight = weight.quantized(kind)
            elif weight.is_quantized and embeds:  # lookups can read no quantized format but our int8
                weight = Weight(weight.values())
            return self.kernels.matrix(weight)

        return self.keep(name, pack)

    def host_table(self, name: str, rows: int, width: int) -> HostTable:
        """Returns all of a table whose rows are looked up where they lie, since it is too large to copy."""
        spec = MatrixSpec(self._prefix + name, rows, width, exact=True, embeds=True, mapped=True)
        self.matrices[spec.name] = spec
        return self.weights.host_table(spec.name, rows, width)

    def experts(
        self,
        each: Callable[[], list[tuple[list[Linear], Linear]]],
        activation: Activation,
        shapes: Mapping[str, tuple[int, int]],
        *,
        count: int,
        chosen: int,
    ) -> Any:
        """Returns this rank's share of `count` experts, packed. `each` gives their up and down projections.

        `shapes` has the (outputs, inputs) of one expert's whole matrices, by their `MatrixSpec.name`. A token
        chooses `chosen` experts.
        """
        for name, shape in shapes.items():
            spec = MatrixSpec(self._prefix + name, *shape, count=count, chosen=chosen)
            self.matrices[spec.name] = spec

        def pack() -> Any:
            ups, downs = zip(*each(), strict=True)
            stacked = [Weight.stack(_alike([self._weight(part) for part in up])) for up in ups]
            down = [self._weight(part) for part in downs]
            biases = _biases(ups), _biases([[part] for part in downs])
            return self.kernels.experts(
                _alike(stacked, ordered=False), _alike(down, ordered=False), activation, *biases
            )

        return self.keep(self._prefix + "experts", pack)

    def _weight(self, part: Linear) -> Weight:
        weight, kind = part.read(), self.formats.weights
        return weight.quantized(kind) if kind and not weight.is_quantized and not part.spec.exact else weight

    def fp32_param(self, tensor: Tensor) -> Tensor:
        """Returns a contiguous fp32 copy of `tensor` on the device."""
        return tensor.to(self.kernels.device, torch.float32, copy=True, memory_format=torch.contiguous_format)

    def norm(self, name: str, width: int | None = None, *, offset: float = 0) -> Tensor:
        return self.fp32_param(self.read(f"{name}.weight", width or self.hidden)) + offset

    def rotary(self, head_dim: int, base: float | None = None) -> Tensor:
        """Returns `rotary_table`'s result on the device. Layers that ask for the same table share it."""
        if (head_dim, base) not in self._rotary:
            table = rotary_table(self.config, head_dim, self.max_model_len, base)
            self._rotary[head_dim, base] = table.to(self.kernels.device)
        return self._rotary[head_dim, base]

    def declare(
        self, name: str, kept: Kept, shape: tuple[int, ...], order: Sequence[Heads], dtype: str = ""
    ) -> Part:
        """Reserves room in the cache for one of a layer's tensors. `Part` describes the arguments."""
        return self.parts.add(Part(self._prefix + name, kept, shape, order, dtype))


def _biases(experts: Sequence[Sequence[Linear]]) -> Tensor | None:
    """Returns a row for each expert with the biases of its projections, or None if they have none."""
    biases = [part.bias for parts in experts for part in parts if part.bias is not None]
    return torch.cat(biases).view(len(experts), -1) if biases else None


def _runs_of_like(weights: list[Weight]) -> list[list[Weight]]:
    """Splits `weights` into runs of neighbours that have the same format."""
    runs: list[list[Weight]] = []
    for weight in weights:
        if runs and runs[-1][0].is_like(weight):
            runs[-1].append(weight)
        else:
            runs.append([weight])
    return runs


def _alike(weights: list[Weight], *, ordered: bool = True) -> list[Weight]:
    """Returns `weights` in one format, so that one kernel call can read them all.

    If their formats differ, all are dequantized. Unless `ordered`, so are weights with GPTQ's permutation of
    columns.
    """
    if all(weights[0].is_like(other) for other in weights) and (ordered or weights[0].order is None):
        return weights
    return [Weight(weight.values().float()) for weight in weights]
