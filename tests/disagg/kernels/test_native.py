"""Each native kernel against plain torch, at sizes that fit no vector, tile, panel or block."""

import dataclasses
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from cache_manager import CacheLayout, KVPool
from disagg.kernels.interface import AttentionSpec, DeltaSpec, MambaSpec, RoutingSpec
from linear_attn import reference
from tests.disagg.kernels import native_sets
from tests.disagg.kernels.batches import make_batch
from tests.disagg.kernels.native_sets import CORES, REFERENCE, close, exact, rounding
from tests.disagg.kernels.weights import CASES, random_weight
from tests.linear_attn import cases
from tests.linear_attn.cases import ints


def activate(y, activation):
    if activation == "swiglu":
        gate, up = y.chunk(2, dim=-1)
        return F.silu(gate) * up
    if activation == "geglu":
        gate, up = y.chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * up
    return y.relu().square() if activation else y


def rms(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 0.01) * weight


@pytest.mark.parametrize("activation", [None, "swiglu", "geglu", "relu2"])
@pytest.mark.parametrize(("outputs", "inputs", "biased"), [(2, 1, True), (150, 77, True), (128, 64, False)])
def test_linear_at_every_tile_height(kernels, activation, outputs, inputs, biased):
    weight, bias, x = exact(outputs, inputs) / 8, exact(outputs) if biased else None, exact(411, inputs)
    matrix = kernels.matrix(weight, bias, activation)
    whole = kernels.linear(x, matrix)
    close(whole, activate(F.linear(x, weight, bias), activation))
    kernels.use_cores(CORES[:1])
    for count in range(26):
        assert torch.equal(kernels.linear(x[7 : 7 + count], matrix), whole[7 : 7 + count])


def whole_numbers(rows, columns):
    """Rounding them to int8 changes nothing, in whatever order they are taken."""
    x = torch.randint(-126, 127, (rows, columns)) * (torch.rand(rows, columns) < 0.2)
    return torch.where(x == 0, torch.randint(2, x.shape) * 254 - 127, x).float() / 128


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize(
    ("outputs", "inputs", "activation"), [(150, 109, "swiglu"), (38, 64, "geglu"), (70, 192, None)]
)
def test_quantized_products_at_every_tile_height(kernels, case, outputs, inputs, activation):
    weight, bias, x = random_weight(outputs, inputs, *case), exact(outputs), whole_numbers(211, inputs)
    x[0] = 127 / 128
    matrix = kernels.matrix(weight, bias, activation)
    whole = kernels.linear(x, matrix)
    close(whole, activate(F.linear(x, weight.values(), bias), activation), 1e-3)
    kernels.use_cores(CORES[:1])
    for count in range(15):
        assert torch.equal(kernels.linear(x[7 : 7 + count], matrix), whole[7 : 7 + count])


def test_quantized_experts_tables_and_matrices_side_by_side(kernels):
    x, ids = whole_numbers(9, 64), torch.randint(3, (9, 1), dtype=torch.int32)
    up, down = (
        [random_weight(40, 64, "int4", 32, True, False) for _ in range(3)],
        torch.eye(64, 40).expand(3, -1, -1),
    )
    kernels.experts_add(
        found := torch.zeros(9, 64), x, kernels.experts(up, down, "relu2"), ids, torch.ones(9, 1)
    )
    expected = torch.stack(
        [activate(up[expert].values() @ row, "relu2") for expert, row in zip(ids, x, strict=True)]
    )
    close(found[:, :40], expected, 2e-2)

    table, plain = random_weight(131, 64, "int8", 32, False, False), exact(5, 64)
    close(kernels.embed(ints([130, 0, 77]), kernels.matrix(table)), table.values()[[130, 0, 77]], 1e-6)
    both = kernels.side_by_side([kernels.matrix(table), kernels.matrix(plain)])
    close(kernels.linear(x, both), x @ torch.cat([table.values(), plain]).T, 1e-3)


