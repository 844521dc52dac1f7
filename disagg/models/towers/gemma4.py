"""The tower of Gemma 4: layers like its text model's, with RoPE on two axes, and a mean of each square.

The small models clip each projection's inputs and outputs to bounds that the checkpoint stores.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import torch
from torch import Tensor

from disagg.checkpoint.vision import Vision
from disagg.kernels.vision import PatchAttentionSpec
from disagg.models.loader import Loader
from disagg.models.towers import layers
from disagg.models.towers.patches import Cutter, Grid
from disagg.models.towers.tower import Encoding, Layer, Tower

# A layer between two norms. It takes an activation and the patches' rotary table, and returns fp32.
_Inner = Callable[[Tensor, Tensor], Tensor]


def build(load: Loader, vision: Vision) -> Tower:
    kernels, own = load.kernels, load / "model.vision_tower"
    width, patch, merge = vision["hidden_size"], vision["patch_size"], vision["pooling_kernel_size"]
    side = vision["position_embedding_size"]
    projection = layers.matrix(own, "patch_embedder.input_proj", width, 3 * patch**2, bias=False)
    positions = layers.position_table(own, "patch_embedder.position_embedding_table", 2, side, width)
    standard = [
        own.fp32_param(own.read(name, width)) for name in ("std_bias", "std_scale") if vision["standardize"]
    ]
    to_text = text_projection(load / "model.embed_vision", vision, width)

    def embed(patches: Tensor, grid: Grid) -> Tensor:
        rows, columns = grid.places()
        residual = kernels.embed(columns, positions).add_(kernels.embed(rows + side, positions))
        kernels.linear_add(residual, kernels.pointwise.as_activation(patches.mul_(2).sub_(1)), projection)
        return residual

    def project(residual: Tensor) -> Tensor:
        # torch's own sum may change its order with the number of threads.
        pooled = reduce(torch.add, residual.view(-1, merge**2, width).unbind(1)) * (width**0.5 / merge**2)
        return to_text((pooled - standard[0]) * standard[1] if standard else pooled)

    cutter = Cutter(load, vision, patch, merge, max_patches=side)
    rotary = partial(Grid.rotary, head_dim=vision["head_dim"], base=vision["rope_theta"], columns_first=True)
    return Tower(cutter, embed, [*_blocks(own, vision)], project, hidden=load.hidden, rotary=rotary)


def text_projection(load: Loader, vision: Vision, width: int) -> Callable[[Tensor], Tensor]:
    """Returns the end of both of Gemma 4's towers: an RMSNorm without weights, and a projection."""
    kernels, ones = load.kernels, load.fp32_param(torch.ones(width))
    projection = layers.matrix(load, "embedding_projection", load.hidden, width, bias=False)
    return lambda x: kernels.logits(kernels.rms_norm(x, ones, vision["rms_norm_eps"]), projection)


def _blocks(load: Loader, vision: Vision) -> Iterator[Layer]:
    kernels, eps = load.kernels, vision["rms_norm_eps"]

    def block(inner: _Inner, before: Tensor, after: Tensor, image: Encoding) -> None:
        assert image.rotary is not None
        kernels.norm_add(
            image.state, inner(kernels.rms_norm(image.state, before, eps), image.rotary), after, eps
        )

    for index in range(vision["num_hidden_layers"]):
        layer = load / f"encoder.layers.{index}"
        names = "input", "post_attention", "pre_feedforward", "post_feedforward"
        norms = [layer.norm(f"{name}_layernorm", vision["hidden_size"]) for name in names]
        yield partial(block, _attention(layer / "self_attn", vision), norms[0], norms[1])
        yield partial(block, _mlp(layer / "mlp", vision), norms[2], norms[3])


def _attention(load: Loader, vision: Vision) -> _Inner:
    kernels, width, dim = load.kernels, vision["hidden_size"], vision["head_dim"]
    heads, kv_heads = vision["num_attention_heads"], vision["num_key_value_heads"]
    norms = torch.stack(
        [load.norm("q_norm", dim), load.norm("k_norm", dim), load.fp32_param(torch.ones(dim))]
    )
    spec = PatchAttentionSpec(heads, kv_heads, dim, 1.0, dim // 4, norms, vision["rms_norm_eps"])
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    inputs = [_Clipped(load / f"{name}_proj", vision, count * dim, width) for name, count in counts.items()]
    output = _Clipped(load / "o_proj", vision, width, heads * dim)

    def attend(x: Tensor, rotary: Tensor) -> Tensor:
        qkv = torch.cat([each(x) for each in inputs], dim=1)
        kernels.vision.rotate(qkv, spec, rotary)
        return output(kernels.vision.attention(qkv, spec), fp32=True)

    return attend


def _mlp(load: Loader, vision: Vision) -> _Inner:
    width, inner = vision["hidden_size"], vision["intermediate_size"]
    gate, up = (_Clipped(load / name, vision, inner, width) for name in ("gate_proj", "up_proj"))
    down, geglu = _Clipped(load / "down_proj", vision, width, inner), load.kernels.pointwise.geglu
    return lambda x, _: down(geglu(gate(x), up(x, fp32=True)), fp32=True)


class _Clipped:
    """A projection without a bias, whose inputs and outputs are clipped if the config says so."""

    def __init__(self, load: Loader, vision: Vision, outputs: int, inputs: int) -> None:
        self._products = load.kernels.vision.products
        self._matrix = layers.matrix(load, "linear", outputs, inputs, bias=False)
        names = (
            ("input_min", "input_max", "output_min", "output_max") if vision["use_clipped_linears"] else ()
        )
        self._bounds = [load.read(name).item() for name in names]

    def __call__(self, x: Tensor, *, fp32: bool = False) -> Tensor:
        multiply = self._products.logits if fp32 else self._products.linear
        if not self._bounds:
            return multiply(x, self._matrix)
        input_min, input_max, output_min, output_max = self._bounds
        return multiply(x.clamp(input_min, input_max), self._matrix).clamp_(output_min, output_max)
