"""The scale of a simulation, which keeps its work small however long the prompts and answers are.

The engine and the dispatcher do some work for each token and each page. So a simulated token stands for
`grain` real tokens, and a simulated page for several real pages. Costs and sizes are converted to match.
"""

from dataclasses import dataclass

from disagg.protocol.costs import Costs
from disagg.protocol.step import Step


@dataclass(frozen=True)
class Scale:
    """How many real tokens a simulated token and a simulated page stand for."""

    grain: int  # real tokens in a simulated token
    page_size: int  # simulated tokens in a simulated page

    @staticmethod
    def choose(*, fresh: int, output: float, longest: int, chunk: int, page_size: int) -> "Scale":
        """Returns a scale whose rounding changes a prompt's length and a paced chunk by only a few percent.

        `fresh` is a prompt's mean number of uncached tokens. The scale is coarser only if the `longest`
        request or the mean `output` would otherwise be too much work to simulate.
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
        """Returns the simulated tokens that stand for `real` tokens, and at least 1."""
        return max(1, round(real / self.grain))

    def whole_pages(self, real: int) -> int:
        """Rounds `real` tokens to whole simulated pages, and returns the simulated tokens in those."""
        return round(real / self.page_tokens) * self.page_size

    def costs(self, real: Costs) -> "ScaledCosts":
        grain = self.grain
        token, context, pair = real.token * grain, real.context * grain, real.pair * grain**2
        return ScaledCosts(real.step, token, real.sequence, context, pair, grain)


class ScaledCosts(Costs, tag="Costs"):
    """Step costs for simulated tokens. They are sent as plain `Costs`, and no measured step changes them."""

    grain: int

    def decode(self, streams: int, context: int) -> float:
        """Returns a decode step's seconds. Each stream computes one real token, not a simulated one."""
        per_stream, per_context = self.token / self.grain + self.sequence, self.pair / self.grain
        return self.step + streams * per_stream + context * (self.context + per_context)

    def updated(self, step: Step, seconds: float) -> Costs:
        return self
