"""Adapters in the Triton kernels: values against the torch set in fp32, and bits against themselves."""

from dataclasses import replace

import pytest
import torch

from disagg.kernels.interface import ELSEWHERE
from disagg.kernels.lora import Factors
from disagg.kernels.torch_set import TorchKernels
from disagg.kernels.triton import TritonKernels, tiles
from disagg.kernels.triton.product import product
from disagg.kernels.weight import Weight
from tests.disagg.kernels.weights import random_weight
from tests.gpu.comparing import MARKS, call, close, moved, rows

pytestmark = MARKS

SLOTS, RANK = 4, 40
RANKS = {1: 3, 2: RANK, 4: 16}  # by slot; slot 3 stays empty


def random_factors(outputs, inputs, rank, *stacked):
    """Exact in bfloat16, and about as large a change as the matrices here are."""
    a, b = (
        torch.randn(*stacked, rank, inputs) * inputs**-0.5,
        torch.randn(*stacked, outputs, rank) * rank**-0.5,
    )
    return Factors(a.bfloat16(), b.bfloat16().float(), 0.5)


def random_adapters(shapes, *stacked):
    """Factors by slot, for sections of these (outputs, inputs). Slot 4 leaves out the first of several."""
    adapters = {
        slot: [random_factors(*shape, rank, *stacked) for shape in shapes] for slot, rank in RANKS.items()
    }
    if len(shapes) > 1:
        adapters[4][0] = None
    return adapters


def filled(kernels, adapted, adapters):
    for slot, factors in adapters.items():
        kernels.lora.fill(adapted, slot, factors)
    return adapted


def select(kernels, slots):
    kernels.lora.select(torch.tensor(slots, dtype=torch.int32, device=kernels.device))


def mixed(count):
    """Slots for `count` rows. Of more than 64 rows the first 64 have none, so that a whole tile has none."""
    return [0 if count > 64 > row else (row + 2) % (SLOTS + 1) for row in range(count)]


@pytest.fixture
def sets(kernels):
    """The set under test, and its reference."""
    return kernels, TorchKernels(torch.float32)


@pytest.mark.parametrize(
    ("count", "activation", "sections", "case"),
    [
        (70, None, [250, 3, 17], None),
        (7, "swiglu", [75, 75], None),
        (7, "clamped_swiglu", [150], None),
        (7, "relu2", [6], None),
        (7, "geglu", [20, 20], ("int4", 64, True, True)),
        (7, None, [20, 30], ("fp4", 16, False, False)),
    ],
    ids=str,
)
def test_products(sets, dtype, count, activation, sections, case):
    outputs, inputs = sum(sections), 141
    weight = random_weight(outputs, inputs, *case) if case else rows(outputs, inputs, dtype) * inputs**-0.5
    weights, x = (weight, torch.randn(outputs).to(dtype), activation), rows(count, inputs, dtype)
    adapters, results = random_adapters([(size, inputs) for size in sections]), []
    for each in sets:
        matrix = filled(each, each.lora.adapt(each.matrix(*weights), sections, SLOTS, RANK), adapters)
        select(each, mixed(count))
        results.append([call(each, "linear", x, matrix)])
        if not activation:
            residual = torch.ones(count, outputs, device=each.device)
            each.linear_add(residual, moved(x, each.device), matrix, 0.5)
            results[-1] += residual, call(each, "logits", x, matrix)
    for found, expected in zip(*results, strict=True):
        close(found, expected, dtype)


def test_side_by_side_matrices_and_one_in_fp32(sets, dtype):
    weights = random_weight(24, 64, "int8", 32, False, False), rows(9, 64, dtype) / 8
    x, adapters, results = rows(6, 64, dtype), random_adapters([(20, 64), (4, 64), (9, 64)]), []
    of_router = random_adapters([(9, 64)])
    for each in sets:
        both = each.side_by_side([each.matrix(weight) for weight in weights])
        both = filled(each, each.lora.adapt(both, [20, 4, 9], SLOTS, RANK), adapters)
        router = filled(
            each, each.lora.adapt(each.matrix(weights[1], fp32=True), [9], SLOTS, RANK), of_router
        )
        select(each, mixed(6))
        results.append((call(each, "linear", x, both), call(each, "logits", x, router)))
    close(results[0][0], results[1][0], dtype)
    close(results[0][1], results[1][1], torch.float32)


