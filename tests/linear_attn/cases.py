"""Random arguments for each layer, with awkward sizes."""

from itertools import accumulate

import torch

SLOTS = 6


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def sequences(lengths, slots, fresh):
    return {"starts": ints(accumulate(lengths, initial=0)), "slots": ints(slots), "fresh": ints(fresh)}


def causal_conv(tokens, channels=83, width=4, dtype=torch.bfloat16, bias=True):
    per_token = {"x": torch.randn(tokens, channels + 5)[:, 5:]}
    fixed = {"taps": torch.randn(width, channels), "bias": torch.randn(channels) if bias else None}
    return per_token, fixed, torch.randn(SLOTS, width - 1, channels).to(dtype)


def gated_conv(tokens, **sizes):
    per_token, fixed, state = causal_conv(tokens, **sizes)
    channels = state.shape[2]
    gates = {"in_gate": torch.randn(tokens, channels), "out_gate": torch.randn(tokens, channels + 2)[:, 2:]}
    return per_token | gates, fixed, state


def gated_delta(tokens, key_heads=2, heads=4, key_dim=24, value_dim=83, by_channel=False):
    decays = (heads, key_dim) if by_channel else (heads,)
    per_token = {
        "q": torch.randn(tokens, key_heads, key_dim),
        "k": torch.randn(tokens, key_heads + 1, key_dim)[:, 1:],
        "v": torch.randn(tokens, heads, value_dim),
        "a": torch.randn(tokens, *decays) * 3,
        "b": torch.randn(tokens, heads + 3)[:, 3:],
    }
    fixed = {"rate": -torch.logspace(-3, 0.5, heads), "dt_bias": torch.randn(decays)}
    return per_token, fixed, torch.randn(SLOTS, heads, key_dim, value_dim)


def strong_decays(tokens):
    """Returns a delta rule whose channels hardly decay, but now and then lose everything."""
    per_token, fixed, state = gated_delta(tokens, key_heads=1, heads=1, value_dim=8, by_channel=True)
    per_token["a"] = torch.where(torch.rand(per_token["a"].shape) < 0.1, 3e4, per_token["a"] - 9)
    return per_token, fixed | {"rate": torch.tensor([-16.0])}, state


def mamba2(tokens, groups=2, heads=6, state_dim=19, head_dim=70):
    per_token = {
        "x": torch.randn(tokens, heads, head_dim),
        "b": torch.randn(tokens, groups, state_dim) / state_dim,
        "c": torch.randn(tokens, groups + 1, state_dim)[:, 1:],
        "dt": torch.randn(tokens, heads) * 3,
    }
    fixed = {
        "rate": -torch.logspace(-3, 0.5, heads),
        "dt_bias": torch.randn(heads),
        "skip": torch.randn(heads),
        "dt_limit": (0.05, 2.0),
    }
    return per_token, fixed, torch.randn(SLOTS, heads, state_dim, head_dim)
