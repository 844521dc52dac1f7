"""The tower of Gemma 4's unified models, which has no layers: each token is a projection of its pixels."""

from torch import Tensor

from disagg.checkpoint.vision import Vision
from disagg.models.loader import Loader
from disagg.models.towers import layers
from disagg.models.towers.gemma4 import text_projection
from disagg.models.towers.layers import LayerNorm
from disagg.models.towers.patches import Cutter, Grid
from disagg.models.towers.tower import Tower

_EPS = 1e-5


def build(load: Loader, vision: Vision) -> Tower:
    kernels, own, end = load.kernels, load / "model.vision_embedder", load / "model.embed_vision"
    if "pos_embedding" not in own:  # transformers' names, not the publisher's
        own, end = end, end / "multimodal_embedder"
    width, patch = vision["mm_embed_dim"], vision["patch_size"] * vision["pooling_kernel_size"]
    before = LayerNorm(own / "patch_ln1", 3 * patch**2, _EPS)
    projection = layers.matrix(own, "patch_dense", width, 3 * patch**2)
    after, last = (LayerNorm(own / name, width, _EPS) for name in ("patch_ln2", "pos_norm"))
    positions = layers.position_table(own, "pos_embedding", vision["mm_posemb_size"], 2, width)

    def embed(patches: Tensor, grid: Grid) -> Tensor:
        rows, columns = grid.places()
        x = after(kernels.logits(before(patches), projection), fp32=True)
        x += kernels.embed(2 * columns, positions).add_(kernels.embed(2 * rows + 1, positions))
        return last(x, fp32=True)

    cutter = Cutter(load, vision, patch, 1, max_patches=vision["mm_posemb_size"])
    return Tower(load, cutter, embed, [], text_projection(end, vision, width))