def test_a_term_takes_the_inputs_before_they_are_rounded_for_the_fp8_cores(kernels, dtype):
    plain = kernels.matrix(random_weight(40, 200, "fp8", 128, False, False))
    x, factors = rows(3, 200, dtype), random_factors(40, 200, 8)
    matrix = filled(kernels, kernels.lora.adapt(plain, [40], 1, 8), {1: [factors]})
    select(kernels, [1] * 3)
    term = call(kernels, "logits", x, matrix) - call(kernels, "logits", x, plain)
    close(term, x.float() @ factors.a.float().T @ factors.b.T * factors.scale, dtype)


@pytest.mark.parametrize("quantized", [False, True])
def test_embeddings(sets, dtype, quantized):
    weight = random_weight(50, 300, "int8", 32, False, False) if quantized else rows(50, 300, dtype) / 16
    tokens, adapters, results = torch.randint(50, (9,), dtype=torch.int32), random_adapters([(50, 300)]), []
    for each in sets:
        table = filled(each, each.lora.adapt(each.matrix(weight), [50], SLOTS, RANK), adapters)
        select(each, mixed(9))
        results.append(call(each, "embed", tokens, table, 3.0))
    close(*results, dtype)


def test_heads(sets, dtype):
    weights, x = torch.randn(3, 24, 20).to(dtype) / 4, rows(7, 3 * 20, dtype)
    adapters, results = random_adapters([(24, 20)], 3), []
    for each in sets:
        matrices = filled(each, each.lora.adapt_heads(each.head_matrices(weights), SLOTS, RANK), adapters)
        select(each, mixed(9))  # more than there are rows
        results.append(call(each, "linear_by_head", x, matrices))
    close(*results, dtype)


def experts_sum(kernels, experts, slots, *inputs):
    x, ids, weights = (moved(each, kernels.device) for each in inputs)
    select(kernels, slots)
    kernels.experts_add(total := torch.zeros(x.shape, device=kernels.device), x, experts, ids, weights, 0.7)
    return total


@pytest.mark.parametrize(("count", "experts"), [(2, 16), (7, 3)], ids=["unsorted", "sorted"])
def test_experts_and_their_bits_alone(sets, dtype, count, experts):
    hidden, inner, kernels = 45, 24, sets[0]
    up, down = torch.randn(experts, 2 * inner, hidden) / 7, torch.randn(experts, hidden, inner) / 5
    adapters = random_adapters([(inner, hidden), (inner, hidden), (hidden, inner)], experts)
    weights, ids = torch.rand(count, experts).topk(2)
    weights[0, 0], ids[0, 0] = 0, ELSEWHERE
    inputs, slots = (rows(count, hidden, dtype), ids.int(), weights), mixed(count)[::-1]
    plain = [each.experts(up.to(dtype), down.to(dtype), "swiglu") for each in sets]
    adapted = [
        filled(each, each.lora.adapt_experts(own, [inner, inner], SLOTS, RANK), adapters)
        for each, own in zip(sets, plain, strict=True)
    ]
    found, expected = (experts_sum(*pair, slots, *inputs) for pair in zip(sets, adapted, strict=True))
    close(found, expected, dtype)
    last = [each[-1:] for each in inputs]
    assert torch.equal(experts_sum(kernels, adapted[0], slots[-1:], *last), found[-1:])
    unadapted = [row for row, slot in enumerate(slots) if slot not in RANKS]
    assert torch.equal(experts_sum(kernels, plain[0], slots, *inputs)[unadapted], found[unadapted])


