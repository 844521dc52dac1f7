"""Attention layers of vision towers, for the tests of the native and the Triton kernels."""

import torch

from disagg.kernels.vision import PatchAttentionSpec


def layer(name):
    """Returns a layer with the heads' width of a published tower, or with a width that fills no vector."""
    return {
        "qwen": PatchAttentionSpec(2, 2, 72, 72**-0.5, 36),
        "gemma": PatchAttentionSpec(4, 2, 64, 0.2, 16, 1 + 0.3 * torch.randn(3, 64), 1e-2),
        "narrow": PatchAttentionSpec(3, 1, 6, 1.0, 3),
    }[name]


LAYERS = ["qwen", "gemma", "narrow"]


def rotary(count, spec):
    angles = 6 * torch.rand(count, spec.head_dim // 2)
    return torch.stack([angles.cos(), angles.sin()], 1)