def test_linear_add_with_deep_weights_leaves_its_neighbours(kernels):
    weight, x, wide = exact(139, 4099) / 64, exact(61, 4099), torch.randn(61, 150)
    expected = wide.clone()
    expected[:, 4:143] += 0.3 * F.linear(x, weight)
    kernels.linear_add(wide[:, 4:143], x, kernels.matrix(weight.half()), 0.3)
    close(wide, expected)


def test_embed_reads_the_packed_matrix(kernels):
    table, tokens = exact(131, 37), ints([130, *range(0, 131, 3)])
    assert torch.equal(kernels.embed(tokens, kernels.matrix(table)), table[tokens])
    assert torch.equal(kernels.embed(tokens, kernels.matrix(table), 37**0.5), table[tokens] * 37**0.5)


def test_geglu_far_from_zero(kernels):
    gate = torch.tensor([-(2.0**60), -100, -6, -3, -0.5, 0, 0.5, 3, 6, 100, 2.0**60])
    x = torch.stack([gate, torch.ones(11)], dim=1)
    found = kernels.linear(x, kernels.matrix(torch.eye(2), None, "geglu"))
    close(found[:, 0], F.gelu(gate, approximate="tanh"), 1e-6)


@pytest.mark.parametrize(("heads", "outputs", "inputs"), [(1, 2, 1), (5, 75, 37), (3, 128, 512)])
def test_linear_by_head_at_every_tile_height(kernels, heads, outputs, inputs):
    weights, x = exact(heads, inputs, outputs).mT / 8, exact(211, heads * inputs)
    matrices = kernels.head_matrices(weights)
    whole = kernels.linear_by_head(x, matrices)
    close(whole, REFERENCE.linear_by_head(x, REFERENCE.head_matrices(weights)))
    kernels.use_cores(CORES[:1])
    for count in range(14):
        assert torch.equal(kernels.linear_by_head(x[7 : 7 + count], matrices), whole[7 : 7 + count])


def test_logits_of_an_fp32_matrix_lose_no_bit_of_it(kernels):
    weight = torch.randn(21, 70)
    assert torch.equal(kernels.logits(torch.eye(70), kernels.matrix(weight, fp32=True)), weight.T)


def test_norm_add_adds_to_the_residual_what_was_summed_into_zeros(kernels):
    residual, x, weight = torch.randn(35, 111), exact(35, 111), torch.randn(111)
    part, expected = kernels.zeros_like(residual), residual.clone()
    assert torch.equal(part, torch.zeros(35, 111))
    kernels.norm_add(residual, part.add_(x), weight, 0.01)
    assert torch.equal(part, x)
    REFERENCE.norm_add(expected, x, weight, 0.01)
    close(residual, expected, 1e-5)


@pytest.mark.parametrize("case", [None, *CASES], ids=str)
def test_a_norm_within_a_product_has_the_bits_of_a_separate_one(kernels, case):
    weight = random_weight(150, 109, *case) if case else exact(150, 109) / 8
    matrix, x, norm = (
        kernels.matrix(weight, None, "swiglu"),
        torch.randn(211, 120)[:, 3:112],
        torch.randn(109),
    )
    expected = kernels.linear(kernels.rms_norm(x, norm, 0.01), matrix)
    for count in (0, 1, 3, 14, 211):
        assert torch.equal(kernels.norm_linear(x[:count], norm, 0.01, matrix), expected[:count])


def test_take_rows(kernels):
    x, indices = torch.randn(50, 45)[:, 3:40], torch.randint(50, (70,), dtype=torch.int32)
    assert torch.equal(kernels.take_rows(x, indices), x[indices])


