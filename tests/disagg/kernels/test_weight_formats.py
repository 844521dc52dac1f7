"""The table of weight formats, against everything that must agree with it."""

import re
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
import torch

from disagg.kernels import native
from disagg.kernels.native.weights import ACTIVATION_NUMBERS
from disagg.kernels.weight import Weight
from disagg.kernels.weight_formats import FORMATS, Kind, head_kind
from disagg.settings.options import EngineOptions
from tests.disagg.kernels.weights import CASES

QUANTIZED = [kind for kind in FORMATS if kind != "float"]
ROUNDED = [kind for kind in FORMATS if FORMATS[kind].rounding]


def c_enum(name):
    """Returns the members of an enum in gemm.h. Each must state its value."""
    header = (Path(native.__file__).parent / "csrc/gemm.h").read_text()
    members = re.search(rf"enum {name} {{(.*?)}}", header, re.DOTALL)[1].split(",")
    return {member.strip().lower(): int(value) for member, value in (each.split("=") for each in members)}


def test_every_kind_has_a_row():
    assert set(get_args(Kind)) == set(FORMATS)


def test_c_numbers_the_formats_as_the_table_does():
    numbers = {"bf16" if kind == "float" else kind: row.native_number for kind, row in FORMATS.items()}
    assert c_enum("kind") == numbers


def test_c_numbers_the_activations_as_python_does():
    assert c_enum("activation") == {name or "linear": number for name, number in ACTIVATION_NUMBERS.items()}


def test_the_flag_offers_the_formats_that_have_a_rounding():
    choices, _ = get_args(get_type_hints(EngineOptions)["quantization"])
    assert set(get_args(choices)) == {"published", *ROUNDED}


def test_the_kernels_are_tested_on_every_format():
    assert {kind for kind, *_ in CASES} == set(QUANTIZED)


@pytest.mark.parametrize("kind", ROUNDED)
def test_a_rounded_head_can_be_a_tied_embedding(kind):
    head = FORMATS[head_kind(kind) or "float"]
    assert head.embeds
    assert not (head.rounding and head.rounding.zeros)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_codes_have_the_values_that_triton_derives_from_their_bits(kind):
    row = FORMATS[kind]
    codes, half = torch.arange(2**row.bits), 2 ** (row.bits - 1)
    expected = codes - float(half)
    if row.exponent_bits:
        steps, bias = half >> row.exponent_bits, 2 ** (row.exponent_bits - 1) - 1
        exponent, fraction = codes % half // steps, codes % steps / steps
        size = (fraction + (exponent > 0)) * 2.0 ** (exponent.clamp(min=1) - bias)
        expected = torch.where(codes < half, size, -size)
    [values] = Weight(codes.byte()[None], kind, torch.ones(1, 1), None, len(codes)).values()
    numbers = ~values.isnan()
    assert numbers.sum() >= len(codes) - 2  # e4m3 has a NaN of each sign
    assert values[numbers].equal(expected[numbers])


def test_a_format_without_a_rounding_is_refused():
    with pytest.raises(ValueError, match="cannot be rounded to fp4"):
        Weight(torch.ones(2, 32)).quantized("fp4")
