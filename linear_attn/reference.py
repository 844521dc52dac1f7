"""The definitions of the recurrent layers, in plain torch, one token at a time.

A batch is flat: sequence s has rows `starts[s]` to `starts[s + 1]`, and its state is `state[slots[s]]`,
which is updated in place. Where `fresh[s]` is set, the slot's old contents are ignored, even NaN. A sequence
with no rows changes nothing. Where `trial[s]` is set, as when drafts are verified, the results are computed
and the slot stays as it was. Inputs have any float dtype; the arithmetic and the results are fp32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from linear_attn.inputs import delta_inputs, mamba_inputs, sequences

__all__ = ["causal_conv", "gated_conv", "gated_delta", "mamba2"]


def causal_conv(
    *,
    x: Tensor,  # [T, channels]
    taps: Tensor,  # [width, channels]: taps[0] multiplies the oldest input
    bias: Tensor | None,  # [channels]
    state: Tensor,  # [slots, width - 1, channels]: the last inputs
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    """Returns the SiLU of a depthwise causal convolution of x.

    x is first rounded to the state's dtype, so the result does not depend on how a sequence is chunked.
    """
    return F.silu(_convolve(x, taps, bias, state, starts, slots, fresh, trial))


def gated_conv(
    *,
    x: Tensor,  # [T, channels]
    in_gate: Tensor,  # [T, channels]
    out_gate: Tensor,  # [T, channels]
    taps: Tensor,  # [width, channels]
    bias: Tensor | None,  # [channels]
    state: Tensor,  # [slots, width - 1, channels]: the last values of in_gate * x
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    """Returns `out_gate` times a depthwise causal convolution of in_gate * x, with no activation, as in LFM2.

    The product in_gate * x is first rounded to the state's dtype.
    """
    return out_gate.float() * _convolve(
        in_gate.float() * x.float(), taps, bias, state, starts, slots, fresh, trial
    )


def _convolve(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    state: Tensor,
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None,
) -> Tensor:
    """Returns the depthwise causal convolution of x, with no activation, and updates `state`."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for rows, slot, is_fresh, writes in sequences(starts, slots, fresh, trial):
        past = torch.zeros_like(state[slot]) if is_fresh else state[slot]
        for t in range(rows.start, rows.stop):
            window = torch.cat([past, x[t, None].to(state.dtype)])
            out[t] = (window.float() * taps).sum(0) + (0 if bias is None else bias)
            past = window[1:]
        if writes:
            state[slot] = past
    return out


def gated_delta(
    *,
    q: Tensor,  # [T, key_heads, key_dim]; each key head serves adjacent value heads
    k: Tensor,  # [T, key_heads, key_dim]
    v: Tensor,  # [T, value_heads, value_dim]
    a: Tensor,  # [T, value_heads]: the log of the decay is rate * softplus(a + dt_bias)
    b: Tensor,  # [T, value_heads]: the writing strength is sigmoid(b)
    rate: Tensor,  # [value_heads], negative
    dt_bias: Tensor,  # [value_heads]
    state: Tensor,  # fp32 [slots, value_heads, key_dim, value_dim]
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    """Returns the outputs of the gated delta rule, [T, value_heads, value_dim].

    Keys and queries are L2-normalized, and queries are then divided by sqrt(key_dim).

    If `a` is [T, value_heads, key_dim] and `dt_bias` is [value_heads, key_dim], each channel of the keys, and
    so each row of a head's state, has a decay of its own. That is Kimi Delta Attention.
    """
    q, k, v, log_decay, strength = delta_inputs(q, k, v, a, b, rate, dt_bias)
    out = torch.zeros_like(v)
    for rows, slot, is_fresh, writes in sequences(starts, slots, fresh, trial):
        memory = torch.zeros_like(state[slot]) if is_fresh else state[slot]
        for t in range(rows.start, rows.stop):
            memory = memory * log_decay[t].reshape(len(memory), -1, 1).exp()
            error = v[t] - torch.einsum("hk,hkv->hv", k[t], memory)
            memory = memory + torch.einsum("h,hk,hv->hkv", strength[t], k[t], error)
            out[t] = torch.einsum("hk,hkv->hv", q[t], memory)
        if writes:
            state[slot] = memory
    return out


def mamba2(
    *,
    x: Tensor,  # [T, heads, head_dim]
    b: Tensor,  # [T, groups, state_dim]; each group serves adjacent heads
    c: Tensor,  # [T, groups, state_dim]
    dt: Tensor,  # [T, heads]: the time step is softplus(dt + dt_bias), clamped to dt_limit
    rate: Tensor,  # [heads], negative: the log of the decay is rate * the time step
    dt_bias: Tensor,  # [heads]
    skip: Tensor,  # [heads]: skip * x is added to the output
    dt_limit: tuple[float, float],
    state: Tensor,  # fp32 [slots, heads, state_dim, head_dim]
    starts: Tensor,
    slots: Tensor,
    fresh: Tensor,
    trial: Tensor | None = None,
) -> Tensor:
    """Returns the outputs of Mamba-2's selective scan, [T, heads, head_dim]."""
    q, k, v, log_decay = mamba_inputs(x, b, c, dt, rate, dt_bias, dt_limit)
    out = x.float() * skip[:, None]
    for rows, slot, is_fresh, writes in sequences(starts, slots, fresh, trial):
        memory = torch.zeros_like(state[slot]) if is_fresh else state[slot]
        for t in range(rows.start, rows.stop):
            memory = memory * log_decay[t, :, None, None].exp() + torch.einsum("hk,hv->hkv", k[t], v[t])
            out[t] += torch.einsum("hk,hkv->hv", q[t], memory)
        if writes:
            state[slot] = memory
    return out
