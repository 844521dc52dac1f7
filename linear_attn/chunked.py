"""The layers of `reference` as matrix products over chunks of tokens, in plain torch on any device."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from linear_attn.inputs import delta_inputs, mamba_inputs, sequences

__all__ = ["causal_conv", "gated_conv", "gated_delta", "mamba2"]

CHUNK = 64
_CHANNEL_CHUNK = 16  # with a decay for each channel, a chunk's memory grows by a factor of key_dim

# A layer takes the states [S, ...] and the inputs [S, length, ...] of S equally long sequences, and returns
# their outputs and new states.
_Layer = Callable[..., tuple[Tensor, Tensor]]


def _apply(
    layer: _Layer,
    inputs: list[Tensor],
    state: Tensor,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None,
) -> Tensor:
    """Runs `layer` on a flat batch, updates `state`, and returns the outputs.

    Sequences of one length run together, so that all decode tokens share one call.
    """
    by_length = defaultdict(list)
    for rows, slot, is_fresh, writes in sequences(starts, slots, fresh, trial):
        by_length[rows.stop - rows.start, writes].append((rows.start, slot, is_fresh))
    out = torch.zeros_like(inputs[0], dtype=torch.float32)
    for (length, writes), members in by_length.items():
        first, slot_ids, _ = torch.tensor(members, device=state.device).T
        index = first[:, None] + torch.arange(length, device=state.device)
        before = state[slot_ids]
        before[[i for i, (_, _, is_fresh) in enumerate(members) if is_fresh]] = 0
        out[index], after = layer(before, *(x[index] for x in inputs))
        if writes:
            state[slot_ids] = after
    return out


def _chunk(
    memory: Tensor, v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, strength: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Computes one chunk of decayed linear attention, and returns its outputs and the new `memory`.

    It applies the delta rule if `strength` is given. `memory` is the recurrent state, [S, heads, key_dim,
    value_dim], and the other arguments are [S, heads, tokens, ...].
    """
    total = log_decay.cumsum(-1)[..., None]
    since_start = total.exp()
    between = (total - total.mT).tril().exp().tril()  # the decay from token j (column) to token i (row)
    if strength is not None:
        # Each token writes its error, which depends on all earlier tokens' writes. Together the writes solve
        # a triangular system.
        v = strength[..., None] * (v - (k * since_start) @ memory)
        if v.shape[2] > 1:
            overlap = strength[..., None] * (k @ k.mT) * between
            v = torch.linalg.solve_triangular(overlap, v, upper=False, unitriangular=True)
    out = (q * since_start) @ memory + ((q @ k.mT) * between) @ v
    return out, torch.addcmul((k.mT * between[:, :, -1:]) @ v, memory, since_start[:, :, -1:])


def _channel_chunk(
    memory: Tensor, v: Tensor, q: Tensor, k: Tensor, log_decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """Computes `_chunk` for the delta rule with a decay for each channel: `log_decay` has the shape of k.

    The decay between two tokens is summed over just the tokens between them. A quotient of two decays since
    the chunk's start would overflow where decays are strong.
    """
    later = torch.ones(k.shape[2], k.shape[2], dtype=torch.bool, device=k.device).tril(-1)[:, :, None]
    # At [i, j], token j's key as it has decayed by token i.
    decayed = torch.where(later, log_decay[:, :, :, None], 0).cumsum(2).exp() * k[:, :, None]
    scores, overlap = (torch.einsum("shic,shijc->shij", x, decayed).tril() for x in (q, k))
    since_start = log_decay.cumsum(2).exp()
    v = strength[..., None] * (v - (k * since_start) @ memory)
    v = torch.linalg.solve_triangular(strength[..., None] * overlap, v, upper=False, unitriangular=True)
    out = (q * since_start) @ memory + scores @ v
    return out, torch.addcmul(decayed[:, :, -1].mT @ v, memory, since_start[:, :, -1, :, None])


def _scan(
    memory: Tensor, *inputs: Tensor, chunk: _Layer = _chunk, size: int = CHUNK
) -> tuple[Tensor, Tensor]:
    outputs = []
    for pieces in zip(*(x.transpose(1, 2).split(size, dim=2) for x in inputs), strict=True):
        out, memory = chunk(memory, *pieces)
        outputs.append(out)
    return torch.cat(outputs, dim=2).transpose(1, 2), memory


def _convolve(taps: Tensor, bias: Tensor | None, past: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the depthwise causal convolution of `new`, with no activation, and the next `past` inputs."""
    length = new.shape[1]
    inputs = torch.cat([past, new], dim=1)
    total = inputs[:, :length] * taps[0] + (0 if bias is None else bias)
    for i in range(1, len(taps)):
        total.addcmul_(inputs[:, i : i + length], taps[i])
    return total.float(), inputs[:, length:]


def causal_conv(
    *,
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    state: Tensor,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    rounded = x.to(state.dtype)
    return F.silu(_apply(partial(_convolve, taps, bias), [rounded], state, starts, slots, fresh, trial))


def gated_conv(
    *,
    x: Tensor,
    in_gate: Tensor,
    out_gate: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    state: Tensor,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    gated = (in_gate.float() * x.float()).to(state.dtype)
    total = _apply(partial(_convolve, taps, bias), [gated], state, starts, slots, fresh, trial)
    return out_gate.float() * total


def gated_delta(
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    rate: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    q, k, v, log_decay, strength = delta_inputs(q, k, v, a, b, rate, dt_bias)
    scan = partial(_scan, chunk=_channel_chunk, size=_CHANNEL_CHUNK) if a.ndim == 3 else _scan
    return _apply(scan, [v, q, k, log_decay, strength], state, starts, slots, fresh, trial)


def mamba2(
    *,
    x: Tensor,
    b: Tensor,
    c: Tensor,
    dt: Tensor,
    rate: Tensor,
    dt_bias: Tensor,
    skip: Tensor,
    dt_limit: tuple[float, float],
    state: Tensor,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    q, k, v, log_decay = mamba_inputs(x, b, c, dt, rate, dt_bias, dt_limit)
    return _apply(_scan, [v, q, k, log_decay], state, starts, slots, fresh, trial).addcmul_(x, skip[:, None])