def test_norms_and_gates(kernels):
    x, gate, weight = exact(35, 111), exact(35, 111) * 40, torch.randn(111)
    close(kernels.rms_norm(x, weight, 0.01), rms(x, weight))

    def grouped(y):
        return rms(y.view(35, 3, 37), weight.view(3, 37)).flatten(1)

    close(kernels.gated_norm(x, gate, weight, 37, 0.01, gate_first=True), grouped(x * F.silu(gate)))
    close(kernels.gated_norm(x, gate, weight, 37, 0.01, gate_first=False), grouped(x) * F.silu(gate))
    close(kernels.gated_norm(x, gate, weight, 37, 0.01, False, sigmoid=True), grouped(x) * gate.sigmoid())
    expected = x + gate * x[:, :1].sigmoid()
    kernels.gated_add(x, gate, x[:, :1].clone())
    close(x, expected)


class Attention:
    """Three sequences of `length` tokens, on scattered pages of a pool full of NaN."""

    def __init__(self, kernels, heads, kv_heads, dim, page_size, rotated, dtype="bfloat16", length=300):
        self.kernels, self.length = kernels, length
        angles = torch.rand(length, rotated // 2) * 7
        rotary = torch.stack([angles.cos(), angles.sin()], dim=1) if rotated else None
        norms = torch.rand(2, dim) + 0.5 if rotated < dim else (None, None)
        self.spec = AttentionSpec(heads, kv_heads, dim, page_size, dim**-0.5, rotary, *norms, eps=0.01)
        pages = -(-length // page_size)
        self.tables = torch.randperm(3 * pages).view(3, pages).tolist()
        self.pool = KVPool(CacheLayout(2, kv_heads, dim, page_size, dtype, packed=True), 3 * pages)
        self.pool.buffer.fill_(0xFF)
        self.qkv = exact(3, length, (heads + 2 * kv_heads) * dim)
        self.gate = exact(3, length, heads * dim) if rotated < dim else None

    def run(self, spans):
        def rows(x):
            return None if x is None else torch.cat([x[s, slice(*span)] for s, span in enumerate(spans)])

        paged = self.spec, self.pool.layer(1), make_batch(spans, self.tables[: len(spans)])
        out = self.kernels.attention(self.kernels.rope_store(rows(self.qkv), *paged), *paged, rows(self.gate))
        return out.split([end - start for start, end in spans])

    def check(self, s, found):
        spec, length = self.spec, len(found)
        heads = self.qkv[s, :length].view(length, -1, spec.head_dim)
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], dim=1)
        if spec.q_norm is not None:
            q, k = rms(q, spec.q_norm), rms(k, spec.k_norm)
        if spec.rotary is not None:
            cos, sin = spec.rotary[:length, :, None].unbind(1)
            half = cos.shape[-1]
            parts = (x.tensor_split([half, 2 * half], dim=-1) for x in (q, k))
            q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1) for a, b, rest in parts)
        keys, values = (x.float() for x in self.pool.gather(1, self.tables[s], length))
        close(keys, k, torch.finfo(self.pool.dtype).eps / 2)
        assert torch.equal(values, v.to(self.pool.dtype).float())
        by_head = (x.transpose(0, 1)[None] for x in (q, keys, values))
        out = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=True)
        out = out[0].transpose(0, 1).flatten(1)
        gate = 1 if self.gate is None else self.gate[s, :length].sigmoid()
        close(found, out * gate, rounding(self.kernels))


@pytest.mark.parametrize(
    "shape",  # heads, KV heads, head size, page size, rotated dimensions
    [(6, 2, 64, 16, 64), (1, 1, 80, 32, 20), (14, 2, 22, 6, 22), (2, 2, 32, 2, 0), (13, 1, 2, 512, 2)],
)
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_attention_whole_and_in_pieces(kernels, shape, dtype):
    layer = Attention(kernels, *shape, dtype)
    whole = layer.run([(0, 300), (0, 1), (0, 33)])
    for s, found in enumerate(whole):
        layer.check(s, found)
    assert layer.pool.layer(0).isnan().all()

    layer.pool.buffer.fill_(0xFF)
    kernels.use_cores(CORES[:1])
    edges = [0, 1, 2, 5, 10, 16, 17, 24, 33, 43, 54, 66, 255, 256, 257, 261, 299, 300]
    assert torch.equal(torch.cat([layer.run([span])[0] for span in pairwise(edges)]), whole[0])


