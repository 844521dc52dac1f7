"""The Triton product: its values against the torch set in fp32, and its bits against itself."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch

from disagg.kernels.torch_set import TorchKernels
from disagg.kernels.triton import TritonKernels, tiles
from disagg.kernels.triton.product import product
from disagg.kernels.triton.weights import field_assembly
from disagg.kernels.weight import Weight
from tests.disagg.kernels.weights import CASES, random_weight
from tests.gpu.comparing import MARKS, call, close, moved, rows

pytestmark = MARKS

REFERENCE = TorchKernels(torch.float32)
PUBLISHED_FP8 = ("fp8", 128, False, False)


def without_fp8_cores(kernels):
    kernels.card = replace(kernels.card, architecture=80)
    return kernels


@pytest.mark.parametrize("count", [1, 37])
@pytest.mark.parametrize(
    ("activation", "outputs", "inputs", "biased"),
    [
        (None, 150, 77, True),
        ("swiglu", 150, 77, True),
        ("geglu", 150, 77, True),
        ("relu2", 6, 2100, False),
        ("swiglu", 2, 1, False),
    ],
)
def test_products(kernels, dtype, count, activation, outputs, inputs, biased):
    weight, x = rows(outputs, inputs, dtype) * inputs**-0.5, rows(count, inputs, dtype)
    weights = weight, torch.randn(outputs).to(dtype) if biased else None, activation
    matrix, expected = kernels.matrix(*weights), REFERENCE.linear(x, REFERENCE.matrix(*weights))
    close(call(kernels, "linear", x, matrix), expected, dtype)
    if not activation:
        close(call(kernels, "logits", x, matrix), expected, torch.float32)
        residual = torch.ones(expected.shape, device=kernels.device)
        kernels.linear_add(residual, moved(x, kernels.device), matrix, 0.5)
        close(residual, 1 + expected / 2, dtype)


def test_geglu_of_large_gates_with_quantized_weights(kernels, dtype):
    """The exponential overflows for a gate far below zero."""
    weights, x = (random_weight(32, 64, "int8", 32, False, False), None, "geglu"), rows(5, 64, dtype)
    x *= torch.logspace(-1, 3, 5)[:, None]
    found = call(kernels, "linear", x, kernels.matrix(*weights))
    for row, expected in zip(found, REFERENCE.linear(x, REFERENCE.matrix(*weights)), strict=True):
        close(row, expected, dtype)


@pytest.mark.parametrize(("heads", "outputs", "inputs"), [(1, 5, 3), (3, 300, 20), (4, 24, 300)])
def test_each_head_has_its_own_product_with_the_same_bits_alone(kernels, dtype, heads, outputs, inputs):
    weights, x = torch.randn(heads, outputs, inputs).to(dtype), rows(70, heads * inputs, dtype)
    matrices = kernels.head_matrices(weights)
    found = call(kernels, "linear_by_head", x, matrices)
    close(found, REFERENCE.linear_by_head(x, REFERENCE.head_matrices(weights)), dtype)
    assert torch.equal(call(kernels, "linear_by_head", x[-1:], matrices), found[-1:])


@pytest.mark.parametrize(
    ("count", "experts", "activation"),
    [(1, 5, "swiglu"), (2, 16, "relu2"), (21, 5, "geglu"), (150, 3, "relu2"), (150, 3, "swiglu")],
)
def test_experts(kernels, dtype, count, experts, activation):
    hidden, inner = 135, 70
    up = torch.randn(experts, inner * (1 + (activation != "relu2")), hidden).to(dtype) * hidden**-0.5
    layer = up, torch.randn(experts, hidden, inner).to(dtype) * inner**-0.5, activation
    merit = torch.rand(count, experts).index_fill(1, torch.tensor(1), 0)  # nobody chooses expert 1
    x, (weights, ids) = rows(count, hidden, dtype), merit.topk(2)
    expected, found = torch.ones(count, hidden), torch.ones(count, hidden, device=kernels.device)
    REFERENCE.experts_add(expected, x, REFERENCE.experts(*layer), ids, weights, 0.7)
    x, ids, weights = (moved(each, kernels.device) for each in (x, ids.int(), weights))
    kernels.experts_add(found, x, kernels.experts(*layer), ids, weights, 0.7)
    close(found, expected, dtype)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_quantized_products_and_experts(kernels, dtype, case):
    kernels = without_fp8_cores(kernels)
    weights = random_weight(70, 237, *case), torch.randn(70).to(dtype), "swiglu"
    matrix, x = kernels.side_by_side([kernels.matrix(*weights)] * 2), rows(19, 237, dtype)
    expected = REFERENCE.linear(x, REFERENCE.matrix(*weights)).repeat(1, 2)
    for count in (1, 19):
        close(kernels.linear(moved(x[:count], kernels.device), matrix), expected[:count], dtype)
    up, down = (
        [random_weight(*shape, *case[:3], False) for _ in range(3)] for shape in ((36, 237), (237, 18))
    )
    for count in (1, 19):
        chosen = torch.randint(3, (count, 2), dtype=torch.int32), torch.rand(count, 2)
        found, expected = torch.zeros(count, 237, device=kernels.device), torch.zeros(count, 237)
        REFERENCE.experts_add(expected, x[:count], REFERENCE.experts(up, down, "swiglu"), *chosen)
        here = [moved(each, kernels.device) for each in (x[:count], *chosen)]
        kernels.experts_add(found, here[0], kernels.experts(up, down, "swiglu"), *here[1:])
        close(found, expected, dtype)


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("case", [*CASES, PUBLISHED_FP8, ("int4", 128, True, False)], ids=str)
def test_each_code_is_widened_to_its_value_rounded_once(device, case, narrow):
    """A product with the identity matrix gives the weights back."""
    kernels, weight = without_fp8_cores(TritonKernels(narrow, device)), random_weight(16, 200, *case)
    weight = replace(weight, scales=weight.scales.to(narrow).float())
    found = kernels.logits(torch.eye(200, dtype=narrow, device=device), kernels.matrix(weight))
    assert torch.equal(found.cpu().T, weight.values().to(narrow).float())


@pytest.mark.parametrize(
    ("source", "count", "target"), [(0, 4, 0), (12, 4, 0), (8, 7, 4), (3, 1, 15), (4, 3, 9)]
)
def test_the_assembly_moves_a_field_of_both_words(source, count, target):
    """The interpreter has no assembly, so this follows the two instructions by PTX's definitions."""
    pattern = r"\{ .reg .b32 t; (sh[lr]).b32 t, \$1, (\d+); lop3.b32 \$0, t, (\w+), \$2, (\w+); \}"
    shift, places, mask, table = re.fullmatch(pattern, field_assembly(source, count, target)).groups()
    words, rest = np.random.default_rng(0).integers(1 << 16, size=(2, 2000), dtype=np.uint16)
    t = {"shl": np.left_shift, "shr": np.right_shift}[shift](words.view(np.uint32), int(places))
    operands, found = (t, np.uint32(int(mask, 16)), rest.view(np.uint32)), np.zeros_like(t)
    for row in range(8):
        if int(table, 16) >> row & 1:
            a, b, c = (each if row & bit else ~each for each, bit in zip(operands, (4, 2, 1), strict=True))
            found |= a & b & c
    assert np.array_equal(found.view(np.uint16), (words >> source & (1 << count) - 1) << target ^ rest)


