"""The tower of Idefics3 and SmolVLM: SigLIP, and a projection of each square of patches."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from disagg.checkpoint.vision import Vision
from disagg.models.loader import Loader
from disagg.models.towers import layers
from disagg.models.towers.layers import AttentionBlock, LayerNorm, MLPBlock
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

    return Tower(
        Cutter(load, vision, patch, merge), embed, [*_blocks(own, vision)], project, hidden=load.hidden
    )


def _blocks(load: Loader, vision: Vision) -> Iterator[Layer]:
    sizes = vision["hidden_size"], vision["layer_norm_eps"]
    for index in range(vision["num_hidden_layers"]):
        layer, qkv = load / f"encoder.layers.{index}", ["q_proj", "k_proj", "v_proj"]
        yield AttentionBlock(
            layer / "self_attn", vision, LayerNorm(layer / "layer_norm1", *sizes), qkv, "out_proj"
        )
        yield MLPBlock(layer / "mlp", vision, LayerNorm(layer / "layer_norm2", *sizes), "fc1", "fc2")
