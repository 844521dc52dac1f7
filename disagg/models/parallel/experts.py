"""How tensor-parallel ranks divide a layer's experts: each by its width, or whole with expert parallelism.

Every rank has every token and routes it alike, so no token is sent anywhere. A rank computes only its share
of the chosen experts, and the sum that ends each block adds the shares.
"""

import math
from typing import NamedTuple

from disagg.checkpoint.config import Config
from disagg.errors import DisaggError
from disagg.kernels.weight import LEAST_GROUP
from disagg.models.parallel.collectives import Collectives
from disagg.models.parallel.heads import Heads
from disagg.models.parallel.sharding import share

KEEP_WHOLE = "; --enable-expert-parallel keeps each expert whole"  # ends an error about cutting experts


class ExpertShare(NamedTuple):
    """What one rank holds of a layer's experts."""

    held: range  # the experts of which it holds anything
    inner: Heads  # its part of the inner width of each of those


def expert_share(ranks: Collectives, config: Config, count: int, option: str) -> ExpertShare:
    """Returns a rank's share of `count` experts, whose inner width the config's `option` gives."""
    size, width = ranks.size, config.size(option)
    if ranks.whole_experts:
        if count % size:
            raise DisaggError(f"--enable-expert-parallel cannot divide {count} experts among {size} ranks")
        return ExpertShare(share(count, ranks.rank, size), Heads(width, 1, range(width)))
    if width % size:
        raise DisaggError(f"a tensor-parallel size of {size} does not divide {option} ({width}){KEEP_WHOLE}")
    # With other methods, only the stored tensors show whether the experts are quantized.
    if size > 1 and config.quantization and config.quantization.experts_only and width // size % LEAST_GROUP:
        raise DisaggError(
            f"a tensor-parallel size of {size} cuts the experts' quantized groups: {width // size} inputs "
            f"are no multiple of {LEAST_GROUP}{KEEP_WHOLE}"
        )
    return ExpertShare(range(count), Heads(width, 1, share(width, ranks.rank, size)))


def busiest_share(count: int, chance: float, size: int) -> float:
    """Returns the expected share of its whole experts that the busiest of `size` ranks reads in a step.

    Each of the layer's `count` experts is taken to be read with this `chance`, whatever the others are.
    """
    held = count // size
    expected = at_most = 0.0
    for read in range(held):
        at_most += math.comb(held, read) * chance**read * (1 - chance) ** (held - read)
        expected += 1 - at_most**size  # the chance that some rank reads more than `read` experts
    return expected / held
