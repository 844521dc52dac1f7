"""Each Triton kernel against the torch set in fp32, at sizes that fit no tile."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from cache_manager import CacheLayout, KVPool
from disagg.kernels.interface import AttentionSpec, DeltaSpec, RoutingSpec
from disagg.kernels.torch_set import TorchKernels
from disagg.kernels.triton import TritonKernels, attention
from disagg.runner.rows import Fields, Shape
from tests.disagg.kernels.batches import make_batch
from tests.disagg.kernels.weights import CASES, random_weight
from tests.gpu.comparing import MARKS, close, moved, rows
from transfer import blocks

pytestmark = MARKS

REFERENCE = TorchKernels(torch.float32)


@pytest.fixture
def kernels(device, dtype):
    return TritonKernels(dtype, device)


def call(kernels, name, *arguments):
    return getattr(kernels, name)(*(moved(each, kernels.device) for each in arguments))


def padded(batch, device, extra=2):
    """As the runner gives it to a graph."""
    count, sequences = len(batch.tokens), len(batch.lengths)
    fields = Fields()
    for s, (start, end) in enumerate(pairwise(batch.starts.tolist())):
        first, tokens = int(batch.lengths[s]) - end + start, batch.tokens[start:end].tolist()
        fields.add(s + 1, int(batch.slots[s]), first, tokens, answer=bool(batch.stepwise[s]))
    shape = Shape(batch.longest, count + extra, sequences + extra, count + extra, True)
    flat = shape.pack(fields)
    tables = torch.cat([torch.zeros_like(batch.page_table[:1]), batch.page_table])
    return shape.view(torch.from_numpy(flat).to(device), tables.to(device), drafts=True)


@pytest.mark.parametrize("count", [1, 37])
@pytest.mark.parametrize(
    ("activation", "outputs", "inputs", "biased"),
    [(None, 150, 77, True), ("swiglu", 150, 77, True), ("relu2", 6, 2100, False), ("swiglu", 2, 1, False)],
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


@pytest.mark.parametrize("case", CASES, ids=str)
def test_quantized_products_and_experts(kernels, dtype, case):
    weights = random_weight(70, 109, *case), torch.randn(70).to(dtype), "swiglu"
    matrix, x = kernels.side_by_side([kernels.matrix(*weights)] * 2), rows(19, 109, dtype)
    expected = REFERENCE.linear(x, REFERENCE.matrix(*weights)).repeat(1, 2)
    for count in (1, 19):
        close(kernels.linear(moved(x[:count], kernels.device), matrix), expected[:count], dtype)
    up, down = (
        [random_weight(*shape, *case[:3], False) for _ in range(3)] for shape in ((36, 109), (109, 18))
    )
    for count in (1, 19):
        chosen = torch.randint(3, (count, 2), dtype=torch.int32), torch.rand(count, 2)
        found, expected = torch.zeros(count, 109, device=kernels.device), torch.zeros(count, 109)
        REFERENCE.experts_add(expected, x[:count], REFERENCE.experts(up, down, "swiglu"), *chosen)
        here = [moved(each, kernels.device) for each in (x[:count], *chosen)]
        kernels.experts_add(found, here[0], kernels.experts(up, down, "swiglu"), *here[1:])
        close(found, expected, dtype)


def test_an_int8_table_and_e4m3_pages(kernels, dtype, device):
    table, tokens = random_weight(9, 50, "int8", 32, False, False), torch.tensor([8, 0], dtype=torch.int32)
    close(call(kernels, "embed", tokens, kernels.matrix(table)), table.values()[tokens], torch.float32)
    spec, batch = AttentionSpec(2, 1, 32, 4, 0.2, None), make_batch([(0, 7), (0, 1)], [[0, 1], [2, 2]])
    qkv, results = (rows(8, 128, dtype) * torch.logspace(-3, 3, 32).repeat(4)).to(dtype), []
    qkv[:, :96] = rows(8, 96, dtype)
    for each, own in ((REFERENCE, batch), (kernels, padded(batch, device, 0))):
        pool = KVPool(CacheLayout(1, 1, 32, 4, "float8_e4m3fn"), 3, device=each.device)
        pool.buffer.zero_()
        paged = spec, pool.layer(0), own
        results += (
            each.attention(each.rope_store(moved(qkv, each.device), *paged), *paged) / 100,
            pool.buffer.cpu(),
        )
    close(results[2], results[0], dtype)
    assert torch.equal(results[3], results[1])


@pytest.mark.parametrize(("count", "groups", "group"), [(1, 1, 1), (19, 3, 24), (2, 1, 2500)])
def test_norms_and_gates(kernels, dtype, count, groups, group):
    width = groups * group
    x, gate, weight = rows(count, width, dtype), rows(count, width, dtype), torch.randn(width)
    for name, *arguments in (
        ("rms_norm", x.float(), weight, 0.01),
        ("gated_norm", x, gate, weight, group, 0.01, False),
        ("gated_norm", x, gate, weight, group, 0.01, True),
    ):
        close(call(kernels, name, *arguments), getattr(REFERENCE, name)(*arguments), dtype)
    residual, terms = torch.ones(count, width, device=kernels.device), (x.float(), gate[:, :1].float())
    kernels.gated_add(residual, *(moved(term, kernels.device) for term in terms))
    close(residual, 1 + terms[0] * terms[1].sigmoid(), torch.float32)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size", "rotated", "extras", "spans"),
    [
        (6, 2, 24, 5, 12, True, [(0, 1), (70, 133), (199, 200), (0, 2)]),
        (1, 1, 64, 16, 64, False, [(0, 131)]),
        (2, 1, 40, 1, 0, False, [(700, 701), (63, 64), (64, 65)]),
        (4, 1, 256, 16, 64, True, [(30, 70), (4200, 4201)]),
    ],
)
def test_rope_and_attention(kernels, dtype, heads, kv_heads, dim, page_size, rotated, extras, spans):
    device, counts = kernels.device, [-(-end // page_size) for _, end in spans]
    tables = (torch.randperm(sum(counts)) + 1).split(counts)  # page 0 is where padding points
    layout = CacheLayout(2, kv_heads, dim, page_size, str(dtype).removeprefix("torch."))
    pool = KVPool(layout, sum(counts) + 1)
    pool.buffer.fill_(255)  # NaN
    for (start, _), pages in zip(spans, tables, strict=True):
        pool.insert(1, pages.tolist(), *torch.randn(2, start, kv_heads, dim))
    batch = make_batch(spans, pad_sequence(tables, batch_first=True).tolist())
    angles, count = torch.randn(4201, rotated // 2), len(batch.tokens)
    rotary = torch.stack([angles.cos(), angles.sin()], 1) if rotated else None
    norms = torch.randn(2, dim) if extras else (None, None)
    spec = AttentionSpec(heads, kv_heads, dim, page_size, 1.5 * dim**-0.5, rotary, *norms, 0.01)
    qkv = rows(count + 2, (heads + 2 * kv_heads) * dim, dtype)
    gate = rows(count + 2, heads * dim, dtype) if extras else None

    own = KVPool(layout, pool.num_pages, buffer=pool.buffer.to(device, copy=True))
    given = moved(spec, device), own.layer(1), padded(batch, device)
    q = kernels.rope_store(moved(qkv, device), *given)
    found = kernels.attention(q, *given, moved(gate, device))

    close(q[:count], REFERENCE.rope_store(qkv[:count], spec, pool.layer(1), batch), dtype)
    close(own.buffer.view(dtype), pool.buffer.view(dtype), dtype)
    cache, gate = own.layer(1).float().cpu(), gate[:count] if extras else None
    close(found[:count], REFERENCE.attention(q[:count].cpu(), spec, cache, batch, gate), dtype)


@pytest.mark.parametrize(
    ("experts", "spec"),
    [
        (6, RoutingSpec(2, "softmax", False)),
        (300, RoutingSpec(10, "softmax", True)),
        (12, RoutingSpec(3, "sigmoid", True, 2.5, torch.linspace(0.2, -0.9, 12), 4, 2)),
    ],
)
def test_routing_with_ties_and_with_padding(kernels, experts, spec):
    logits = torch.randn(5, experts)
    logits[0], logits[-1] = 0, torch.nan
    ids, weights = call(kernels, "route", logits, spec)
    expected = REFERENCE.route(logits[:-1], spec)
    assert ids[:-1].tolist() == expected[0].tolist()
    close(weights[:-1], expected[1], torch.float32)
    assert set(ids[-1].tolist()) <= set(range(experts))


@pytest.mark.parametrize(
    ("count", "experts", "activation"),
    [(1, 5, "swiglu"), (2, 16, "relu2"), (21, 5, "swiglu"), (150, 3, "relu2"), (150, 3, "swiglu")],
)
def test_experts(kernels, dtype, count, experts, activation):
    hidden, inner = 135, 70
    up = torch.randn(experts, inner * (1 + (activation == "swiglu")), hidden).to(dtype) * hidden**-0.5
    layer = up, torch.randn(experts, hidden, inner).to(dtype) * inner**-0.5, activation
    merit = torch.rand(count, experts).index_fill(1, torch.tensor(1), 0)  # nobody chooses expert 1
    x, (weights, ids) = rows(count, hidden, dtype), merit.topk(2)
    expected, found = torch.ones(count, hidden), torch.ones(count, hidden, device=kernels.device)
    REFERENCE.experts_add(expected, x, REFERENCE.experts(*layer), ids, weights, 0.7)
    x, ids, weights = (moved(each, kernels.device) for each in (x, ids.int(), weights))
    kernels.experts_add(found, x, kernels.experts(*layer), ids, weights, 0.7)
    close(found, expected, dtype)


def test_pages_and_slots_beyond_two_to_the_31_elements(device):
    kernels, dim, taps = TritonKernels(torch.float16, device), 16, torch.randn(2, 48).to(device)
    spec = AttentionSpec(1, 1, dim, 16, 0.25, None)
    delta = moved(DeltaSpec(1, 1, dim, dim, -torch.ones(1), torch.ones(1)), device)
    x = torch.randn(3, 3 * dim).half().to(device)
    memory = torch.empty(2**31 + 2**12, device=device)  # nearly all of it is never touched

    def run(index):
        def apart(dtype, *shape):
            strides = torch.empty(shape).stride()
            return memory.view(dtype).as_strided((3, *shape), (2**30 + 2**10, *strides))

        cache, state = apart(torch.float16, 1, 2, 16 * dim), apart(torch.float32, 1, dim, dim)
        window, results = apart(torch.float16, 1024)[:, None, 512:560], []
        for start, end in ((0, 2), (2, 3)):
            batch = padded(make_batch([(start, end)], [[index]], [index]), device, extra=0)
            q = kernels.rope_store(x[start:end], spec, cache, batch)
            results.append(kernels.attention(q, spec, cache, batch))
            y = kernels.causal_conv(x[start:end], taps, None, window, batch)
            results.append(kernels.gated_delta(y, y[:, :1], y[:, 1:2], delta, state, batch))
        return [
            each.clone() for each in (*results, cache[index, 0, :, : 3 * dim], window[index], state[index])
        ]

    for near, far in zip(run(1), run(2), strict=True):
        assert torch.equal(near, far)


def test_gathering_and_scattering_blocks(device):
    source = torch.randint(256, (20, 20_000), dtype=torch.uint8, device=device)
    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    sizes, moves = [16, 48, 16_384, 16_400, 20_000, 32, 160, 1600, 4096, 7], []
    for row, other, size in zip(range(0, 20, 2), torch.randperm(20).tolist(), sizes, strict=False):
        moves.append((source[row].data_ptr(), target[other].data_ptr(), size))
        expected[other, :size] = source[row, :size] if size % 16 == 0 else 0
    aligned, rest = blocks.suited(np.array(moves))
    assert rest.tolist() == [list(moves[-1])]
    blocks.copy_blocks(aligned, str(device))
    assert torch.equal(target, expected)
    assert not len(blocks.suited(aligned[:3])[0])


def test_adding_and_clearing_a_part_in_the_norm(kernels, dtype):
    x, part, weight = torch.randn(5, 70), torch.randn(5, 70).to(dtype), torch.randn(70)
    total, cleared = moved(x, kernels.device), moved(part, kernels.device)
    found = kernels.add_norm(total, cleared[None], cleared, moved(weight, kernels.device), 0.01)
    close(found, REFERENCE.rms_norm(x + part, weight, 0.01), dtype)
    assert (torch.equal(total.cpu(), x + part), cleared.any().item()) == (True, False)


def test_a_long_context_in_a_large_batch_gets_splits_in_proportion(kernels, dtype, monkeypatch):
    monkeypatch.setattr(attention, "_PROGRAMS", 24)
    merge, given = attention._merge.run, []
    monkeypatch.setattr(attention._merge, "run", lambda *a, **o: given.append(a[2]) or merge(*a, **o))
    lengths = [3] * 258 + [4000, 2]
    batch = make_batch([(end - 1, end) for end in lengths], [list(range(250))] * len(lengths))
    spec = AttentionSpec(1, 1, 16, 16, 0.25, None)
    q, cache = torch.randn(len(lengths), 16).to(dtype), torch.randn(250, 1, 2, 256).to(dtype)
    found = call(kernels, "attention", q, spec, cache, batch)
    close(found, REFERENCE.attention(q.float(), spec, cache.float(), batch), dtype)
    assert given[0][:, 1].tolist() == [1] * 258 + [16, 1]
