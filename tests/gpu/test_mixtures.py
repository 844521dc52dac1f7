"""The Triton kernels of expert parallelism, and of MiniMax-M2's norms over all heads."""

from dataclasses import replace

import pytest
import torch

from disagg.kernels.interface import ELSEWHERE, RoutingSpec
from tests.disagg.kernels.native_sets import REFERENCE
from tests.gpu.comparing import MARKS, call, close, moved, rows

pytestmark = MARKS


def test_a_rank_adds_only_its_own_experts_with_the_same_bits_in_any_batch(kernels, dtype, monkeypatch):
    spec, logits, x = (
        RoutingSpec(3, "softmax", True, held=range(4, 8)),
        torch.randn(20, 12),
        rows(20, 70, dtype),
    )
    logits[0, 4:8], logits[1, 5], logits[1, 0] = -9, 9, 9  # none of the first row's choices is held
    up, down = torch.randn(12, 48, 70).to(dtype) / 8, torch.randn(12, 70, 24).to(dtype) / 4
    all_ids, all_weights = REFERENCE.route(logits, replace(spec, held=None))
    held, expected = (all_ids >= 4) & (all_ids < 8), torch.zeros(20, 70)
    REFERENCE.experts_add(expected, x, REFERENCE.experts(up, down, "swiglu"), all_ids, all_weights * held)

    ids, weights = call(kernels, "route", logits, spec)
    assert ids.tolist() == torch.where(held, all_ids - 4, ELSEWHERE).tolist()
    experts, x = kernels.experts(up[4:8], down[4:8], "swiglu"), moved(x, kernels.device)
    together, alone = torch.zeros(2, 20, 70, device=kernels.device)
    # Rows that no expert writes must not count, whatever they hold.
    monkeypatch.setattr(torch.Tensor, "new_empty", _poisoned(torch.Tensor.new_empty))
    kernels.experts_add(together, x, experts, ids, weights)
    for row in (slice(0, 1), slice(1, 2)):
        kernels.experts_add(alone[row], x[row], experts, ids[row], weights[row])
    close(together, expected, dtype)
    assert torch.equal(alone[:2], together[:2])


def _poisoned(new_empty):
    def poisoned(*arguments, **options):
        tensor = new_empty(*arguments, **options)
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    return poisoned


@pytest.mark.parametrize("ranks", [1, 3])
def test_norms_over_all_ranks_heads(kernels, dtype, ranks):
    widths, norm, weight = (1100, 72), kernels.joint_norm, torch.randn(1172)
    parts = [rows(4, 1244, dtype) * (1 + rank) for rank in range(ranks)]
    q, k, v = (
        torch.stack(each, 1).float() for each in zip(*(p.split([*widths, 72], 1) for p in parts), strict=True)
    )
    q, k = (each[:, 0] * (each.square().mean((1, 2))[:, None] + 0.1).rsqrt() for each in (q, k))

    def normalized(chosen):
        own = [moved(part[chosen], kernels.device) for part in parts]
        squares = torch.stack([norm.mean_squares(part, widths) for part in own])
        norm.normalize(own[0], widths, squares, weight.to(kernels.device), 0.1)
        return own[0]

    together = normalized(slice(4))
    close(together, torch.cat([torch.cat([q, k], 1) * weight, v[:, 0]], 1), dtype)
    assert torch.equal(normalized(slice(3, 4)), together[3:])
