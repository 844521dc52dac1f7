"""How many slots for adapters a worker has, and the memory that they take."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from disagg.kernels.traits import traits_of
from disagg.settings.specs import WorkerSpec

if TYPE_CHECKING:
    from disagg.models.matrices import MatrixSpec

_USUAL_SLOTS = 8
# By default the slots take at most this share of the weights' memory, or these bytes if they are more.
_SHARE_OF_WEIGHTS, _ALWAYS_ALLOWED = 0.1, 512 << 20
_FUSED = 1.25  # a margin for projections that are cut into sections, each with its own copy of lora_A


class AdapterRoom(NamedTuple):
    slots: int
    nbytes: int  # an estimate for all slots, over all ranks


def adapter_room(spec: WorkerSpec, matrix_bytes: Mapping["MatrixSpec", float]) -> AdapterRoom:
    """Returns the number and size of the slots for a model with these matrices. A slot can adapt them all."""
    options = spec.options
    if not options.enable_lora:
        return AdapterRoom(0, 0)
    element_bytes = 4 if options.dtype == "float32" else 2
    elements = sum(_elements(spec, matrix) for matrix in matrix_bytes if not matrix.mapped)
    step = traits_of(options.kernels, options.dtype, gpu=bool(spec.gpus)).rank_step
    rank = options.max_lora_rank + -options.max_lora_rank % step
    each = int(_FUSED * elements * rank * element_bytes)
    allowed = max(_ALWAYS_ALLOWED, int(_SHARE_OF_WEIGHTS * sum(matrix_bytes.values())))
    slots = options.max_loras or max(1, min(_USUAL_SLOTS, allowed // each))
    return AdapterRoom(slots, slots * each)


def _elements(spec: WorkerSpec, matrix: "MatrixSpec") -> int:
    """Returns the number of elements in a matrix's factors at LoRA rank 1, over all of a worker's ranks."""
    both = matrix.outputs + matrix.inputs * (2 if matrix.name.endswith("gate_up_proj") else 1)
    if matrix.count > 1 and spec.options.enable_expert_parallel:
        return matrix.count * both
    # Tensor parallelism divides at most one of the two factors, and every rank holds the other whole. For a
    # table, the long factor is the divided one. Otherwise assume that it is the short one, as it often is for
    # an expert.
    whole = matrix.inputs if matrix.is_table else max(matrix.outputs, matrix.inputs)
    tied = 2 if matrix.head and matrix.embeds else 1
    return tied * matrix.count * (both + (spec.tp - 1) * (both if matrix.replicated else whole))
