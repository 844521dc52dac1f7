"""Which published format a checkpoint declares. Any that we cannot read is refused here, before a download.

The declaration gives only what the tensors cannot tell. They themselves say which matrices are quantized.
"""

import json
from dataclasses import dataclass
from typing import Any, NoReturn

from disagg.errors import DisaggError

_METHODS = "fp8, compressed-tensors, gptq, awq and modelopt"
_MODELOPT = {"FP8": 8, "FP8_PER_CHANNEL_PER_TOKEN": 8, "NVFP4": 4, "W4A16_NVFP4": 4}
_COMPRESSED = (
    *("float-quantized", "int-quantized", "naive-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mixed-precision"),
)

Json = dict[str, Any]
Block = tuple[int, int]  # the outputs and the inputs that share a scale; 0 for all

TENSOR, ROW, NVFP4_GROUP = (0, 0), (1, 0), (1, 16)


@dataclass(frozen=True)
class Quantization:
    method: str
    bits: int  # of the narrowest matrices
    blocks: tuple[Block, ...]  # that its matrices may have
    zero_offset: int = 0  # what must be added to the stored zero points
    # True if no matrix has zero points, whatever is stored; False if all have; None if each matrix decides.
    symmetric: bool | None = None

    def __str__(self) -> str:
        return f"{self.method} of {self.bits} bits" + " (version 1)" * self.zero_offset


def read_quantization(declared: object, modelopt: Json | None) -> Quantization | None:
    """From config.json's `quantization_config`, and from hf_quant_config.json."""
    try:
        if modelopt is not None:
            return _modelopt(modelopt.get("quantization", modelopt))
        if not declared:
            return None
        assert isinstance(declared, dict)
        match str(declared.get("quant_method")).lower():
            case "fp8":
                _only(declared, "fmt", "e4m3")
                _only(declared, "scale_fmt", "float")
                _only(declared, "weight_scale_semantics", None)  # GPTQModel's scales divide
                return Quantization("fp8", 8, _blocks(declared.get("weight_block_size")))
            case "gptq":
                spelling = "checkpoint_format" if "checkpoint_format" in declared else "format"
                version = _only(declared, spelling, "gptq", "gptq_v2")
                _only(declared, "pack_dtype", "int32")
                _only(declared, "rotation", None)
                schemes = [declared, *(declared | each for each in (declared.get("dynamic") or {}).values())]
                bits, groups = _only(declared, "bits", 4, 8), tuple(map(_group, schemes))
                return Quantization("gptq", bits, groups, int(version == "gptq"), _agreed(schemes, "sym"))
            case "awq":
                _only(declared, "version", "gemm", "GEMM")
                symmetric = declared.get("zero_point") is False
                return Quantization("awq", _only(declared, "bits", 4), (_group(declared),), 0, symmetric)
            case "compressed-tensors":
                return _compressed(declared)
            case "modelopt":
                return _modelopt(declared)
        _refuse(f"quant_method {json.dumps(declared.get('quant_method'))}", f"; {_METHODS} are")
    except (AssertionError, AttributeError, TypeError, ValueError):
        raise DisaggError("the model's quantization_config is malformed") from None


def _compressed(declared: Json) -> Quantization | None:
    for name in ("sparsity_config", "transform_config"):
        if declared.get(name) and declared[name].get("format") != "dense":
            _refuse(f"compressed-tensors' {name}")
    groups = (declared.get("config_groups") or {}).values()
    if not (schemes := [group["weights"] for group in groups if group.get("weights")]):
        return None  # only its cache is quantized
    for each in (declared, *groups):
        _only(each, "format", *_COMPRESSED)
    blocks = [
        block
        for each in schemes
        for block in ([_group(each)] if each.get("group_size") else _blocks(each.get("block_structure")))
    ]
    bits = min(_only(each, "num_bits", 4, 8) for each in schemes)
    return Quantization("compressed-tensors", bits, tuple(blocks), symmetric=_agreed(schemes, "symmetric"))


def _modelopt(declared: Json) -> Quantization | None:
    if declared.get("quant_algo") is None:
        return None
    mixed = declared["quant_algo"] == "MIXED_PRECISION"
    layers = list(declared.get("quantized_layers", {}).values()) if mixed else [declared]
    bits = min((_MODELOPT[_only(each, "quant_algo", *_MODELOPT)] for each in layers), default=8)
    return Quantization("modelopt", bits, (TENSOR, ROW))


def _only(table: Json, name: str, *implemented: Any) -> Any:
    """The value of an option, by default the first of those implemented."""
    value = implemented[0] if table.get(name) is None else table[name]
    if value not in implemented:
        _refuse(f"{name} {json.dumps(value)}")
    return value


def _agreed(schemes: list[Json], name: str) -> bool | None:
    """Returns the value that every scheme gives a switch, or None if they differ or leave it out."""
    return next((value for value in (True, False) if all(each.get(name) is value for each in schemes)), None)


def _group(table: Json) -> Block:
    return 1, max(0, int(table.get("group_size") or 0))


def _blocks(size: list[int] | None) -> tuple[Block, ...]:
    if not size:
        return TENSOR, ROW
    outputs, inputs = (max(0, int(each)) for each in size)
    return ((outputs, inputs),)


def _refuse(what: str, hint: str = "") -> NoReturn:
    raise DisaggError(f"quantization_config: {what} is not implemented{hint}")
