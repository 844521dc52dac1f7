"""Finds out whether a checkpoint's prediction layer can be loaded, without loading the model."""

from collections.abc import Callable, Mapping, Sequence

import torch

from disagg.checkpoint.config import Config
from disagg.kernels.interface import Activation
from disagg.kernels.torch_set import TorchKernels
from disagg.models.families import family_module
from disagg.models.loader import Linear, Loader
from disagg.models.parallel.collectives import Collectives
from disagg.models.weights import NoWeights, StoredWeights


def check_prediction_layer(config: Config, tp: int, whole_experts: bool, reads_weights: bool) -> None:
    """Raises the `DisaggError` that loading the layer on `tp` ranks would.

    Unless it `reads_weights`, only the config is checked.
    """
    rest = TorchKernels(torch.bfloat16), Collectives(0, tp, whole_experts=whole_experts), 16, 0
    empty, family = Loader(config, NoWeights(), *rest), family_module(config)
    empty.keep = lambda name, pack: None
    load = (
        _Probe(config, StoredWeights(config.folder, config.quantization), *rest) if reads_weights else empty
    )
    family.prediction_layer(load, family.build(empty))


class _Probe(Loader):
    """A loader that decodes matrices one at a time, and keeps none."""

    def matrix(
        self, parts: Sequence[Linear], activation: Activation | None = None, *, fp32: bool = False
    ) -> None:
        for part in parts:
            part.read()

    def experts(
        self,
        each: Callable[[], list[tuple[list[Linear], Linear]]],
        activation: Activation,
        shapes: Mapping[str, tuple[int, int]],
        *,
        count: int,
        chosen: int,
    ) -> None:
        """Decodes the first and the last expert. All of them would take as long as loading the layer."""
        experts = each()
        for ups, down in experts[0], experts[-1]:
            self.matrix([*ups, down])