def test_the_fp8_cores_take_inputs_rounded_with_each_tokens_own_scales(kernels, dtype):
    if not kernels.card.fp8_cores:
        pytest.skip("needs FP8 tensor cores")
    weight, x = random_weight(70, 300, *PUBLISHED_FP8), rows(5, 300, dtype)
    x *= torch.tensor([1e3, 1, 1e-3, 0, 1])[:, None]
    x[4, 0] = 1e4  # which must not cost the token's other groups their precision
    strips = torch.nn.functional.pad(x.float(), (0, 84)).unflatten(1, (-1, 128))
    scales = strips.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
    rounded = ((strips / scales).to(torch.float8_e4m3fn).float() * scales).flatten(1)[:, :300]
    matrix = kernels.matrix(weight)
    assert matrix.takes_fp8
    for found, expected in zip(call(kernels, "logits", x, matrix), rounded @ weight.values().T, strict=True):
        close(found, expected, dtype)


@pytest.mark.parametrize(
    "case", [None, PUBLISHED_FP8, ("int4", 32, True, False), ("fp4", 16, False, False)], ids=str
)
def test_no_built_in_tile_and_no_other_token_changes_a_bit(device, case, monkeypatch):
    kernels = TritonKernels(torch.bfloat16, device)
    weight = random_weight(272, 320, *case) if case else Weight(torch.randn(272, 320))
    matrix, x = kernels.matrix(weight, torch.randn(272)), torch.randn(150, 320).to(device, torch.bfloat16)
    residual = torch.randn(150, 272, device=device)
    expected = residual[-1:].clone()
    kernels.linear_add(expected, x[-1:], matrix, 0.3)

    monkeypatch.setattr(tiles, "INTERPRETED", False)
    cards = [replace(kernels.card, multiprocessors=count) for count in (1, 4, 6, 10, 1000)]
    ladders = [tiles.Tiles(card, torch.bfloat16) for card in cards]
    built_in = {each.built_in(matrix, size) for each in ladders for size in (16, 32, 256)}
    assert len(built_in) >= (5 if kernels.card.architecture == 90 else 3)
    for tile in built_in:
        first = 0 if tile.pairs > 32 else 115
        found = product(residual[first:].clone(), x[first:], matrix, tile, scale=0.3)
        assert torch.equal(found[-1:], expected), tile


def test_a_tokens_experts_give_the_same_bits_alone_and_sorted_among_others(kernels, dtype):
    experts = kernels.experts(torch.randn(12, 48, 70), torch.randn(12, 70, 24), "swiglu")
    weights, ids = torch.rand(90, 12).topk(3)
    given = [moved(each, kernels.device) for each in (torch.randn(90, 70).to(dtype), ids.int(), weights)]
    together, alone = (torch.zeros(count, 70, device=kernels.device) for count in (90, 1))
    kernels.experts_add(together, given[0], experts, *given[1:])
    x, *chosen = (each[-1:] for each in given)
    kernels.experts_add(alone, x, experts, *chosen)
    assert torch.equal(alone[0], together[-1])