def test_every_e4m3_number_comes_back_from_a_page_and_larger_ones_saturate(kernels):
    numbers = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    layer = Attention(kernels, 1, 1, 256, 2, 256, "float8_e4m3fn", length=1)
    layer.qkv[0, 0, 512:] = torch.where(numbers.isnan(), 1e4 * numbers.roll(1), numbers)
    assert torch.equal(layer.run([(0, 1)])[0][0], torch.where(numbers.isnan(), numbers.roll(1), numbers))


def test_recurrent_layers_split_their_inputs_as_specified(kernels):
    batch = make_batch([(4, 9), (0, 2)], slots=[3, 1])
    where = {"starts": batch.starts, "slots": batch.slots, "fresh": batch.fresh}

    t, fixed, state = cases.causal_conv(7)
    expected = reference.causal_conv(**t, **fixed, **where, state=state.clone())
    close(kernels.causal_conv(t["x"], fixed["taps"], fixed["bias"], state, batch), expected)

    t, fixed, state = cases.gated_delta(7, key_heads=2, heads=4, key_dim=24, value_dim=20)
    expected = reference.gated_delta(**t, **fixed, **where, state=state.clone()).flatten(1)
    qkv = torch.cat([t[name].flatten(1) for name in "qkv"], dim=1)
    close(kernels.gated_delta(qkv, t["a"], t["b"], DeltaSpec(2, 4, 24, 20, **fixed), state, batch), expected)

    t, fixed, state = cases.mamba2(7, groups=2, heads=6, state_dim=19, head_dim=10)
    expected = reference.mamba2(**t, **fixed, **where, state=state.clone()).flatten(1)
    xbc = torch.cat([t[name].flatten(1) for name in "xbc"], dim=1)
    close(kernels.mamba2(xbc, t["dt"], MambaSpec(6, 2, 10, 19, **fixed), state, batch), expected)


@pytest.mark.parametrize(
    "spec",
    [
        RoutingSpec(3, "softmax", normalize=False),
        RoutingSpec(4, "softmax", normalize=True, scale=2.5),
        RoutingSpec(5, "sigmoid", normalize=True, bias=torch.linspace(0.3, 0, 21), groups=7, top_groups=2),
    ],
)
def test_route(kernels, spec):
    logits = torch.randn(19, 21)
    scores = logits.softmax(-1) if spec.score == "softmax" else logits.sigmoid()
    merits = (scores + (0 if spec.bias is None else spec.bias)).view(19, spec.groups, -1)
    ranks = merits.topk(2).values.sum(-1).argsort(descending=True).argsort()
    chosen = merits.masked_fill(ranks[..., None] >= spec.top_groups, -1).flatten(1).topk(spec.top_k).indices
    expected = scores.gather(1, chosen)
    ids, weights = kernels.route(logits, spec)
    assert ids.tolist() == chosen.tolist()
    close(weights, (expected / expected.sum(-1, keepdim=True) if spec.normalize else expected) * spec.scale)


@pytest.mark.parametrize("logit", [0.0, torch.nan])
def test_route_gives_ties_to_the_lower_index(kernels, logit):
    ids, _ = kernels.route(torch.full((1, 8), logit), RoutingSpec(3, "softmax", normalize=True))
    assert ids.tolist() == [[0, 1, 2]]


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "relu2"])
def test_experts_alone_and_batched(kernels, activation):
    up, x = exact(6, 70, 45) / 8, exact(50, 45)
    down = exact(6, 45, 70 if activation == "relu2" else 35) / 16
    ids, weights = torch.randint(1, 6, (50, 3), dtype=torch.int32), torch.rand(50, 3)
    inner = activate(torch.einsum("tkoh,th->tko", up[ids], x), activation)
    expected = 1 + 0.5 * torch.einsum("tkhi,tki,tk->th", down[ids], inner, weights)

    experts, together, alone = kernels.experts(up, down, activation), torch.ones(50, 45), torch.ones(50, 45)
    kernels.experts_add(together, x, experts, ids, weights, 0.5)
    close(together, expected, rounding(kernels))
    for t in range(50):
        row = slice(t, t + 1)
        kernels.experts_add(alone[row], x[row], experts, ids[row], weights[row], 0.5)
    assert torch.equal(alone, together)


