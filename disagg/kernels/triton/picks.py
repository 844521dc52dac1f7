# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators
"""What the sampling kernels share: how they read a pick's settings and logits, and how they divide the work.

The host launches every kernel for every row, and a program returns at once if its row needs nothing of it. A
block is COLUMNS consecutive logits of one row. A row's programs take turns at its blocks and store a result
for each block, so no result depends on the number of programs.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from disagg.kernels.sampling import Picks, Setting
from linear_attn.triton.parts import block, ceil_div

# Logits are clipped to this, so that dividing by the min temperature cannot overflow.
HUGE = tl.constexpr(1e30)
_WIDTH = tl.constexpr(len(Setting))
_PROGRAMS = 2048  # enough programs to fill a card, and few enough that a kernel with no work ends quickly


class LogitRows(NamedTuple):
    """The rows that one call samples."""

    logits: Tensor  # fp32 [rows, vocabulary], never changed
    picks: Picks
    settings: Tensor  # int64 [sequences, len(Setting)]

    @property
    def columns(self) -> int:
        return min(block(self.logits.shape[1]), 2048)

    @property
    def blocks(self) -> int:
        return ceil_div(self.logits.shape[1], self.columns)

    @property
    def grid(self) -> tuple[int, int]:
        """The number of rows, and of programs for each row, of a kernel that reads all the logits."""
        rows = len(self.logits)
        return rows, min(self.blocks, ceil_div(_PROGRAMS, rows))

    @property
    def sizes(self) -> dict[str, int]:
        """The keyword arguments that describe the logits to a kernel."""
        stride, vocab = self.logits.stride(0), self.logits.shape[1]
        return {"stride": stride, "VOCAB": vocab, "COLUMNS": self.columns, "BLOCKS": self.blocks}


@triton.jit
def settings_of(settings, residents, row):
    """Returns a pointer to the settings of a row's sequence, and whether the row is a pick, not padding."""
    resident = tl.load(residents + row)
    return settings + tl.maximum(resident, 0) * _WIDTH, resident >= 0


@triton.constexpr_function
def _column(name):
    return Setting[name].value


@triton.jit
def integer(own, NAME: tl.constexpr):
    """Loads one of a sequence's settings, by its name in `Setting`."""
    return tl.load(own + _column(NAME))


@triton.jit
def real(own, NAME: tl.constexpr):
    """Loads one of a sequence's settings that are floats, as fp64."""
    return integer(own, NAME).to(tl.float64, bitcast=True)


@triton.jit
def load_logits(row, token, live):
    """Loads logits, clipped to [-HUGE, HUGE]. A NaN becomes -HUGE, and a lane that is not `live` -inf."""
    x = tl.load(row + token, live)
    return tl.where(live, tl.where(x == x, tl.minimum(tl.maximum(x, -HUGE), HUGE), -HUGE), -float("inf"))
