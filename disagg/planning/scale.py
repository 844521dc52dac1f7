"""The scale of a simulation, which keeps its work small however long the prompts and answers are.

The engine and the dispatcher do some work for each token and each page. So a simulated token stands for
`grain` real tokens, and a simulated page for several real pages. Costs and sizes are converted to match.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from disagg.protocol.costs import Costs
from disagg.protocol.step import SeqInput


@dataclass(frozen=True)
class Scale:
    grain: int  # real tokens in a simulated token
    page_size: int  # simulated tokens in a simulated page

    @staticmethod
    def choose(*, fresh: int, output: float, longest: int, chunk: int, page_size: int) -> "Scale":
        """Returns a scale that rounds a prompt's `fresh` tokens and a paced chunk by a few percent.

        It is coarser only where the `longest` request or the mean `output` would be too much work.
        """
        accurate = min(fresh / 32, chunk / 128)
        affordable = max(longest / 4096, output / 64)
        grain = max(1, int(min(max(accurate, affordable), chunk / 16)))
        page = max(page_size, fresh / 16, min(fresh / 2, longest / 64), longest / 256)
        return Scale(grain, max(1, round(page / grain)))

    @property
    def page_tokens(self) -> int:
        """The real tokens in a simulated page."""
        return self.grain * self.page_size

    def tokens(self, real: int) -> int:
        return max(1, round(real / self.grain))

    def whole_pages(self, real: int) -> int:
        """Returns the simulated tokens of the nearest number of whole pages."""
        return round(real / self.page_tokens) * self.page_size

    def costs(self, real: Costs) -> "ScaledCosts":
        grain = self.grain
        token, context, pair = real.token * grain, real.context * grain, real.pair * grain**2
        return ScaledCosts(real.step, token, real.sequence, context, pair, grain)


class ScaledCosts(Costs, tag="Costs"):
    """Costs for simulated tokens. They travel as plain `Costs`, and measured steps do not change them."""

    grain: int

    def decode(self, streams: int, context: int) -> float:
        """A stream computes one real token in a step, not a simulated one."""
        per_stream, per_context = self.token / self.grain + self.sequence, self.pair / self.grain
        return self.step + streams * per_stream + context * (self.context + per_context)

    def updated(self, inputs: Sequence[SeqInput], seconds: float) -> Costs:
        return self
