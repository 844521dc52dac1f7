"""Whether a symmetric checkpoint stores zero points that contradict it. The loader ignores those.

An earlier release obeyed them, and so computed wrong pages, which a store's folder may still hold.
"""

from disagg.checkpoint.quantization import Quantization
from disagg.checkpoint.tensors import Stored

ZERO_POINTS = ("qzeros", "weight_zero_point")  # the last parts of their tensors' names

# The bytes of a word that holds only the middle code, or only the code below it, for 4 and for 8 bits.
_MIDDLE, _BELOW_MIDDLE = {0x88, 0x80}, {0x77, 0x7F}
_SAMPLE_BYTES = 256  # a writer gives a symmetric matrix one zero point throughout


def has_misleading_zero_points(declared: Quantization, tensors: dict[str, Stored]) -> bool:
    """Returns whether any matrix is read around the middle code, although it stores another zero point."""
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