def test_refuses_tensors_that_do_not_fit():
    kernels = native_sets.load(native_sets.SETS[0])
    matrix, x = kernels.matrix(torch.ones(8, 4)), torch.ones(2, 4)
    experts = kernels.experts(torch.ones(3, 2, 4), torch.ones(3, 4, 2), "relu2")
    for message, call in [
        ("x must be", lambda: kernels.linear(x[:, :3], matrix)),
        ("x must be", lambda: kernels.linear(x.bfloat16(), matrix)),
        ("x must be", lambda: kernels.linear(torch.ones(4, 2).T, matrix)),
        ("x must be", lambda: kernels.linear(x.to("meta"), matrix)),
        ("residual must be", lambda: kernels.linear_add(torch.ones(1, 8), x, matrix)),
        ("weight must be", lambda: kernels.rms_norm(x, torch.ones(3), 0)),
        ("weight must be", lambda: kernels.norm_linear(x, torch.ones(3), 0, matrix)),
        ("indices must be", lambda: kernels.take_rows(x, ints([2]))),
        ("residual must be", lambda: kernels.norm_add(torch.ones(2, 8)[:, :4], x, torch.ones(4), 0)),
        ("heads' weights must be", lambda: kernels.head_matrices(x)),
        ("x must be", lambda: kernels.linear_by_head(x, kernels.head_matrices(torch.ones(3, 2, 2)))),
        ("tokens must be", lambda: kernels.embed(ints([8]), matrix)),
        ("tokens must be", lambda: kernels.embed(ints([-1]), matrix)),
        ("bias", lambda: kernels.matrix(x, torch.ones(3))),
        ("do not divide", lambda: kernels.gated_norm(x, x, torch.ones(4), 3, 0, gate_first=True)),
        ("cannot choose", lambda: kernels.route(x, RoutingSpec(3, "sigmoid", normalize=True, groups=2))),
        ("do not match", lambda: kernels.experts(torch.ones(3, 2, 4), torch.ones(3, 4, 2), "swiglu")),
        ("expert ids", lambda: kernels.experts_add(x, x, experts, ints([[0], [3]]), torch.ones(2, 1))),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_refuses_batches_that_leave_the_cache():
    kernels = native_sets.load(native_sets.SETS[0])
    layer = Attention(kernels, 2, 1, 8, 4, rotated=8, length=8)
    good, cache = make_batch([(0, 2)], [[0, 1]]), layer.pool.layer(0)
    for message, spec, batch in [
        ("outside the cache", layer.spec, make_batch([(0, 2)], [[6]])),
        ("outside the cache", layer.spec, make_batch([(0, 2)], [[-1]])),
        ("do not fit", layer.spec, make_batch([(3, 5)], [[0]])),
        ("do not fit", layer.spec, make_batch([(7, 9)], [[0, 1, 2]])),
        ("do not follow", layer.spec, dataclasses.replace(good, positions=ints([0, 99]))),
        ("do not follow", layer.spec, dataclasses.replace(good, sequences=ints([0, 1]))),
        ("K and V must be", dataclasses.replace(layer.spec, page_size=8), good),
        ("even", dataclasses.replace(layer.spec, page_size=3), good),
    ]:
        with pytest.raises(ValueError, match=message):
            kernels.rope_store(layer.qkv[0, :2], spec, cache, batch)
