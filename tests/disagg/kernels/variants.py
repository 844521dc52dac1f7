"""Checks of the options that Gemma 4 and gpt-oss add to the kernels, for the native and the Triton tests.

Each check takes a kernel set, the dtype of its activations, and `close(found, expected)`.
"""

from dataclasses import replace
from itertools import pairwise

import torch

from disagg.kernels.interface import AttentionSpec, RoutingSpec
from disagg.kernels.torch_set import TorchKernels
from tests.disagg.kernels.batches import make_batch
from tests.disagg.kernels.weights import random_weight
from tests.gpu.comparing import call, moved, rows

REFERENCE = TorchKernels(torch.float32)
PAGE = 16
# Name: (tokens, query heads, KV heads, head_dim, options). Beyond 128 tokens, a row has two splits.
LAYERS = {
    "keys as values": (21, 4, 2, 24, {"inputs": "qk", "v_norm": True, "pairs_halves": True}),
    "heads of 512": (9, 4, 1, 512, {"v_norm": True, "pairs_halves": True}),
    "sinks": (131, 4, 2, 16, {"sinks": torch.tensor([-30.0, 3, 5, 200])}),
    "sinks in a window": (37, 3, 1, 64, {"sinks": torch.arange(3.0), "window": 19}),
}


def attention(kernels, dtype, close, name):
    """Checks a layer that stores K and V and one that only reads them, in a prompt and in an answer."""
    length, heads, kv_heads, dim, options = LAYERS[name]
    angles = torch.rand(length, dim // 8) * 7
    rotary, norms = torch.stack([angles.cos(), angles.sin()], dim=1), 0.5 + torch.rand(2, dim)
    spec = AttentionSpec(heads, kv_heads, dim, PAGE, dim**-0.5, rotary, *norms, 0.01, **options)
    reader = replace(spec, inputs="q", k_norm=None)
    qkv, q = 3 * rows(length, spec.input_heads * dim, dtype), rows(length, heads * dim, dtype)
    prompt, table = length - 2, [torch.randperm(10).tolist()]

    def run(kernels, dtype, edges):
        cache = torch.full(
            (10, kv_heads, 2, PAGE * dim), torch.nan, dtype=kernels.dtype, device=kernels.device
        )
        specs, results = [moved(each, kernels.device) for each in (spec, reader)], []
        for span in pairwise(edges):
            batch = make_batch([span], table, answers=[span[0] >= prompt], windows={19: table})
            given = cache, moved(batch, kernels.device)
            both = []
            for own, x in zip(specs, (qkv, q), strict=True):
                queries = kernels.rope_store(x[slice(*span)].to(kernels.device, dtype), own, *given)
                both.append(kernels.attention(queries, own, *given).cpu())
            results.append(torch.cat(both, dim=1))
        return torch.cat(results)

    found = run(kernels, dtype, [0, prompt, length])
    close(found, run(REFERENCE, torch.float32, [0, length]))
    assert torch.equal(run(kernels, dtype, [0, 5, prompt, prompt + 1, length]), found)


def experts_with_biases(kernels, dtype, close, quantized):
    """The biases are so large that gates and ups reach the activation's limits."""
    count, hidden, inner = 5, 96, 40
    if quantized:
        up, down = (
            [random_weight(*shape, "fp4", 32, False, False) for _ in range(count)]
            for shape in ((2 * inner, hidden), (hidden, inner))
        )
    else:
        up, down = (
            torch.randn(count, *shape).bfloat16() / 8 for shape in ((2 * inner, hidden), (hidden, inner))
        )
    biases = (6 * torch.randn(count, 2 * inner)).bfloat16(), torch.randn(count, hidden).bfloat16()
    layer = up, down, "clamped_swiglu", *biases
    x, (weights, ids) = rows(21, hidden, dtype), torch.rand(21, count).topk(2)
    expected, experts = torch.zeros(21, hidden), kernels.experts(*layer)
    REFERENCE.experts_add(expected, x, REFERENCE.experts(*layer), ids, weights)

    def run(own):
        total = torch.zeros_like(expected[own], device=kernels.device)
        given = [moved(each[own], kernels.device) for each in (x, ids.int(), weights)]
        kernels.experts_add(total, given[0], experts, *given[1:])
        return total

    close(found := run(slice(None)), expected)
    assert torch.equal(run(slice(7, 8)), found[7:8])


def scales_and_caps(kernels, dtype, close):
    """Checks the experts' own scales, a layer's scalar, and the pointwise kernels."""
    logits, spec = torch.randn(9, 6), RoutingSpec(3, "softmax", True, expert_scales=torch.arange(1.0, 7))
    ids, weights = call(kernels, "route", logits, spec)
    assert torch.equal(ids.cpu(), logits.topk(3).indices.int())
    close(weights, logits.topk(3).values.softmax(1) * (ids.cpu() + 1))

    x, residual, weight = torch.randn(9, 45), torch.randn(9, 45), torch.randn(45)
    found = moved(residual, kernels.device)
    kernels.norm_add(
        found, *(each.to(kernels.device) for each in (x, weight)), 0.01, found.new_full((1,), 0.3)
    )
    close(found, 0.3 * (residual + torch.nn.functional.rms_norm(x, [45], weight, 0.01)))

    gate, up = 3 * rows(19, 1100, dtype), rows(19, 1100, torch.float32)
    found = kernels.pointwise.geglu(moved(gate, kernels.device), moved(up, kernels.device))
    close(found, torch.nn.functional.gelu(gate.float(), approximate="tanh") * up)

    logits = 20 * torch.randn(3, 4099)
    logits[0, :2] = torch.tensor([1e30, -1e30])
    kernels.pointwise.soft_cap(found := moved(logits, kernels.device), 30)
    torch.testing.assert_close(found.cpu(), 30 * (logits / 30).tanh(), atol=1e-4, rtol=0)
