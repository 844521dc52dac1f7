"""The native kernels' adapters against the torch set's, at sizes that fit no vector, tile or panel."""

import psutil
import pytest
import torch

from disagg.kernels.lora import Factors
from tests.disagg.kernels.native_sets import CORES, REFERENCE, close, exact, rounding
from tests.disagg.kernels.test_native import whole_numbers
from tests.disagg.kernels.weights import CASES, random_weight
from tests.linear_attn.cases import ints

# The rank of each section in slots 1 to 3, where 0 leaves it unadapted. Slot 4 is never filled.
RANKS = [(16, 16, 16), (3, 0, 37), (0, 1, 8)]
SLOTS, MAX_RANK = 4, 37
ROWS = 211


@pytest.fixture(autouse=True)
def unselect(kernels):
    yield
    kernels.lora.select(None)
    REFERENCE.lora.select(None)


def random_factors(rank, outputs, inputs, *leading):
    if not rank:
        return None
    return Factors(exact(*leading, rank, inputs) / 16, exact(*leading, outputs, rank) / 4, 1.5 / rank**0.5)


def random_slots(count=ROWS):
    """Rows of mixed slots, as in a decode step, and then the rows of one prompt."""
    slots = torch.randint(SLOTS + 1, (count,), dtype=torch.int32)
    slots[count // 2 :] = 2
    return slots


def adapted_pair(kernels, adapt, shapes, *leading):
    """Returns `adapt`'s results for `kernels` and for the reference, filled alike.

    `shapes` has the outputs and inputs of each section.
    """
    pair = {each: adapt(each) for each in (kernels, REFERENCE)}
    for slot, ranks in enumerate(RANKS, 1):
        factors = [random_factors(rank, *shape, *leading) for rank, shape in zip(ranks, shapes, strict=False)]
        for each, adapted in pair.items():
            each.lora.fill(adapted, slot, factors)
    return pair.values()


def adapted_matrices(kernels, pack, sections, inputs):
    def adapt(each):
        return each.lora.adapt(pack(each), sections, SLOTS, MAX_RANK)

    return adapted_pair(kernels, adapt, [(rows, inputs) for rows in sections])


def check(kernels, product, plain, adapted, reference, tolerance=0):
    """Checks `product(set, rows, matrix)` against the reference, the plain matrix and smaller batches."""
    slots, everything = random_slots(), slice(None)
    kernels.lora.select(slots)
    REFERENCE.lora.select(slots)
    whole, unadapted = product(kernels, everything, adapted), product(kernels, everything, plain)
    close(whole, product(REFERENCE, everything, reference), max(tolerance, rounding(kernels)))
    assert (whole - unadapted)[slots == 1].abs().mean() > 0.03
    empty = (slots == 0) | (slots == SLOTS)
    assert torch.equal(whole[empty], unadapted[empty])
    kernels.use_cores(CORES[:1])
    for count in range(15):
        for rows in (slice(7, 7 + count), slice(ROWS - count, ROWS)):
            kernels.lora.select(slots[rows])
            assert torch.equal(product(kernels, rows, adapted), whole[rows])
    kernels.lora.select(None)
    assert torch.equal(product(kernels, everything, adapted), unadapted)


@pytest.mark.parametrize(
    ("sections", "inputs", "activation"),
    [
        ([70, 3, 77], 77, None),
        ([64, 16, 16], 64, "relu2"),
        ([75, 75], 45, "swiglu"),
        ([150], 33, "geglu"),
        ([1, 1], 40, None),
    ],
)
def test_linear(kernels, sections, inputs, activation):
    weight, bias, x = exact(sum(sections), inputs) / 8, exact(sum(sections)), exact(ROWS, inputs)

    def pack(each):
        return each.matrix(weight, bias, activation)

    pair = adapted_matrices(kernels, pack, sections, inputs)
    check(kernels, lambda each, rows, matrix: each.linear(x[rows], matrix), pack(kernels), *pair)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_quantized_matrices_side_by_side(kernels, case):
    weights, x = [random_weight(70, 109, *case), exact(41, 109) / 8], whole_numbers(ROWS, 109)

    def pack(each):
        return each.side_by_side([each.matrix(weight) for weight in weights])

    pair = adapted_matrices(kernels, pack, [50, 30, 31], 109)
    check(kernels, lambda each, rows, matrix: each.linear(x[rows], matrix), pack(kernels), *pair, 1e-3)


def test_an_adapter_sees_the_norm_within_a_product(kernels):
    weight, x, norm = exact(70, 77) / 8, torch.randn(ROWS, 77), torch.randn(77)
    adapted, _ = adapted_matrices(kernels, lambda each: each.matrix(weight), [50, 20], 77)
    kernels.lora.select(random_slots())
    expected = kernels.linear(kernels.rms_norm(x, norm, 0.01), adapted)
    assert torch.equal(kernels.norm_linear(x, norm, 0.01, adapted), expected)


@pytest.mark.parametrize("tower", [False, True])
def test_linear_add(kernels, tower):
    weight, x, residual = exact(139, 300) / 16, exact(ROWS, 300), torch.randn(ROWS, 139)

    def product(each, rows, matrix):
        out = residual[rows].clone()
        if tower:
            each.vision.products.linear_add(out, x[rows], matrix)
        else:
            each.linear_add(out, x[rows], matrix, 0.3)
        return out

    pair = adapted_matrices(kernels, lambda each: each.matrix(weight), [139], 300)
    check(kernels, product, kernels.matrix(weight), *pair, 3e-3 * tower)


@pytest.mark.parametrize("fp32", [False, True])
def test_logits(kernels, fp32):
    weight, x = exact(21, 70) / 8, exact(ROWS, 70)

    def pack(each):
        return each.matrix(weight, fp32=fp32)

    pair = adapted_matrices(kernels, pack, [21], 70)
    check(kernels, lambda each, rows, matrix: each.logits(x[rows], matrix), pack(kernels), *pair)


@pytest.mark.parametrize("quantized", [False, True])
def test_embed(kernels, quantized):
    table = random_weight(131, 64, *CASES[0]) if quantized else exact(131, 37)
    tokens = torch.randint(131, (ROWS,), dtype=torch.int32)

    def product(each, rows, matrix):
        return each.embed(tokens[rows], matrix, 6.0)

    pair = adapted_matrices(kernels, lambda each: each.matrix(table), [131], 64 if quantized else 37)
    check(kernels, product, kernels.matrix(table), *pair)


def test_linear_by_head(kernels):
    weights, x = exact(5, 75, 37) / 8, exact(ROWS, 5 * 37)

    def adapt(each):
        return each.lora.adapt_heads(each.head_matrices(weights), SLOTS, MAX_RANK)

    def product(each, rows, matrices):
        return each.linear_by_head(x[rows], matrices)

    check(kernels, product, kernels.head_matrices(weights), *adapted_pair(kernels, adapt, [(75, 37)], 5))


@pytest.mark.parametrize(("activation", "sections"), [("swiglu", [35, 35]), ("relu2", [35])])
def test_experts_add(kernels, activation, sections):
    up, down, x = exact(5, sum(sections), 70) / 16, exact(5, 70, 35) / 8, exact(ROWS, 70)
    ids, weights = torch.rand(ROWS, 5).argsort()[:, :2].int(), torch.rand(ROWS, 2)

    def adapt(each):
        return each.lora.adapt_experts(each.experts(up, down, activation), sections, SLOTS, MAX_RANK)

    def product(each, rows, experts):
        out = torch.zeros_like(x[rows])
        each.experts_add(out, x[rows], experts, ids[rows], weights[rows], 0.9)
        return out

    pair = adapted_pair(kernels, adapt, [*((rows, 70) for rows in sections), (70, 35)], 5)
    check(kernels, product, kernels.experts(up, down, activation), *pair)


def test_a_recording_follows_the_slots_and_their_factors(kernels):
    plain, x, slots = kernels.matrix(exact(70, 40)), exact(3, 40), ints([1, 0, 1])
    matrix, outputs = kernels.lora.adapt(plain, [70], 2, 16), []

    def keep(count, width):
        outputs.append(torch.empty(count, width))
        return outputs[-1]

    kernels.lora.select(slots)
    replay = kernels.runtime.record(lambda: kernels.linear(x, matrix), keep)
    for slot, rank in ((1, 4), (2, 16), (2, 2), (2, 0)):
        kernels.lora.fill(matrix, slot, [random_factors(rank, 70, 40)])
        slots[1] = slot
        replay()
        assert torch.equal(outputs[0], kernels.linear(x, matrix))
        assert torch.equal(outputs[0][1], kernels.linear(x, plain)[1]) == (not rank)


def test_only_the_factors_that_slots_hold_now_take_memory(kernels):
    plain, factors = kernels.matrix(exact(64, 4096)), random_factors(64, 64, 4096)  # A takes 0.5 MiB
    before = psutil.Process().memory_info().rss
    matrices = [kernels.lora.adapt(plain, [64], 500, 512) for _ in range(4)]
    for _ in range(10):
        for matrix in matrices:
            kernels.lora.fill(matrix, 500, [factors])
    assert psutil.Process().memory_info().rss - before < 12 << 20


def test_what_would_reach_outside_the_factors_is_refused(kernels):
    lora, plain = kernels.lora, kernels.matrix(exact(70, 40))
    with pytest.raises(ValueError, match="do not divide"):
        lora.adapt(plain, [30, 30], 2, 8)
    matrix = lora.adapt(plain, [70], 2, 8)
    for slot, factors, cause in (
        (0, [None], "from 1 to 2"),
        (3, [None], "from 1 to 2"),
        (1, [None, None], "1 sections"),
        (1, [random_factors(9, 70, 40)], "at most 8"),
        (1, [random_factors(8, 69, 40)], "do not fit"),
        (1, [random_factors(8, 70, 39)], "do not fit"),
        (1, [random_factors(8, 70, 40, 2)], "do not fit"),
    ):
        with pytest.raises(ValueError, match=cause):
            lora.fill(matrix, slot, factors)
    for slots, cause in (([0, 3], "from 0 to 2"), ([-1, 0], "from 0 to 2"), ([1], "the input has 2")):
        lora.select(ints(slots))
        with pytest.raises(ValueError, match=cause):
            kernels.linear(exact(2, 40), matrix)
