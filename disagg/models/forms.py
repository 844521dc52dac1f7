"""Kernels with which a model is built without keeping any matrix, to check that its weights can be read."""

from typing import Any

from torch import Tensor

from disagg.kernels.interface import Activation
from disagg.kernels.torch_set import TorchKernels
from disagg.kernels.weight import Weight


class FormKernels(TorchKernels):
    """Kernels that pack nothing, and only list each matrix's form: the facts that decide its packed size."""

    def __init__(self) -> None:
        super().__init__()
        self.forms: list[tuple[object, ...]] = []

    def matrix(
        self,
        weight: Weight | Tensor,
        bias: Tensor | None = None,
        activation: Activation | None = None,
        *,
        fp32: bool = False,
    ) -> Any:
        own = Weight.of(weight)
        self.forms.append((own.codes.shape, own.kind, own.group, own.zeros is None, own.order is None))

    def side_by_side(self, matrices: list[Any]) -> Any:
        return None

    def head_matrices(self, weights: Tensor) -> Any:
        return None
