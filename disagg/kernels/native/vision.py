"""`VisionKernels` on csrc/vision.c and csrc/patch_attention.c."""

from collections.abc import Callable

from torch import Tensor

from disagg.kernels.vision import Attend, PatchAttentionSpec, Products
from linear_attn.runtime import Runtime, address, rows


class NativeVision:
    def __init__(
        self,
        runtime: Runtime,
        bind: Callable[[str, str], Callable[..., None]],
        panel: int,
        products: Products,
    ) -> None:
        """`panel` is the library's PANEL, to which attention pads its copy of the keys and values."""
        self._runtime, self._panel, self.products = runtime, panel, products
        self._layer_norm = bind("layer_norm", "2l Pl 3P d")
        self._gelu = bind("apply_gelu", "l P l")
        self._rotate = bind("rotate_patches", "5l Pl 2P d")
        self._pack = bind("pack_patches", "4l Pl P")
        self._attention = bind("patch_attention", "4l Pl P 2l d P")

    def layer_norm(
        self, x: Tensor, weight: Tensor, bias: Tensor, eps: float, *, fp32: bool = False
    ) -> Tensor:
        count, width = x.shape
        inputs = *rows("x", x, count, width), address("weight", weight, width), address("bias", bias, width)
        out = self._runtime.empty(count, width)
        self._layer_norm(count, width, *inputs, out.data_ptr(), eps)
        return out

    def empty_rows(self, x: Tensor, count: int) -> Tensor:
        # With torch's allocator, each layer's large tensors would leave holes that glibc cannot reuse.
        return self._runtime.empty(count, x.shape[1])

    def gelu(self, x: Tensor, *, exact: bool = False) -> None:
        self._gelu(x.numel(), address("x", x, *x.shape), exact)

    def rotate(self, qkv: Tensor, spec: PatchAttentionSpec, rotary: Tensor) -> None:
        if spec.pair_distance < 1 or spec.head_dim % (2 * spec.pair_distance):
            raise ValueError(
                f"pairs that are {spec.pair_distance} apart do not fill {spec.head_dim} elements"
            )
        self._rotate(
            spec.pair_distance,
            *_checked(qkv, spec),
            address("rotary", rotary, len(qkv), 2, spec.head_dim // 2),
            address("norms", spec.norms, 3, spec.head_dim),
            spec.eps,
        )

    def attention(self, qkv: Tensor, spec: PatchAttentionSpec) -> Attend:
        padded, dim = (size + -size % self._panel for size in (len(qkv), spec.head_dim))
        packed = self._runtime.empty(spec.kv_heads * padded, dim)  # a bf16 key and value take one float
        self._pack(*_checked(qkv, spec), packed.data_ptr())

        def attend(patches: slice) -> Tensor:
            first, stop, _ = patches.indices(len(qkv))
            out = self._runtime.empty(stop - first, spec.heads * spec.head_dim)
            source = *_checked(qkv, spec), packed.data_ptr()
            self._attention(*source, first, len(out), spec.scale, out.data_ptr())
            return out

        return attend


def _checked(qkv: Tensor, spec: PatchAttentionSpec) -> tuple[int, ...]:
    """Checks `qkv` against the layer, and returns the fields of patches.h's `struct patches`."""
    if min(spec.heads, spec.kv_heads, spec.head_dim) < 1 or spec.heads % spec.kv_heads or spec.head_dim % 2:
        raise ValueError(f"cannot attend with {spec.heads} and {spec.kv_heads} heads of {spec.head_dim}")
    return len(qkv), spec.heads, spec.kv_heads, spec.head_dim, *rows("qkv", qkv, len(qkv), spec.input_width)
