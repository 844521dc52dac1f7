"""Low-rank adapters (LoRA), which a kernel set has as `kernels.lora`.

An adapted matrix is a packed matrix with numbered slots, each of which can hold one adapter's factors. Every
operation that takes the plain matrix takes the adapted one. To each row's product it then adds the term of
that row's slot, before the bias and the activation. Slot 0 is always empty.

A row's bits depend only on that row and its adapter: not on the batch, the slot's number, or the number of
slots. A row whose slot is empty has the plain matrix's bits. Filling a slot moves no tensor, so graphs and
replays stay valid.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class Factors(NamedTuple):
    """The change `scale * b @ a` to some rows of a matrix, as float tensors in CPU memory.

    For experts and for head matrices, both tensors have a leading axis with an entry for each expert or head.
    """

    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank]
    scale: float


class LoraKernels(Protocol):
    """Each `adapt` method gives its result slots 1 to `slots`, for factors of at most `rank`.

    The result shares the packed weights, which stay usable on their own.
    """

    def adapt(self, matrix: Any, sections: Sequence[int], slots: int, rank: int) -> Any:
        """Adapts a result of `matrix` or `side_by_side`, for `linear`, `linear_add`, `logits` and `embed`.

        `sections` counts the rows of each projection that the matrix stacks, in the order of its `Weight`'s
        rows. Each section has factors of its own.
        """

    def adapt_experts(self, experts: Any, sections: Sequence[int], slots: int, rank: int) -> Any:
        """Adapts a result of `experts`. `sections` divide the up matrix; the down matrix is one more."""

    def adapt_heads(self, matrices: Any, slots: int, rank: int) -> Any:
        """Adapts a result of `head_matrices`, as one section."""

    def fill(self, adapted: Any, slot: int, factors: Sequence[Factors | None]) -> None:
        """Replaces a slot's factors, with an entry for each section. None leaves that section unadapted.

        Steps that were launched earlier still read the old factors.
        """

    def select(self, slots: Tensor | None) -> None:
        """Gives the slot of each row of later calls' inputs, as contiguous int32 [T] on the device.

        The tensor may be longer than the inputs. None stands for slot 0 in every row. The kernels read the
        tensor when they run, so a graph or a replay follows its contents.
        """
