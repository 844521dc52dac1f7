"""A model's outline: its matrices, cache and attention, found by building the model without any weights."""

from collections import Counter
from dataclasses import dataclass

import torch

from cache_manager import CacheLayout
from disagg.checkpoint.config import Config
from disagg.checkpoint.tables import Tables
from disagg.kernels.interface import AttentionSpec, LatentSpec
from disagg.kernels.torch_set import TorchKernels
from disagg.models.families import family_module
from disagg.models.layers.indexed import IndexedAttention
from disagg.models.loader import Formats, Loader
from disagg.models.matrices import MatrixSpec
from disagg.models.parallel.collectives import Collectives
from disagg.models.sparse_work import SparseWork
from disagg.models.weights import NoWeights


@dataclass(frozen=True)
class Outline:
    """What a model's memory and arithmetic follow from. Only `layout` is one rank's, and the rest whole.

    Norms, biases and convolutions are left out, since they add well under a thousandth of the weights.
    """

    matrices: tuple[MatrixSpec, ...]
    layout: CacheLayout
    blocks: int  # the number of residual blocks
    # By window, where 0 stands for none: the multiplications for one query and one key, over those layers.
    pair_products: dict[int, int]
    sparse: SparseWork | None = None  # the sparse attention layers, which `pair_products` leaves out

    @property
    def weights(self) -> int:
        """The number of elements in all matrices."""
        return sum(matrix.elements for matrix in self.matrices)

    @property
    def token_products(self) -> int:
        """The multiplications with weights that each token takes before the head."""
        return sum(each.chosen * each.outputs * each.inputs for each in self.matrices if not each.is_table)

    @property
    def head_products(self) -> int:
        """The multiplications that one row of logits takes."""
        return sum(matrix.elements for matrix in self.matrices if matrix.head)

    def attention_products(self, start: int, end: int) -> int:
        """Returns attention's multiplications for a sequence's tokens from position `start` to `end`."""
        dense = sum(each * _pairs(window, start, end) for window, each in self.pair_products.items())
        return dense + (self.sparse.attention_products(start, end) if self.sparse else 0)

    def chunk_bytes(self, start: int, end: int) -> float:
        """Returns the bytes of a rank's pages that one step reads for the tokens from `start` to `end`."""
        dense = sum(
            nbytes * (min(end, end - start + window - 1) if window else end)
            for window, nbytes in self._token_bytes.items()
        )
        return dense + (self.sparse.chunk_bytes(start, end) if self.sparse else 0)

    def decode_bytes(self, start: int, end: int) -> float:
        """Returns the bytes of a rank's pages that are read if each of those tokens has a step of its own."""
        dense = sum(nbytes * _pairs(window, start, end) for window, nbytes in self._token_bytes.items())
        return dense + (self.sparse.decode_bytes(start, end) if self.sparse else 0)

    @property
    def _token_bytes(self) -> dict[int, float]:
        """By window, the bytes that a rank caches for a token, apart from those of sparse layers."""
        page, _, *of_windows = self.layout.block_bytes
        sizes = zip((0, *self.layout.groups.windows), (page, *of_windows), strict=True)
        found = {window: nbytes / self.layout.page_size for window, nbytes in sizes}
        found[0] -= self.sparse.cached_bytes if self.sparse else 0
        return found


def outline(
    config: Config,
    *,
    dtype: torch.dtype = torch.bfloat16,
    page_size: int = 16,
    tp: int = 1,
    whole_experts: bool = False,
    fp8_pages: bool = False,
    predicts: bool = False,
    tables: Tables | None = None,
) -> Outline:
    """Returns the outline of the model that `config` describes. Raises if that model cannot be built.

    With `predicts`, the model has its multi-token-prediction layer. `tables` says which tables the checkpoint
    stores; by default the config decides.
    """
    kernels, formats = TorchKernels(dtype), Formats(fp8_pages=fp8_pages)
    ranks = Collectives(0, tp, whole_experts=whole_experts)
    # A length of 0 leaves the rotary tables empty.
    load = Loader(config, NoWeights(tables), kernels, ranks, page_size, 0, formats)
    load.keep = lambda name, pack: None
    family = family_module(config)
    model = family.build(load)
    blocks = model.stack.blocks + (family.prediction_layer(load, model).stack.blocks if predicts else [])
    products = Counter[int]()
    layers = [layer for block in blocks for layer in block.cached]
    indexed = [layer for layer in layers if isinstance(layer, IndexedAttention)]
    for spec in (getattr(layer, "spec", None) for layer in layers if layer not in indexed):
        # Each head multiplies the query with a key, and the score with a value.
        if isinstance(spec, AttentionSpec):
            products[spec.window] += tp * spec.heads * 2 * spec.head_dim
        elif isinstance(spec, LatentSpec):
            products[0] += tp * spec.heads * (spec.rank + spec.rotary_dim + spec.rank)
    layout = load.parts.layout()[0]
    sparse = SparseWork.of(indexed, layout, tp) if indexed else None
    return Outline(tuple(load.matrices.values()), layout, len(blocks), dict(products), sparse)


def _pairs(window: int, start: int, end: int) -> int:
    """Returns how many keys the queries from position `start` to `end` attend to, in all."""

    def up_to(tokens: int) -> int:
        growing = min(tokens, window or tokens)  # these first queries attend to every token so far
        return growing * (growing + 1) // 2 + (tokens - growing) * window

    return up_to(end) - up_to(start)
