"""The table of cosines and sines for rotary position embeddings, with the config's scaling."""

import math

import numpy as np
import torch
from torch import Tensor

from disagg.checkpoint.config import Config
from disagg.errors import DisaggError


def rotary_table(config: Config, head_dim: int, positions: int, base: float | None = None) -> Tensor:
    """Returns the cosines and sines, as fp32 [positions, 2, rotary_dim / 2].

    With a `base`, the table is plain RoPE with that base, whatever the config's base and scaling are. A
    position's row does not depend on the table's length. Proportional RoPE has the first frequencies of a
    whole head, where other partial RoPE spreads all frequencies over the dimensions that it rotates.
    """
    dim = int(head_dim * (1 if base else config.number("partial_rotary_factor", 1)))
    kind = "default" if base else config.get("rope_type")
    if kind == "proportional":
        dim -= dim % 2
    if dim % 2 or not dim:
        raise DisaggError(f"config.json: head_dim and partial_rotary_factor give {dim} rotary dimensions")
    theta = base or config.number("rope_theta")
    spread = head_dim if kind == "proportional" else dim
    inv_freq = 1 / theta ** (torch.arange(0, dim, 2).float() / spread)  # radians per position
    attention_factor = 1.0
    if kind != "default":
        factor = config.number("factor", 1)
        kept = torch.zeros_like(inv_freq)  # how much of each frequency is not divided by `factor`
        trained = config.size("original_max_position_embeddings", config.size("max_position_embeddings"))
        if kind == "llama3":
            low, high = config.number("low_freq_factor"), config.number("high_freq_factor")
            kept = ((trained * inv_freq / math.tau - low) / (high - low)).clamp(0, 1)
        elif kind == "yarn":
            kept = _yarn_ramp(config, dim, theta, trained)
            attention_factor = config.number("attention_factor", _yarn_attention_factor(config))
        inv_freq = inv_freq * kept + inv_freq / factor * (1 - kept)
    # Angles are fp32 products, as in training. numpy's cos and sin, unlike torch's, give the same bits on any
    # number of threads.
    angles = np.outer(np.arange(positions, dtype=np.float32), inv_freq.numpy())
    return torch.from_numpy(np.stack([np.cos(angles), np.sin(angles)], axis=1)).mul_(attention_factor)


def score_factor(config: Config) -> float:
    """Returns the factor by which YaRN's `mscale_all_dim` multiplies whole attention scores, in MLA."""
    if config.get("rope_type") == "default" or not config.get("mscale_all_dim"):
        return 1.0
    return _magnitude(config, config.number("mscale_all_dim")) ** 2


def _yarn_attention_factor(config: Config) -> float:
    """Returns YaRN's factor on the cosines and sines, for a config that does not state it."""
    if not (config.get("mscale") and config.get("mscale_all_dim")):
        return _magnitude(config, 1)
    return _magnitude(config, config.number("mscale")) / _magnitude(config, config.number("mscale_all_dim"))


def _magnitude(config: Config, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(config.number("factor"), 1))


def _yarn_ramp(config: Config, dim: int, theta: float, trained: int) -> Tensor:
    """Returns the share of each frequency that YaRN leaves unscaled: 1 for fast ones, and 0 for slow ones."""

    def pair_with(rotations: float) -> float:
        """Returns the index of the pair of dimensions that makes `rotations` over the trained context."""
        return dim / 2 * math.log(trained / (rotations * math.tau), theta)

    first, last = pair_with(config.number("beta_fast", 32)), pair_with(config.number("beta_slow", 1))
    if config.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return 1 - ((torch.arange(dim // 2) - first) / (last - first or 0.001)).clamp(0, 1)
