"""Finds NaNs and infinities in a tensor's bytes, which a diverged trainer sends."""

import numpy as np

from disagg.errors import DisaggError

# For each dtype: the size of an element, and the bits of +infinity. As an integer, a positive NaN is larger.
_INFINITIES = {"BF16": (2, 0x7F80), "F16": (2, 0x7C00), "F32": (4, 0x7F80_0000)}
# The ends of names such as Gemma's input_min and output_max. Those bounds are infinite if they clip nothing.
_BOUNDS = ("put_min", "put_max")


def check_finite(name: str, dtype: str, data: memoryview) -> None:
    """Raises if `data`, which is all or part of the tensor `name`, has a NaN or an infinity.

    The check takes two maxima of the bits as integers, which needs no temporary array. The signed maximum is
    the largest positive value. The unsigned maximum is the most negative value, if any is negative.
    """
    if dtype not in _INFINITIES or name.endswith(_BOUNDS):
        return
    size, infinity = _INFINITIES[dtype]
    sign = 1 << (8 * size - 1)
    signed, unsigned = np.frombuffer(data, f"<i{size}"), np.frombuffer(data, f"<u{size}")
    if signed.max() >= infinity or unsigned.max() >= sign | infinity:
        raise DisaggError(f"{name!r} has a NaN or an infinity; the training may have diverged")
