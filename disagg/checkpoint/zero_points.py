"""Detects a checkpoint that is symmetric, but stores zero points other than the middle code.

The loader ignores those zero points. An earlier release applied them, and so computed wrong pages, which a
store's folder may still hold.
"""

from disagg.checkpoint.quantization import Quantization
from disagg.checkpoint.tensors import Stored

ZERO_POINTS = ("qzeros", "weight_zero_point")  # the last parts of zero-point tensors' names

# The bytes of a packed word that holds only the middle code, or only the code below it, for 4 and 8 bits.
_MIDDLE, _BELOW_MIDDLE = {0x88, 0x80}, {0x77, 0x7F}
_SAMPLE_BYTES = 256  # a sample is enough, since a symmetric matrix has one zero point throughout


def has_misleading_zero_points(declared: Quantization, tensors: dict[str, Stored]) -> bool:
    """Returns whether any matrix stores a zero point that the loader replaces with the middle code."""
    zero_points = (each for name, each in tensors.items() if name.rpartition(".")[2] in ZERO_POINTS)
    return declared.symmetric is not False and any(_misleads(declared, each) for each in zero_points)


def _misleads(declared: Quantization, stored: Stored) -> bool:
    with stored.path.open("rb", buffering=0) as file:
        file.seek(stored.start)
        sample = file.read(min(_SAMPLE_BYTES, stored.end - stored.start))
    right, wrong = (_BELOW_MIDDLE, _MIDDLE) if declared.zero_offset else (_MIDDLE, _BELOW_MIDDLE)
    if declared.symmetric:  # only the first byte is sure to be no padding
        return not set(sample[:1]) <= ({0} if stored.dtype == "I8" else right)
    return declared.method == "gptq" and len(set(sample)) == 1 and sample[0] in wrong