@pytest.mark.parametrize("case", [None, ("fp8", 128, False, False), ("int4", 32, True, False)], ids=str)
def test_no_tile_slot_or_neighbour_changes_a_bit(device, case, monkeypatch):
    """The last row has the adapter, and the one before it has none."""
    kernels, sections, count = TritonKernels(torch.bfloat16, device), [100, 36], 70
    plain = kernels.matrix(random_weight(136, 128, *case) if case else Weight(torch.randn(136, 128)))
    adapters, x = random_adapters([(100, 128), (36, 128)]), torch.randn(count, 128).to(device, torch.bfloat16)
    lone = filled(kernels, kernels.lora.adapt(plain, sections, 1, RANKS[1]), {1: adapters[1]})
    select(kernels, [1])
    expected = torch.cat([kernels.logits(x[-2:-1], plain), kernels.logits(x[-1:], lone)])
    assert not torch.equal(expected[1:], kernels.logits(x[-1:], plain))

    matrix = filled(kernels, kernels.lora.adapt(plain, sections, SLOTS, RANK), adapters | {3: adapters[1]})
    monkeypatch.setattr(tiles, "INTERPRETED", False)
    cards = [replace(kernels.card, multiprocessors=number) for number in (1, 4, 1000)]
    for tile in {tiles.Tiles(card, x.dtype).built_in(matrix, size) for card in cards for size in (16, 256)}:
        own = count if tile.pairs > 16 else 6
        select(kernels, [*mixed(count)[:-2], 0, 3][-own:])
        shrunk = kernels.lora.shrink(x[-own:], matrix, own, None, 1)
        found = product(expected.new_empty(own, 136), x[-own:], matrix, tile, shrunk=shrunk)
        assert torch.equal(found[-2:], expected), tile


def test_a_slot_is_filled_in_place_and_keeps_nothing_of_its_last_adapter(kernels, dtype):
    plain, x = kernels.matrix(rows(30, 20, dtype)), moved(rows(3, 20, dtype), kernels.device)
    adapters = random_adapters([(10, 20), (20, 20)])
    used, fresh = (kernels.lora.adapt(plain, [10, 20], 1, RANK) for _ in range(2))
    addresses = [each.data_ptr() for each in used.factors[:3]]
    select(kernels, [1] * 3)
    before = kernels.logits(x, filled(kernels, used, {1: adapters[2]}))
    after, expected = (kernels.logits(x, filled(kernels, each, {1: adapters[4]})) for each in (used, fresh))
    assert torch.equal(after, expected)
    assert not torch.equal(after, before)
    assert torch.equal(kernels.logits(x, filled(kernels, used, {1: [None, None]})), kernels.logits(x, plain))
    assert [each.data_ptr() for each in used.factors[:3]] == addresses


def test_an_adapter_that_is_not_finite_spoils_no_other_row(kernels, dtype):
    plain, x = kernels.matrix(rows(30, 20, dtype)), moved(rows(3, 20, dtype), kernels.device)
    good, bad = random_factors(30, 20, 4), random_factors(30, 20, 4)
    bad.a[0, 0], bad.b[1, 1], bad.b[2, 2] = torch.nan, torch.inf, torch.nan
    matrix = filled(kernels, kernels.lora.adapt(plain, [30], 2, 4), {1: [good]})
    select(kernels, [0, 1, 2])
    expected = kernels.logits(x, matrix)
    assert torch.equal(kernels.logits(x, filled(kernels, matrix, {2: [bad]}))[:2], expected[:2])


def test_what_would_reach_beyond_a_tensor_is_refused(kernels, dtype):
    plain, factors = kernels.matrix(rows(30, 20, dtype)), [random_factors(30, 20, 17)]
    matrix = kernels.lora.adapt(plain, [30], 2, 16)
    with pytest.raises(ValueError, match="do not divide a matrix of 30"):
        kernels.lora.adapt(plain, [10, 10], 2, 16)
    with pytest.raises(ValueError, match="from 1 to 2, not 0"):
        kernels.lora.fill(matrix, 0, factors)
    with pytest.raises(ValueError, match="rank 17 do not fit"):
        kernels.lora.fill(matrix, 1, factors)
    select(kernels, [1, 1])
    with pytest.raises(ValueError, match="selected for 2 rows, and the input has 3"):
        call(kernels, "linear", rows(3, 20, dtype), matrix)
