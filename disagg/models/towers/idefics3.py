"""The tower of Idefics3 and SmolVLM: SigLIP, and a projection of each square of patches."""

import numpy as np
from torch import Tensor

from disagg.checkpoint.vision import Vision
from disagg.models.loader import Loader
from disagg.models.towers import layers
from disagg.models.towers.layers import LayerNorm
from disagg.models.towers.patches import Cutter, Grid
from disagg.models.towers.tower import Layer, Tower


def build(load: Loader, vision: Vision) -> Tower:
    kernels, own = load.kernels, load / "model.vision_model"
    width, patch, merge = vision["hidden_size"], vision["patch_size"], vision["scale_factor"]
    side, merged = vision["image_size"] // patch, width * merge**2
    projection = layers.patch_projection(own, "embeddings.patch_embedding", width, patch, patch)
    positions = layers.position_table(own, "embeddings.position_embedding.weight", side * side, width)
    norm = LayerNorm(own / "post_layernorm", width, vision["layer_norm_eps"])
    connector = layers.matrix(
        load, "model.connector.modality_projection.proj", load.hidden, merged, bias=False
    )

    def embed(patches: Tensor, grid: Grid) -> Tensor:
        # An image of another size than the trained one takes the position in which each patch begins.
        nearest = (np.arange(count, dtype=np.int32) * side // count for count in (grid.rows, grid.columns))
        rows, columns = grid.spread(*nearest)
        residual = kernels.embed(rows * side + columns, positions)
        kernels.linear_add(residual, kernels.pointwise.as_activation(patches), projection)
        return residual

    def project(residual: Tensor) -> Tensor:
        return kernels.logits(norm(residual).view(-1, merged), connector)

    stack = [_layer(own / f"encoder.layers.{index}", vision) for index in range(vision["num_hidden_layers"])]
    return Tower(load, Cutter(load, vision, patch, merge), embed, stack, project)


def _layer(load: Loader, vision: Vision) -> Layer:
    return layers.biased_layer(
        load,
        vision,
        vision["layer_norm_eps"],
        norms=["layer_norm1", "layer_norm2"],
        qkv=[f"self_attn.{name}_proj" for name in "qkv"],
        output="self_attn.out_proj",
        mlp=["mlp.fc1", "mlp.fc2"],
    )
