"""A model's outline: its matrices, cache and attention, found by building the model without any weights."""

import importlib
import math
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from cache_manager import CacheLayout
from disagg.checkpoint.config import Config
from disagg.checkpoint.tables import Tables
from disagg.kernels.interface import AttentionSpec, LatentSpec
from disagg.kernels.torch_set import TorchKernels
from disagg.models.loader import Formats, Loader
from disagg.models.matrices import MatrixSpec
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import DummyWeights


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


def outline(
    config: Config,
    *,
    dtype: torch.dtype = torch.bfloat16,
    page_size: int = 16,
    tp: int = 1,
    fp8_pages: bool = False,
    predicts: bool = False,
    tables: Tables | None = None,
) -> Outline:
    """Returns the outline of the model that `config` describes. Raises if that model cannot be built.

    With `predicts`, the model has its multi-token-prediction layer. `tables` says which tables the checkpoint
    stores; by default the config decides.
    """
    kernels, formats = TorchKernels(dtype), Formats(fp8_pages=fp8_pages)
    # A length of 0 leaves the rotary tables empty.
    load = Loader(config, _NoWeights(tables), kernels, Collectives(0, tp), page_size, 0, formats)
    load.keep = lambda name, pack: None
    family = importlib.import_module(f"disagg.models.families.{config.family.module}")
    model = family.build(load)
    blocks = model.stack.blocks + (family.prediction_layer(load, model).stack.blocks if predicts else [])
    products = Counter[int]()
    for spec in (getattr(layer, "spec", None) for block in blocks for layer in block.cached):
        if isinstance(spec, AttentionSpec | LatentSpec):
            products[window_of(spec)] += tp * pair_products(spec)
    return Outline(tuple(load.matrices.values()), load.parts.layout()[0], len(blocks), dict(products))


def window_of(spec: AttentionSpec | LatentSpec) -> int:
    return spec.window if isinstance(spec, AttentionSpec) else 0


def pair_products(spec: AttentionSpec | LatentSpec) -> int:
    """Returns the multiplications of a layer's heads for one query and one key: its score, and its value."""
    if isinstance(spec, AttentionSpec):
        return spec.heads * 2 * spec.head_dim
    return spec.heads * (spec.rank + spec.rotary_dim + spec.rank)


def share_read(matrix: MatrixSpec, tokens: float) -> float:
    """Returns the share of a matrix that a step of `tokens` tokens is expected to read.

    Routing is taken to be uniform. The few rows that are looked up in an embedding count as none.
    """
    if matrix.embeds and not matrix.head:
        return 0.0
    return 1 - math.pow(1 - matrix.chosen / matrix.count, tokens)


class _NoWeights(DummyWeights):
    """Weights of which every tensor is a view of a single zero."""

    def __init__(self, tables: Tables | None) -> None:
        self._tables = tables

    def tables(self, config: Config) -> Tables:
        return self._tables or super().tables(config)

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(()).expand(shape)
