"""`JointNormKernels` on csrc/joint_norm.c."""

from collections.abc import Callable

from torch import Tensor

from linear_attn.runtime import Runtime, address, rows


class NativeJointNorm:
    def __init__(self, runtime: Runtime, bind: Callable[[str, str], Callable[..., None]]) -> None:
        self._runtime = runtime
        self._squares = bind("joint_squares", "3l Pl P")
        self._norm = bind("joint_norm", "3l Pl l 2P d")

    def mean_squares(self, qkv: Tensor, widths: tuple[int, int]) -> Tensor:
        out = self._runtime.empty(len(qkv), 2)
        self._squares(*_sections(qkv, widths), out.data_ptr())
        return out

    def normalize(
        self, qkv: Tensor, widths: tuple[int, int], squares: Tensor, weight: Tensor, eps: float
    ) -> None:
        ranks = len(squares)
        inputs = address("squares", squares, ranks, len(qkv), 2), address("weight", weight, sum(widths))
        self._norm(*_sections(qkv, widths), ranks, *inputs, eps)


def _sections(qkv: Tensor, widths: tuple[int, int]) -> tuple[int, ...]:
    """Returns the fields of a `struct sections`."""
    count, width = qkv.shape
    if min(widths) < 1 or sum(widths) > width:
        raise ValueError(f"sections of {widths[0]} and {widths[1]} columns do not fit {width}")
    return count, *widths, *rows("qkv", qkv, count, width)
