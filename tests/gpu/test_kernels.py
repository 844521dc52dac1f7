"""Each Triton kernel against the torch set in fp32, at sizes that fit no tile."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from cache_manager import CacheLayout, KVPool
from disagg.kernels.interface import AttentionSpec, DeltaSpec, RoutingSpec
from disagg.kernels.torch_set import TorchKernels
from disagg.kernels.triton import TritonKernels, attention
from tests.disagg.kernels.batches import make_batch
from tests.disagg.kernels.weights import random_weight
from tests.gpu.comparing import MARKS, call, close, moved, padded, rows
from transfer import blocks

pytestmark = MARKS

REFERENCE = TorchKernels(torch.float32)


def test_an_int8_table_and_e4m3_pages(kernels, dtype, device):
    table, tokens = random_weight(9, 50, "int8", 32, False, False), torch.tensor([8, 0], dtype=torch.int32)
    close(call(kernels, "embed", tokens, kernels.matrix(table)), table.values()[tokens], torch.float32)
    close(call(kernels, "embed", tokens, kernels.matrix(table), 7), 7 * table.values()[tokens], torch.float32)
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
        ("rms_norm", x, weight, 0.01),
        ("gated_norm", x, gate, weight, group, 0.01, False),
        ("gated_norm", x, gate, weight, group, 0.01, True),
    ):
        close(call(kernels, name, *arguments), getattr(REFERENCE, name)(*arguments), dtype)
    gated = kernels.gated_norm(
        *(moved(each, kernels.device) for each in (x, gate, weight)), group, 0.01, False, sigmoid=True
    )
    close(gated, REFERENCE.gated_norm(x, gate, weight, group, 0.01, False, sigmoid=True), dtype)
    residual, terms = torch.ones(count, width, device=kernels.device), (x.float(), gate[:, :1].float())
    kernels.gated_add(residual, *(moved(term, kernels.device) for term in terms))
    close(residual, 1 + terms[0] * terms[1].sigmoid(), torch.float32)


def test_adding_a_norm_to_the_residual_without_rounding(device):
    kernels, x, weight = TritonKernels(torch.bfloat16, device), torch.randn(19, 70), torch.randn(70)
    found, expected = kernels.zeros_like(torch.ones_like(x, device=device)), torch.zeros_like(x)
    for _ in range(2):
        kernels.norm_add(found, moved(x, device), moved(weight, device), 0.01)
        REFERENCE.norm_add(expected, x, weight, 0.01)
    close(found, expected, torch.float32)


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


def attend(kernels, spec, cache, q, spans, answers):
    """Each span's rows, which all read the same pages. `q` has a row for each position."""
    batch = make_batch(spans, [list(range(len(cache)))] * len(spans), answers=answers)
    found = kernels.attention(
        moved(q[batch.positions], kernels.device), spec, cache, padded(batch, kernels.device, 0)
    )
    return found.cpu().split([end - start for start, end in spans])


@pytest.mark.parametrize(("heads", "edge"), [(3, 256), (16, 128), (4, 8192)])
def test_an_answers_row_has_the_same_bits_alone_and_among_drafts(kernels, dtype, monkeypatch, heads, edge):
    """The rows cross the edge of a split, or that at which splits grow, and the edges of tiles and slabs."""
    monkeypatch.setattr(attention, "_SLAB", 6)
    spec, span = AttentionSpec(heads, 1, 16, 16, 0.25, None), (edge - 3, edge + 2)
    q, cache = torch.randn(edge + 2, heads * 16).to(dtype), torch.randn(edge // 16 + 1, 1, 2, 256).to(dtype)
    given = kernels, spec, cache.to(kernels.device), q
    _, _, together = attend(*given, [(5, 6), (0, 3), span], [1, 0, 1])
    for position in (edge - 3, edge - 1, edge):
        (alone,) = attend(*given, [(position, position + 1)], [1])
        assert torch.equal(alone[0], together[position - span[0]])
    batch = make_batch([span], [list(range(len(cache)))])
    close(together, REFERENCE.attention(q[batch.positions].float(), spec, cache.float(), batch), dtype)


def test_a_prompts_row_has_the_same_bits_in_any_chunk(kernels, dtype):
    spec = AttentionSpec(3, 1, 16, 16, 0.25, None)
    given = (
        kernels,
        spec,
        torch.randn(10, 1, 2, 256).to(kernels.device, dtype),
        torch.randn(150, 48).to(dtype),
    )
    (whole,) = attend(*given, [(0, 150)], [0])
    chunks = attend(*given, [(0, 1), (1, 70), (70, 149), (149, 150)], [0] * 4)
    assert torch.equal(torch.cat(chunks), whole)


def test_a_context_is_split_by_its_own_length_and_drafts_share_its_splits(kernels, dtype, monkeypatch):
    plan, lists = attention._plan.run, []
    monkeypatch.setattr(attention._plan, "run", lambda *a, **o: lists.append(a[0]) or plan(*a, **o))
    spec, spans = AttentionSpec(4, 1, 16, 16, 0.25, None), [(2, 3)] * 40 + [(1000, 1004), (0, 9)]
    cache, q = torch.randn(63, 1, 2, 256).to(kernels.device, dtype), torch.randn(1004, 64).to(dtype)
    attend(kernels, spec, cache, q, spans, [1] * 41 + [0])
    count, *items = lists[0].tolist()
    assert [divmod(item, 64) for item in items[:count]] == [(row, 0) for row in range(40)] + [
        (40, split) for split in range(8)
    ]
