"""The `Kernels` interface on the C library. Every activation is fp32."""

from collections.abc import Sequence
from ctypes import c_long
from functools import partial
from pathlib import Path
from struct import calcsize

import torch
from torch import Tensor

from disagg.kernels.interface import (
    ELSEWHERE,
    Activation,
    AttentionSpec,
    Batch,
    DeltaSpec,
    ExpertWeights,
    LatentSpec,
    MambaSpec,
    RoutingSpec,
)
from disagg.kernels.native.checks import CheckedBatch, CheckedLayer, PagedSpec, check_indices
from disagg.kernels.native.choice import choose_set, usable_sets
from disagg.kernels.native.hyper import NativeHyper
from disagg.kernels.native.int16 import Int16Products
from disagg.kernels.native.joint_norm import NativeJointNorm
from disagg.kernels.native.lora import LORA_FIELDS, NativeLora
from disagg.kernels.native.ngram import NativeNgram
from disagg.kernels.native.pointwise import NativePointwise
from disagg.kernels.native.sparse import NativeSparse
from disagg.kernels.native.vision import NativeVision
from disagg.kernels.native.weights import NO_NORM, Matrices, Packer
from disagg.kernels.torch_set import shift_rows
from disagg.kernels.traits import TRAITS
from disagg.kernels.vision import Products
from disagg.kernels.weight import Weight
from disagg.kernels.weight_formats import FORMATS
from linear_attn import runtime
from linear_attn.native import Layers, Scan
from linear_attn.runtime import address, rows

_FOLDER = Path(__file__).parent
_MAX_CHECKED_LAYERS = 1024
_FLOAT = 4  # bytes
# The `struct` module's formats for the C structs in gemm.h and pages.h. "Pl" is a `struct rows`.
_MATRIX, _PAGES, _BATCH = "3P7l", "P10l", "l3Pl"
_NO_ROW_MAPS = f"{calcsize('3P')}x"  # NULL for the x_rows, out_rows and row_scales that only experts.c sets
_GEMM = f"{_MATRIX} l Pl Pl l d {_NO_ROW_MAPS} {LORA_FIELDS} P d"
_NO_ROWS = 0, 0  # a `struct rows` whose data is NULL
_DENSE = 0, 0, 0  # a `struct choice` whose groups are NULL


def instruction_sets() -> list[str]:
    """Returns the instruction sets that this CPU can run, fastest first; none if no kernels were built."""
    return usable_sets(_FOLDER)


