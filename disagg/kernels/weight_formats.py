"""The table of weight formats. Other code reads a format's row, and tests its name only to decode it.

A quantized element is its group's scale * (its code's value - its group's zero point). This module needs no
torch, so a model can be sized before it is loaded.
"""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["float", "fp8", "int8", "int4", "fp4"]  # the name of a format

FP8_MAX = 448.0  # the largest e4m3 number


@dataclass(frozen=True, kw_only=True)
class Rounding:
    """How `--quantization` rounds a float matrix to a format."""

    group: int  # the number of inputs that share a scale
    # The code's value to which a group's largest magnitude is scaled. With `zeros`, its whole range is.
    max_value: float
    zeros: bool = False  # each group gets its own zero point
    head: Kind | None = None  # the format to which the LM head is rounded; None leaves it as it is


@dataclass(frozen=True, kw_only=True)
class WeightFormat:
    """The traits of one format. A code is a float if it has `exponent_bits`, and else an unsigned integer."""

    bits: int  # the size of a packed code
    native_number: int  # the format's value in `enum kind`, in native/csrc/gemm.h
    zero_point: int = 0  # the integer code that means zero, in a matrix that stores no zero points
    exponent_bits: int = 0  # a float code is a sign bit, these bits, and then the fraction
    code_dtype: str = ""  # torch's dtype for a float code, if torch can convert it
    code_values: tuple[float, ...] = ()  # each float code's value, if torch cannot
    embeds: bool = False  # the kernels can look up rows, if the matrix has no zero points or permutation
    rounding: Rounding | None = None  # None if `--quantization` does not offer the format


FORMATS: dict[Kind, WeightFormat] = {
    "float": WeightFormat(bits=16, native_number=0, embeds=True),  # not quantized: no codes and no scales
    "fp8": WeightFormat(
        bits=8,
        native_number=1,
        exponent_bits=4,
        code_dtype="float8_e4m3fn",
        rounding=Rounding(group=128, max_value=FP8_MAX),
    ),
    "int8": WeightFormat(
        bits=8,
        native_number=2,
        zero_point=128,
        embeds=True,
        rounding=Rounding(group=32, max_value=127, head="int8"),
    ),
    "int4": WeightFormat(
        bits=4,
        native_number=3,
        zero_point=8,
        rounding=Rounding(group=32, max_value=15, zeros=True, head="int8"),
    ),
    "fp4": WeightFormat(
        bits=4,
        native_number=4,
        exponent_bits=2,
        code_values=(0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6),
    ),
}


def head_kind(kind: Kind | None) -> Kind | None:
    """Returns the format to which `--quantization kind` rounds the LM head, or None if it leaves the head."""
    rounding = FORMATS[kind].rounding if kind else None
    return rounding.head if rounding else None
