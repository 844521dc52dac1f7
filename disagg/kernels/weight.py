"""A weight matrix in any format: the value that the loader slices, and that each kernel set packs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.kernels.weight_formats import FORMATS, Kind, WeightFormat

LEAST_GROUP = 16  # the min size of a quantization group; the kernels take any multiple of it
# The elements that are quantized at a time: on a CPU, so few that the temporaries stay in its cache.
_CPU_PIECE, _GPU_PIECE = 1 << 17, 1 << 24


@dataclass(frozen=True)
class Weight:
    """A weight matrix [outputs, inputs], plain or quantized.

    `kind` names its row in `FORMATS`. In a quantized matrix each code is a uint8, however few its bits.
    """

    codes: Tensor
    kind: Kind = "float"
    scales: Tensor | None = None  # fp32 [outputs, groups]
    zeros: Tensor | None = None  # uint8 [outputs, groups] zero points; None for symmetric codes
    group: int = 0  # the inputs that share a scale; a row's last group may have fewer
    order: Tensor | None = None  # GPTQ's permutation (desc_act): the input that each column multiplies

    @staticmethod
    def of(weight: "Weight | Tensor") -> "Weight":
        return weight if isinstance(weight, Weight) else Weight(weight.detach())

    @property
    def outputs(self) -> int:
        return self.codes.shape[0]

    @property
    def inputs(self) -> int:
        return self.codes.shape[1]

    @property
    def format(self) -> WeightFormat:
        return FORMATS[self.kind]

    @property
    def bits(self) -> int:
        return self.format.bits

    @property
    def is_quantized(self) -> bool:
        return self.scales is not None

    def map_rows(self, choose: Callable[[Tensor], Tensor]) -> "Weight":
        """Returns the weight with `choose` applied to the rows of its codes, scales and zero points."""
        scales, zeros = (None if each is None else choose(each) for each in (self.scales, self.zeros))
        return replace(self, codes=choose(self.codes), scales=scales, zeros=zeros)

    def columns(self, start: int, stop: int) -> "Weight":
        """Returns the columns from `start` to `stop`, with smaller groups if the slice would cut a group.

        Raises ValueError if those groups would be no multiple of `LEAST_GROUP`, or if GPTQ has permuted the
        columns.
        """
        if (start, stop) == (0, self.inputs):
            return self
        if self.scales is None:
            return Weight(self.codes[:, start:stop])
        if self.order is not None:
            raise ValueError("GPTQ has reordered its inputs (desc_act)")
        within_one = start // self.group == (stop - 1) // self.group
        group = whole_group(stop - start) if within_one else math.gcd(self.group, start)
        if group % LEAST_GROUP:
            raise ValueError(f"{stop - start} inputs are no multiple of {LEAST_GROUP}, and cut its groups")
        chosen = torch.arange(start, stop, group) // self.group
        zeros = None if self.zeros is None else self.zeros[:, chosen]
        return Weight(self.codes[:, start:stop], self.kind, self.scales[:, chosen], zeros, group)

    def is_like(self, other: "Weight") -> bool:
        """Returns whether the two weights have the same format, and so can be stacked into one matrix."""
        ours, theirs = (
            (each.kind, each.group, each.zeros is None, each.order is None) for each in (self, other)
        )
        return ours == theirs and (self.order is None or other.order is None or self.order.equal(other.order))

    @staticmethod
    def stack(parts: Sequence["Weight"]) -> "Weight":
        """Returns the parts' rows concatenated into one weight. The parts must be alike (`is_like`)."""

        def joined(name: str) -> Tensor:
            return torch.cat([getattr(part, name) for part in parts])

        first, names = parts[0], ("codes", "scales", "zeros")
        if len(parts) == 1:
            return first
        return replace(first, **{name: joined(name) for name in names if getattr(first, name) is not None})  # type: ignore[arg-type]

    def values(self) -> Tensor:
        """Returns the dequantized matrix, with any GPTQ permutation of its columns undone."""
        if self.scales is None:
            return self.codes
        groups, own = torch.arange(self.inputs) // self.group, self.format
        if own.code_dtype:
            values = self.codes.view(getattr(torch, own.code_dtype)).float()
        elif own.code_values:
            values = torch.tensor(own.code_values, dtype=torch.float32)[self.codes.int()]
        else:
            values = self.codes.float() - (own.zero_point if self.zeros is None else self.zeros[:, groups])
        values *= self.scales[:, groups]
        return values if self.order is None else values[:, self.order.argsort()]

    def half_scales(self) -> tuple[Tensor, Tensor]:
        """Returns the scales in fp16, and for each row the power of two that they must be multiplied by."""
        assert self.scales is not None
        factors = torch.exp2(self.scales.abs().amax(1).clamp(min=2**-100).log2().ceil() - 14)
        return (self.scales / factors[:, None]).half(), factors

    def quantized(self, kind: Kind) -> "Weight":
        """Returns this float matrix quantized to `kind`, with each element rounded to the nearest code."""
        target = FORMATS[kind]
        if not (rounding := target.rounding):
            raise ValueError(f"weights cannot be rounded to {kind}")
        group, max_value = rounding.group, rounding.max_value
        shape = self.outputs, -(-self.inputs // group)
        codes = self.codes.new_empty(*shape, group, dtype=torch.uint8)
        scales, zeros = codes.new_empty(*shape, 1, dtype=torch.float32), codes.new_empty(*shape, 1)
        step = max(1, (_CPU_PIECE if codes.is_cpu else _GPU_PIECE) // self.inputs)
        for rows in (slice(first, first + step) for first in range(0, self.outputs, step)):
            x = self.codes[rows].to(torch.float32, copy=True)
            x = (F.pad(x, (0, -self.inputs % group)) if self.inputs % group else x).unflatten(1, (-1, group))
            low, high = x.amin(2, keepdim=True).clamp_(max=0), x.amax(2, keepdim=True).clamp_(min=0)
            span = (high - low if rounding.zeros else high.maximum(-low)) / max_value
            scales[rows] = span.clamp_(min=2**-100)
            x /= span
            if target.code_dtype:
                narrow = x.clamp_(-max_value, max_value).to(getattr(torch, target.code_dtype))
                codes[rows] = narrow.view(torch.uint8)
            elif rounding.zeros:
                zeros[rows] = zero = (low / -span).round_()
                codes[rows] = x.add_(zero + 0.5).clamp_(0, max_value)
            else:
                codes[rows] = x.add_(target.zero_point + 0.5)
        own_zeros = zeros[:, :, 0] if rounding.zeros else None
        return Weight(codes.flatten(1)[:, : self.inputs], kind, scales[:, :, 0], own_zeros, group)


def whole_group(inputs: int) -> int:
    """Returns the group size of a matrix with one scale for each row: `inputs`, rounded up."""
    return inputs + -inputs % (2 * LEAST_GROUP)
