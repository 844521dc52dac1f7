"""A model's outline: its matrices, cache and attention, found by building the model without any weights."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import torch

from cache_manager import CacheLayout, PartSpec
from disagg.checkpoint.config import Config
from disagg.checkpoint.tables import Tables
from disagg.kernels.torch_set import TorchKernels
from disagg.models.families import family_module
from disagg.models.loader import Formats, Loader
from disagg.models.matrices import MatrixSpec
from disagg.models.parallel.collectives import Collectives
from disagg.models.reads import Attends, Pattern, Read
from disagg.models.weights import NoWeights


@dataclass(frozen=True)
class Outline:
    """What a model's memory and arithmetic follow from. `layout` and `reads` are one rank's.

    Multiplications are summed over the ranks, so what every rank computes counts once for each.
    Norms, biases and convolutions are left out, since they add well under a thousandth of the weights.
    """

    matrices: tuple[MatrixSpec, ...]
    layout: CacheLayout
    blocks: int  # the number of residual blocks
    reads: tuple[Read, ...]  # of all attention layers
    ranks: int = 1

    @property
    def weights(self) -> int:
        """The number of elements in all matrices, the vision tower's included."""
        return sum(matrix.elements for matrix in self.matrices)

    @property
    def token_products(self) -> int:
        """The multiplications with weights that each token takes before the head."""
        body = (each for each in self.matrices if not each.is_table and not each.tower)
        return sum(each.copies(self.ranks) * each.chosen * each.outputs * each.inputs for each in body)

    @property
    def head_products(self) -> int:
        """The multiplications that one row of logits takes."""
        return sum(matrix.elements for matrix in self.matrices if matrix.head)

    def attention_products(self, start: int, end: int) -> int:
        """Returns attention's multiplications for a sequence's tokens from position `start` to `end`."""
        return self.ranks * sum(
            each.pairs(start, end) * products for each, products in self._products.items()
        )

    def chunk_bytes(self, start: int, end: int) -> float:
        """Returns the bytes of a rank's pages that one step reads for the tokens from `start` to `end`."""
        return sum(each.entries(start, end) * nbytes for each, nbytes in self._entry_bytes.items())

    def decode_bytes(self, start: int, end: int) -> float:
        """Returns the bytes of a rank's pages that are read if each of those tokens has a step of its own."""
        return sum(each.pairs(start, end) * nbytes for each, nbytes in self._entry_bytes.items())

    @cached_property
    def _products(self) -> Counter[Pattern]:
        """By pattern, a rank's multiplications for one query and one entry, over all layers."""
        found = Counter[Pattern]()
        for read in self.reads:
            found[read.pattern] += read.products
        return found

    @cached_property
    def _entry_bytes(self) -> Counter[Pattern]:
        """By pattern, the bytes of a rank's entries for one token or group, over all layers."""
        found = Counter[Pattern]()
        for part, pattern, _ in self.reads:
            heads, tensors, dim = part.shape
            in_page = self.layout.part_bytes(PartSpec(1, heads, dim, tensors, dtype=part.dtype))
            found[pattern] += in_page // self.layout.page_size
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
    layout = load.parts.layout()[0]
    reads = [
        read
        for block in blocks
        for layer in block.cached
        if isinstance(layer, Attends)
        for read in layer.reads
    ]
    return Outline(tuple(load.matrices.values()), layout, len(blocks), tuple(reads), tp)