class NativeKernels:
    """The kernel set in C, for bfloat16 on a CPU.

    Only one thread may call it at a time. That thread computes alone until `use_cores` adds helper threads.

    `isa` defaults to the environment's DISAGG_ISA, and then to the fastest of `instruction_sets()`.
    """

    name = "native"
    traits = TRAITS[name]
    dtype = torch.bfloat16
    device = torch.device("cpu")
    packed_kv = True

    def __init__(self, isa: str | None = None) -> None:
        self.runtime = runtime.Runtime(choose_set(isa, _FOLDER), _FOLDER)
        self.isa = self.runtime.isa
        library = self.runtime.library(_FOLDER)
        # Identifies this build of the library, so that different installations do not share packed weights.
        self.build = library._name, Path(library._name).stat().st_mtime_ns
        self.panel, chunk = (c_long.in_dll(library, name).value for name in ("panel_width", "chunk_length"))
        self.packer = Packer(self.panel, chunk)
        self._recurrent = Layers(self.runtime)
        self._batch: CheckedBatch | None = None
        self._layers: dict[tuple[int, int], CheckedLayer] = {}

        self.bind = bind = partial(self.runtime.bind, library)
        self._attention = bind("attention", f"{_PAGES} d {_BATCH} P2l Pl Pl Pl P P2l 2P")
        self._embed = bind("embed", f"{_MATRIX} l 2P d {LORA_FIELDS}")
        self._experts = bind("experts", f"{_MATRIX} {_MATRIX} 3l Pl Pl 2P d P {LORA_FIELDS} {LORA_FIELDS}")
        self._gated_add = bind("gated_add", "2l Pl Pl Pl")
        self._gated_norm = bind("gated_norm", "5l Pl Pl 2P d")
        self._gemm = bind("gemm", _GEMM)
        self._gemm_by_head = bind("gemm_by_head", f"{_MATRIX} 2l Pl P {LORA_FIELDS}")
        self._latent_store = bind("latent_store", f"{_PAGES} 2P d {_BATCH} Pl Pl P")
        self._rms_norm = bind("rms_norm", "2l Pl 2P d l P")
        self._rope_store = bind("rope_store", f"{_PAGES} 3P l d 3l {_BATCH} P2l Pl P")
        self._route = bind("route", "7l d 2P Pl 2P 2l")
        self._sum_thirds = bind("sum_thirds", "2l 2P")
        self._take_rows = bind("take_rows", "2l Pl 2P")
        self._zeros = bind("zeros", "2l P")
        self.sparse = NativeSparse(self)
        self.hyper = NativeHyper(self.runtime, bind)
        self.pointwise = NativePointwise(self.runtime, bind)
        self.ngram = NativeNgram(self.runtime, bind, self.checked)
        self.joint_norm = NativeJointNorm(self.runtime, bind)
        self.lora = NativeLora(self.runtime, self.panel, c_long.in_dll(library, "vector_width").value, chunk)
        products: Products = self
        if self.isa == "avx2":
            products = Int16Products(self, _GEMM, c_long.in_dll(library, "int16_tile_rows").value)
        self.vision = NativeVision(self.runtime, bind, self.panel, products)

    def use_cores(self, cores: Sequence[int]) -> None:
        self.runtime.use_cores(cores)

    def matrix(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        fp32: bool = False,
    ) -> Matrices:
        if fp32:
            return (self.packer.pack_fp32(Weight.of(weight).values()),)
        return (self.packer.pack([Weight.of(weight)], activation, bias),)

    def side_by_side(self, matrices: list[Matrices]) -> Matrices:
        return sum(matrices, ())

    def experts(
        self,
        up: ExpertWeights,
        down: ExpertWeights,
        activation: Activation,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> Matrices:
        packed = (
            self.packer.pack([*map(Weight.of, up)], activation, up_bias),
            self.packer.pack([*map(Weight.of, down)], None, down_bias),
        )
        first, second = (each.layout for each in packed)
        if (first.experts, first.inputs, first.outputs) != (second.experts, second.outputs, second.inputs):
            raise ValueError(f"the experts' up and down do not match: {first}, {second}")
        return packed

    def head_matrices(self, weights: Tensor) -> Matrices:
        if weights.ndim != 3 or not weights.numel() or not weights.is_floating_point():
            found = f"{weights.dtype} {list(weights.shape)}"
            raise ValueError(f"the heads' weights must be float [heads, outputs, inputs], not {found}")
        return (self.packer.pack([*map(Weight.of, weights)]),)

    def embed(self, tokens: Tensor, table: Matrices, scale: float = 1.0) -> Tensor:
        count, [matrix] = tokens.numel(), table
        source, layout = address("tokens", tokens, count, dtype=torch.int32), matrix.layout
        check_indices("tokens", tokens.numpy(), layout.outputs)
        if layout.activation or not FORMATS[layout.kind].embeds or layout.has_zeros or layout.order_at:
            raise ValueError(f"this is no table of embeddings: {layout}")
        out = self.runtime.empty(count, layout.inputs)
        lora, _scratch = self.lora.fields(matrix, count)
        self._embed(*matrix.fields, count, source, out.data_ptr(), scale, *lora)
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        count, width = x.shape
        out = self.runtime.empty(count, width)
        source = rows("x", x, count, width)
        self._rms_norm(count, width, *source, address("weight", weight, width), out.data_ptr(), eps, False, 0)
        return out

    def zeros_like(self, residual: Tensor) -> Tensor:
        count, width = residual.shape
        out = self.runtime.empty(count, width)
        self._zeros(count, width, out.data_ptr())
        return out

    def take_rows(self, residual: Tensor, indices: Tensor) -> Tensor:
        (total, width), count = residual.shape, indices.numel()
        taken = address("indices", indices, count, dtype=torch.int32)
        check_indices("indices", indices.numpy(), total)
        out = self.runtime.empty(count, width)
        self._take_rows(count, width, *rows("residual", residual, total, width), taken, out.data_ptr())
        return out

    def norm_add(
        self, residual: Tensor, x: Tensor, weight: Tensor, eps: float, scalar: Tensor | None = None
    ) -> None:
        count, width = x.shape
        source, target = rows("x", x, count, width), address("residual", residual, count, width)
        weights, factor = address("weight", weight, width), address("scalar", scalar, 1)
        self._rms_norm(count, width, *source, weights, target, eps, True, factor)

    def linear(self, x: Tensor, matrix: Matrices) -> Tensor:
        return self._linear(x, matrix, NO_NORM)

    def norm_linear(self, x: Tensor, weight: Tensor, eps: float, matrix: Matrices) -> Tensor:
        return self._linear(x, matrix, (address("weight", weight, matrix[0].layout.inputs), eps))

    def _linear(self, x: Tensor, matrix: Matrices, norm: tuple[int, float]) -> Tensor:
        count, first = x.shape[0], matrix[0].layout
        width = first.outputs if len(matrix) == 1 else sum(each.layout.outputs for each in matrix)
        out, source = self.runtime.empty(count, width), rows("x", x, count, first.inputs)
        target = out.data_ptr()
        for each in matrix:
            lora, _scratch = self.lora.fields(each, count)
            self._gemm(*each.fields, count, *source, target, width, False, 1, *lora, *norm)
            target += each.layout.outputs * _FLOAT
        return out

    def linear_by_head(self, x: Tensor, matrices: Matrices) -> Tensor:
        count, [matrix] = x.shape[0], matrices
        heads, layout = matrix.layout.experts, matrix.layout
        if layout.kind != "float":
            raise ValueError(f"this is no result of head_matrices: {layout}")
        source = rows("x", x, count, heads * layout.inputs)
        out = self.runtime.empty(count, heads * layout.outputs)
        lora, _scratch = self.lora.fields(matrix, count, heads)
        self._gemm_by_head(*matrix.fields, heads, count, *source, out.data_ptr(), *lora)
        return out

    def logits(self, x: Tensor, matrix: Matrices) -> Tensor:
        products = self.linear(x, matrix)
        if not matrix[0].layout.fp32:
            return products
        count, width = products.shape[0], products.shape[1] // 3
        out = self.runtime.empty(count, width)
        self._sum_thirds(count, width, products.data_ptr(), out.data_ptr())
        return out

    def linear_add(self, residual: Tensor, x: Tensor, matrix: Matrices, scale: float = 1.0) -> None:
        count, [only] = x.shape[0], matrix
        source = rows("x", x, count, only.layout.inputs)
        target = rows("residual", residual, count, only.layout.outputs)
        lora, _scratch = self.lora.fields(only, count)
        self._gemm(*only.fields, count, *source, *target, True, scale, *lora, *NO_NORM)

    def checked(self, batch: Batch) -> CheckedBatch:
        """Returns the batch's `CheckedBatch`. The latest one is kept, so a step's batch is checked once."""
        if self._batch is None or self._batch.batch is not batch:
            self._batch = CheckedBatch(batch)
        return self._batch

    def paged(self, spec: PagedSpec, cache: Tensor, batch: Batch) -> tuple[CheckedLayer, CheckedBatch]:
        """Returns a layer and a batch, both checked, and checked against each other."""
        key = id(spec), id(cache)  # a `_layers` entry keeps spec and cache alive, so neither id is reused
        layer = self._layers.get(key)
        if layer is None:
            if len(self._layers) == _MAX_CHECKED_LAYERS:
                self._layers.clear()
            layer = self._layers[key] = CheckedLayer(spec, cache)
        step = self.checked(batch)
        step.check_fits(layer)
        return layer, step

    def rope_store(self, qkv: Tensor, spec: AttentionSpec, cache: Tensor, batch: Batch) -> Tensor:
        layer, step = self.paged(spec, cache, batch)
        source = rows("qkv", qkv, step.rows, spec.input_heads * spec.head_dim)
        q = self.runtime.empty(step.rows, spec.heads * spec.head_dim)
        mrope = step.rotary_offsets, *spec.sections
        self._rope_store(*layer.pages, *layer.rope, *step.fields(layer), *mrope, *source, q.data_ptr())
        return q

    def attention(
        self,
        q: Tensor,
        spec: AttentionSpec,
        cache: Tensor,
        batch: Batch,
        gate: Tensor | None = None,
        choice: tuple[int, int, int] = _DENSE,
    ) -> Tensor:
        """Returns `Kernels.attention`, or with a `choice` (chosen.h's struct) sparse attention."""
        layer, step = self.paged(spec, cache, batch)
        count, width = step.rows, spec.heads * spec.head_dim
        source, out = rows("q", q, count, width), self.runtime.empty(count, width)
        inputs = *source, *_NO_ROWS, *(_NO_ROWS if gate is None else rows("gate", gate, count, width))
        extras = (
            *choice,
            address("sinks", spec.sinks, spec.heads),
            step.last_visible if spec.bidirectional else 0,
        )
        self._attention(
            *layer.pages, spec.scale, *step.fields(layer), *step.spans, *inputs, out.data_ptr(), *extras
        )
        return out

    def latent_store(self, q: Tensor, kv: Tensor, spec: LatentSpec, cache: Tensor, batch: Batch) -> Tensor:
        layer, step = self.paged(spec, cache, batch)
        count, width = step.rows, spec.heads * spec.rotary_dim
        inputs = *rows("q", q, count, width), *rows("kv", kv, count, spec.rank + spec.rotary_dim)
        out = self.runtime.empty(count, width)
        self._latent_store(*layer.pages, *layer.rope, *step.fields(layer), *inputs, out.data_ptr())
        return out

    def latent_attention(
        self,
        q_latent: Tensor,
        q_rotary: Tensor,
        spec: LatentSpec,
        cache: Tensor,
        batch: Batch,
        choice: tuple[int, int, int] = _DENSE,
    ) -> Tensor:
        """Returns `Kernels.latent_attention`, or with a `choice` its sparse form."""
        layer, step = self.paged(spec, cache, batch)
        count, width = step.rows, spec.heads * spec.rank
        latent = rows("q_latent", q_latent, count, width)
        inputs = *latent, *rows("q_rotary", q_rotary, count, spec.heads * spec.rotary_dim), *_NO_ROWS
        out = self.runtime.empty(count, width)
        extras = *choice, 0, 0  # neither sinks nor `last_visible`
        self._attention(
            *layer.pages, spec.scale, *step.fields(layer), *step.spans, *inputs, out.data_ptr(), *extras
        )
        return out

    def causal_conv(
        self, x: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, batch: Batch
    ) -> Tensor:
        return self._recurrent.causal_conv(x, taps, bias, state, self.checked(batch).sequences)

    def gated_conv(
        self, bcx: Tensor, taps: Tensor, bias: Tensor | None, state: Tensor, batch: Batch
    ) -> Tensor:
        b, c, x = bcx.split_with_sizes([taps.shape[1]] * 3, 1)
        return self._recurrent.causal_conv(x, taps, bias, state, self.checked(batch).sequences, (b, c))

    def gated_delta(
        self, qkv: Tensor, a: Tensor, b: Tensor, spec: DeltaSpec, state: Tensor, batch: Batch
    ) -> Tensor:
        step, keys = self.checked(batch), spec.key_heads * spec.key_dim
        q, stride = rows("qkv", qkv, step.rows, 2 * keys + spec.value_heads * spec.value_dim)
        k, v = q + keys * _FLOAT, q + 2 * keys * _FLOAT
        sizes = spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim
        out = self.runtime.empty(step.rows, spec.value_heads * spec.value_dim)
        scan = Scan((q, stride), (k, stride), (v, stride), sizes, state, step.sequences, out)
        return self._recurrent.gated_delta(scan, a, b, spec.rate, spec.dt_bias)

    def mamba2(self, xbc: Tensor, dt: Tensor, spec: MambaSpec, state: Tensor, batch: Batch) -> Tensor:
        step, inner, keys = self.checked(batch), spec.heads * spec.head_dim, spec.groups * spec.state_dim
        x, stride = rows("xbc", xbc, step.rows, inner + 2 * keys)
        b, c = x + inner * _FLOAT, x + (inner + keys) * _FLOAT
        sizes = spec.groups, spec.heads, spec.state_dim, spec.head_dim
        out = self.runtime.empty(step.rows, inner)
        scan = Scan((c, stride), (b, stride), (x, stride), sizes, state, step.sequences, out)
        return self._recurrent.mamba2(scan, dt, spec.rate, spec.dt_bias, spec.skip, spec.dt_limit)

    def shift_rows(self, x: Tensor, kept: Tensor, state: Tensor, batch: Batch) -> Tensor:
        return shift_rows(x, kept, state, batch)

    def gated_norm(
        self,
        x: Tensor,
        gate: Tensor,
        weight: Tensor,
        group: int,
        eps: float,
        gate_first: bool,
        *,
        sigmoid: bool = False,
    ) -> Tensor:
        count, width = x.shape
        if group < 1 or width % group:
            raise ValueError(f"groups of {group} do not divide {width} columns")
        out = self.runtime.empty(count, width)
        inputs = *rows("x", x, count, width), *rows("gate", gate, count, width)
        weights = address("weight", weight, width)
        self._gated_norm(count, width, group, gate_first, sigmoid, *inputs, weights, out.data_ptr(), eps)
        return out

    def route(self, logits: Tensor, spec: RoutingSpec) -> tuple[Tensor, Tensor]:
        count, experts = logits.shape
        top_k, groups, top_groups = spec.top_k, spec.groups, spec.top_groups
        whole_groups = 1 <= top_groups <= groups and not experts % groups
        if not whole_groups or not 1 <= top_k <= experts // groups * top_groups:
            raise ValueError(
                f"cannot choose {top_k} of {experts} experts from {top_groups} of {groups} groups"
            )
        ids, weights = self.runtime.empty(count, top_k).view(torch.int32), self.runtime.empty(count, top_k)
        self._route(
            *(count, experts, top_k, spec.score == "softmax", spec.normalize, groups, top_groups, spec.scale),
            address("bias", spec.bias, experts),
            address("expert_scales", spec.expert_scales, experts),
            *rows("logits", logits, count, experts),
            ids.data_ptr(),
            weights.data_ptr(),
            *((spec.held.start, len(spec.held)) if spec.held else (0, experts)),
        )
        return ids, weights

    def experts_add(
        self, residual: Tensor, x: Tensor, experts: Matrices, ids: Tensor, weights: Tensor, scale: float = 1.0
    ) -> None:
        (count, top_k), up = ids.shape, experts[0].layout
        chosen = address("ids", ids, count, top_k, dtype=torch.int32)
        shares = address("weights", weights, count, top_k)
        check_indices("expert ids", ids.numpy(), up.experts, ELSEWHERE)
        scratch = self.runtime.empty(count, up.outputs + 2)
        up_lora, _up_scratch = self.lora.fields(experts[0], count)
        down_lora, _down_scratch = self.lora.fields(experts[1], count)
        self._experts(
            *(*experts[0].fields, *experts[1].fields, up.experts, count, top_k),
            *rows("x", x, count, up.inputs),
            *rows("residual", residual, count, up.inputs),
            *(chosen, shares, scale, scratch.data_ptr(), *up_lora, *down_lora),
        )

    def gated_add(self, residual: Tensor, x: Tensor, gate: Tensor) -> None:
        count, width = x.shape
        target, source = rows("residual", residual, count, width), rows("x", x, count, width)
        self._gated_add(count, width, *target, *source, *rows("gate", gate, count, 1))
