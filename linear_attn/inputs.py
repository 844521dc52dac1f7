"""The per-token preparation of inputs that `reference` and `chunked` share."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

L2_EPS = 1e-6


def sequences(
    starts: Tensor, slots: Tensor, fresh: Tensor, trial: Tensor | None
) -> Iterator[tuple[slice, int, bool, bool]]:
    """Yields, for each sequence that has rows: its rows, its slot, `fresh`, and whether to write the slot."""
    edges, trials = starts.tolist(), [0] * len(slots) if trial is None else trial.tolist()
    each = zip(edges[:-1], edges[1:], slots.tolist(), fresh.tolist(), trials, strict=True)
    for start, end, slot, is_fresh, is_trial in each:
        if end > start:
            yield slice(start, end), slot, bool(is_fresh), not is_trial


def delta_inputs(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, rate: Tensor, dt_bias: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the delta rule's query, key, value, log decay and writing strength, in fp32 per value head.

    The log decay has the shape of `a`.
    """

    def unit(x: Tensor) -> Tensor:
        x = x.float()
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS)
        return x.repeat_interleave(v.shape[1] // x.shape[1], dim=1)

    log_decay = (rate[:, None] if a.ndim == 3 else rate) * F.softplus(a.float() + dt_bias)
    return unit(q) * q.shape[-1] ** -0.5, unit(k), v.float(), log_decay, b.float().sigmoid()


def mamba_inputs(
    x: Tensor, b: Tensor, c: Tensor, dt: Tensor, rate: Tensor, dt_bias: Tensor, dt_limit: tuple[float, float]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns Mamba-2's query (C), key (B), value (x times the time step) and log decay, in fp32 per head."""
    step = F.softplus(dt.float() + dt_bias).clamp(*dt_limit)
    q, k = (t.float().repeat_interleave(x.shape[1] // t.shape[1], dim=1) for t in (c, b))
    return q, k, x.float() * step[..., None], rate * step
