"""A tower's `Products` on csrc/gemm_int16.c, which only the `avx2` library has."""

from typing import TYPE_CHECKING

from torch import Tensor

from disagg.kernels.native.weights import NO_NORM, Matrices
from linear_attn.runtime import rows

if TYPE_CHECKING:
    from disagg.kernels.native.kernel_set import NativeKernels


class Int16Products:
    """Products in 16-bit integers. Those with any but a plain bf16 matrix go to the set's own kernels."""

    def __init__(self, kernels: "NativeKernels", gemm_fields: str, tile_rows: int) -> None:
        """`gemm_fields` is the `struct` module's format for gemm.h's `struct gemm`."""
        self._kernels, self._tile_rows = kernels, tile_rows
        self._gemm = kernels.bind("gemm_int16", f"{gemm_fields} 2P")

    def linear(self, x: Tensor, matrix: Matrices) -> Tensor:
        if not _is_plain(matrix):
            return self._kernels.linear(x, matrix)
        out = self._kernels.runtime.empty(len(x), matrix[0].layout.outputs)
        self._multiply(out, x, matrix, add=False)
        return out

    def logits(self, x: Tensor, matrix: Matrices) -> Tensor:
        return self.linear(x, matrix) if _is_plain(matrix) else self._kernels.logits(x, matrix)

    def linear_add(self, residual: Tensor, x: Tensor, matrix: Matrices) -> None:
        if _is_plain(matrix):
            self._multiply(residual, x, matrix, add=True)
        else:
            self._kernels.linear_add(residual, x, matrix)

    def _multiply(self, out: Tensor, x: Tensor, matrix: Matrices, *, add: bool) -> None:
        count, [only] = len(x), matrix
        layout, padded = only.layout, count + -count % self._tile_rows
        sides = *rows("x", x, count, layout.inputs), *rows("out", out, count, layout.outputs)
        pairs = layout.panel_bytes // (4 * self._kernels.panel)
        packed, factors = (self._kernels.runtime.empty(padded, width) for width in (pairs, 1))
        lora, _scratch = self._kernels.lora.fields(only, count)
        scratch = packed.data_ptr(), factors.data_ptr()
        self._gemm(*only.fields, count, *sides, add, 1, *lora, *NO_NORM, *scratch)


def _is_plain(matrix: Matrices) -> bool:
    layout = matrix[0].layout
    return len(matrix) == 1 and layout.kind == "float" and not layout.activation and not layout.fp32
