"""Reads which quantization format a checkpoint declares, and refuses an unsupported one before a download.

Only what the tensors cannot tell is taken from the declaration. The tensors themselves show which matrices
are quantized.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from disagg.errors import DisaggError

_METHODS = "fp8, compressed-tensors, gptq, awq, auto-round, modelopt and mxfp4"
_GROUP_MULTIPLE = 16  # the kernels apply one scale to this many inputs at a time
# Modules that a model may be served without: a vision tower, and the layers that only draft.
_OPTIONAL_MODULE = re.compile(
    r"(^|\W)(visual|vision_tower|vision_model|multi_modal_projector|mm_projector|mtp)($|\W)"
)
_COMPRESSED = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mixed-precision"),
)

Json = dict[str, Any]
Unreadable = dict[str, str]  # maps a module's name, or a pattern, to why its format is refused
Block = tuple[int, int]  # how many outputs and inputs of a matrix share a scale; 0 means all

TENSOR, ROW, NVFP4_GROUP, MXFP4_GROUP = (0, 0), (1, 0), (1, 16), (1, 32)

# For each of ModelOpt's `quant_algo`s: its bits, and how many dimensions of a scale's block `group_size`
# sets.
_MODELOPT = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "W8A16_FP8", "W8A16"), (8, 0)),
    **dict.fromkeys(("FP8_PB_WO", "FP8_BLOCK_SCALES"), (8, 2)),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), (4, 0)),
    "INT8_PB_WO": (8, 1),
}


class _Packing(NamedTuple):
    """What one of auto-round's `packing_format`s stores."""

    method: str  # the quantization method whose tensor layout this packing uses
    data_type: str
    bits: tuple[int, ...]
    zero_offset: int = 0


_AUTO_ROUND = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), _Packing("gptq", "int", (4, 8), 1)),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), _Packing("gptq", "int", (4, 8))),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), _Packing("awq", "int", (4,))),
    **dict.fromkeys(("auto_round:fp8", "auto_round:fp8_static"), _Packing("fp8", "fp", (8,))),
    "auto_round:llm_compressor": _Packing("compressed-tensors", "nv_fp", (4,)),
}


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint declares about its quantized matrices."""

    method: str
    bits: int  # the min bits per weight of any quantized matrix
    blocks: tuple[Block, ...]  # the shapes that a matrix's blocks with one scale may have
    zero_offset: int = 0  # what must be added to the stored zero points
    # True if no matrix has zero points, whatever is stored; False if all have; None if each matrix decides.
    symmetric: bool | None = None

    def __post_init__(self) -> None:
        for block in self.blocks:
            _check_block(block)

    @property
    def experts_only(self) -> bool:
        """Whether the method leaves every matrix but the experts' unquantized."""
        return self.method == "mxfp4"

    def __str__(self) -> str:
        return f"{self.method} of {self.bits} bits" + " (version 1)" * self.zero_offset


def read_quantization(
    declared: object, modelopt: Json | None, unreadable: Unreadable | None = None
) -> Quantization | None:
    """Returns a checkpoint's quantization, or None if its weights are not quantized.

    `declared` is config.json's `quantization_config`. `modelopt` is hf_quant_config.json, which takes
    precedence. `unreadable` receives the optional modules whose format is not implemented.
    """
    unreadable = {} if unreadable is None else unreadable
    try:
        if modelopt is not None:
            return _modelopt(modelopt.get("quantization", modelopt), unreadable)
        if not declared:
            return None
        assert isinstance(declared, dict)
        match str(declared.get("quant_method")).lower():
            case "fp8":
                _only(declared, "fmt", "e4m3", "float8_e4m3fn")
                _only(declared, "scale_fmt", "float", "ue8m0")  # ue8m0 scales are powers of two
                # GPTQModel sets this, and its scales are divisors.
                _only(declared, "weight_scale_semantics", None)
                return Quantization("fp8", 8, _blocks(declared.get("weight_block_size")))
            case "gptq":
                return _gptq(declared, unreadable)
            case "awq":
                _only(declared, "version", "gemm", "GEMM")
                symmetric = declared.get("zero_point") is False
                return Quantization("awq", _only(declared, "bits", 4), (_group(declared),), 0, symmetric)
            case "auto-round":
                return _auto_round(declared, unreadable)
            case "compressed-tensors":
                return _compressed(declared)
            case "modelopt":
                return _modelopt(declared, unreadable)
            case "mxfp4":
                return Quantization("mxfp4", 4, (MXFP4_GROUP,))
        _refuse(f"quant_method {json.dumps(declared.get('quant_method'))}", f"; {_METHODS} are")
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError):
        raise DisaggError("the model's quantization_config is malformed") from None


def _gptq(declared: Json, unreadable: Unreadable) -> Quantization:
    spelling = "checkpoint_format" if "checkpoint_format" in declared else "format"
    version = _only(declared, spelling, "gptq", "gptq_v2")
    _only(declared, "pack_dtype", "int32")
    _only(declared, "rotation", None)
    bits = _only(declared, "bits", 4, 8)

    def check(scheme: Json) -> None:
        _only(scheme, "bits", 4, 8)
        _check_block(_group(scheme))

    schemes = _schemes(declared, "dynamic", check, unreadable)
    groups = tuple(map(_group, schemes))
    return Quantization("gptq", bits, groups, int(version == "gptq"), _agreed(schemes, "sym"))


def _auto_round(declared: Json, unreadable: Unreadable) -> Quantization:
    """Returns an auto-round checkpoint's quantization, named for the method whose layout it uses.

    auto-round's weight-only FP8 declares no `packing_format`, so the default depends on `data_type`.
    """
    default = "auto_round:fp8" if declared.get("data_type") == "fp" else "auto_round:auto_gptq"
    packing = _AUTO_ROUND[_only(declared, "packing_format", default, *_AUTO_ROUND)]
    integers = packing.data_type == "int"

    def block(scheme: Json) -> Block:
        size = scheme.get("group_size")
        return _blocks(size)[0] if isinstance(size, list) else _group(scheme)

    def check(scheme: Json) -> None:
        _only(scheme, "data_type", packing.data_type)
        _only(scheme, "bits", *packing.bits)
        _only(scheme, "fmt", "e4m3")
        _check_block(block(scheme))
        if integers:  # with quantized activations, auto-round packs integers in another way
            _only(scheme, "act_bits", 16, 32)
        for rotation in ("rotation_config", "spinquant_config"):
            if scheme.get(rotation):
                _refuse(f"auto-round's {rotation}")

    schemes = _schemes(declared, "extra_config", check, unreadable)
    bits = min(_only(scheme, "bits", *packing.bits) for scheme in schemes)
    blocks = tuple(map(block, schemes))
    if integers:
        return Quantization(packing.method, bits, blocks, packing.zero_offset, _agreed(schemes, "sym"))
    return Quantization(packing.method, bits, (TENSOR, *blocks))


def _schemes(
    declared: Json, exceptions: str, check: Callable[[Json], object], unreadable: Unreadable
) -> list[Json]:
    """Returns the default scheme, and then the scheme of each quantized module that overrides it.

    A scheme is a table of quantization options. `declared[exceptions]` holds the overrides, by module.
    """
    check(declared)
    schemes = {
        module: declared | {name: value for name, value in own.items() if value is not None}
        for module, own in (declared.get(exceptions) or {}).items()
    }
    quantized = {module: scheme for module, scheme in schemes.items() if (scheme.get("bits") or 0) < 16}
    return [declared, *_readable(quantized, check, unreadable)]


def _readable(
    schemes: dict[str, Json], check: Callable[[Json], object], unreadable: Unreadable
) -> list[Json]:
    """Returns the modules' schemes that pass `check`. Only an optional module's scheme may fail it."""
    readable = []
    for module, scheme in schemes.items():
        try:
            check(scheme)
            readable.append(scheme)
        except DisaggError as error:
            if not _OPTIONAL_MODULE.search(module):
                raise
            unreadable[module] = str(error)
    return readable


def _compressed(declared: Json) -> Quantization | None:
    for name in ("sparsity_config", "transform_config"):
        if declared.get(name) and declared[name].get("format") != "dense":
            _refuse(f"compressed-tensors' {name}")
    groups = (declared.get("config_groups") or {}).values()
    if not (schemes := [group["weights"] for group in groups if group.get("weights")]):
        return None  # only the KV cache is quantized
    for each in (declared, *groups):
        _only(each, "format", *_COMPRESSED)
    blocks = [
        block
        for each in schemes
        for block in ([_group(each)] if each.get("group_size") else _blocks(each.get("block_structure")))
    ]
    bits = min(_only(each, "num_bits", 4, 8) for each in schemes)
    return Quantization("compressed-tensors", bits, tuple(blocks), symmetric=_agreed(schemes, "symmetric"))


def _modelopt(declared: Json, unreadable: Unreadable) -> Quantization | None:
    if declared.get("quant_algo") is None:
        return None
    mixed = declared["quant_algo"].upper() == "MIXED_PRECISION"
    layers = (
        _readable(declared.get("quantized_layers", {}), _modelopt_layer, unreadable) if mixed else [declared]
    )
    formats = [_modelopt_layer(layer) for layer in layers]
    blocks = dict.fromkeys([TENSOR, ROW, *(block for _, block in formats)])
    return Quantization("modelopt", min((bits for bits, _ in formats), default=8), tuple(blocks))


def _modelopt_layer(layer: Json) -> tuple[int, Block]:
    """Returns a layer's bits, and the block of weights that its `group_size` gives, or else `TENSOR`."""
    algorithm = _only({"quant_algo": str(layer["quant_algo"]).upper()}, "quant_algo", *_MODELOPT)
    bits, dimensions = _MODELOPT[algorithm]
    if not dimensions:
        return bits, TENSOR
    size = int(layer.get("group_size") or 128)
    [block] = _blocks([size if dimensions == 2 else 1, size])
    _check_block(block)
    return bits, block


def _only(table: Json, name: str, *implemented: Any) -> Any:
    """Returns an option's value, and refuses one that is not `implemented`. The first is the default."""
    value = implemented[0] if table.get(name) is None else table[name]
    if value not in implemented:
        _refuse(f"{name} {json.dumps(value)}")
    return value


def _agreed(schemes: list[Json], name: str) -> bool | None:
    """Returns the value that every scheme gives the flag `name`, or None if they differ or leave it out."""
    return next((value for value in (True, False) if all(each.get(name) is value for each in schemes)), None)


def _group(table: Json) -> Block:
    return 1, max(0, int(table.get("group_size") or 0))


def _blocks(size: list[int] | None) -> tuple[Block, ...]:
    if not size:
        return TENSOR, ROW
    outputs, inputs = (max(0, int(each)) for each in size)
    return ((outputs, inputs),)


def _check_block(block: Block) -> None:
    if (inputs := block[1]) % _GROUP_MULTIPLE:
        _refuse(f"a group of {inputs} inputs", f"; multiples of {_GROUP_MULTIPLE} are")


def _refuse(what: str, hint: str = "") -> NoReturn:
    raise DisaggError(f"quantization_config: {what} is not implemented{hint}")
