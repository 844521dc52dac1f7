"""The layers that keep a state slot: a short convolution, alone or before a delta rule or Mamba-2."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from disagg.errors import DisaggError
from disagg.kernels.interface import Batch, DeltaSpec, MambaSpec
from disagg.models.loader import Loader
from disagg.models.parallel.heads import Heads, held_rows
from disagg.models.parts import LATEST, Part
from disagg.models.saved_rows import SavedRows


class Recurrent(ABC):
    """The base of the layers here. Each has a convolution: its weights `taps`, and its latest `inputs`.

    A state update cannot be undone, so a sequence with drafts leaves its slot unwritten. The layer saves the
    projections of the batch's rows, and `apply_accepted` later applies those that were accepted.
    """

    project: Any

    def __init__(
        self,
        load: Loader,
        channels: list[Heads],
        width: int,
        bias: bool,
        modules: Sequence[str] = ("conv1d",),
    ) -> None:
        """Loads this rank's `channels` of a convolution, which the checkpoint's `modules` share evenly."""
        if width < 2:
            raise DisaggError(f"config.json: a convolution of width {width} is not implemented")
        self.kernels, self.eps = load.kernels, load.eps
        each = sum(section.whole for section in channels) // len(modules)

        def held(name: str, *shape: int) -> Tensor:
            whole = torch.cat([load.read(f"{module}.{name}", each, *shape) for module in modules])
            return torch.cat([whole[rows] for rows in held_rows(channels)])

        self.taps = load.fp32_param(held("weight", 1, width)[:, 0].T)
        self.conv_bias = load.fp32_param(held("bias")) if bias else None
        self.channels = sum(section.local for section in channels)
        self.inputs = load.declare(
            "inputs", LATEST, (width - 1, self.channels), channels * (width - 1), load.dtype
        )
        self.parts: tuple[Part, ...] = (self.inputs,)
        self._projections = SavedRows()

    def apply_accepted(self, batch: Batch, rows: Tensor) -> None:
        """Advances the state slots by the given `rows` of the last batch that had drafts."""
        self._recur(self._projections.select(rows), batch)

    def _project(self, x: Tensor, batch: Batch) -> Tensor:
        """Returns the input projection of `x`, and saves it for `apply_accepted` if the batch has drafts."""
        projected: Tensor = self.kernels.linear(x, self.project)
        self._projections.save(projected, batch)
        return projected

    @abstractmethod
    def _recur(self, projected: Tensor, batch: Batch) -> Any:
        """Advances the state slots by the rows of `projected`, and returns what `add` needs of those rows."""

    def _declare_state(self, load: Loader, heads: Heads, state_dim: int) -> Part:
        """Adds to `parts`, and returns, an fp32 matrix [state_dim, heads.width] for each head."""
        shape, order = (
            (len(heads.held), state_dim, heads.width),
            [heads._replace(width=state_dim * heads.width)],
        )
        self.parts += (load.declare("state", LATEST, shape, order, "float32"),)
        return self.parts[-1]


class GatedConv(Recurrent):
    """LFM2's short convolution, whose input and output are gated. Ranks divide its channels."""

    def __init__(self, load: Loader) -> None:
        channels, bias = _channel_blocks(load), load.config.flag("conv_bias")
        super().__init__(load, [channels], load.config.size("conv_L_cache"), bias, ["conv"])
        self.project = load.matrix(load.rows("in_proj", channels, channels, channels, bias=bias))
        self.output = load.output("out_proj", channels, bias)

    def _recur(self, projected: Tensor, batch: Batch) -> Tensor:
        return self.kernels.gated_conv(projected, self.taps, self.conv_bias, self.inputs.tensor, batch)

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        self.kernels.linear_add(residual, self._recur(self._project(x, batch), batch), self.output, scale)


class GatedDeltaNet(Recurrent):
    def __init__(self, load: Loader, *, fused: bool = False, sigmoid_gate: bool = False) -> None:
        """Loads this rank's heads of a Gated DeltaNet layer.

        If `fused`, the checkpoint has in_proj_qkvz and in_proj_ba, whose rows are ordered by key head.
        With `sigmoid_gate`, the output's norm is gated by a sigmoid in place of SiLU.
        """
        config = load.config
        v = load.heads("linear_num_value_heads", config.size("linear_value_head_dim"))
        k = load.heads("linear_num_key_heads", config.size("linear_key_head_dim"), shared_by=v)
        super().__init__(load, [k, k, v], config.size("linear_conv_kernel_dim"), False)
        self.state, per_head = self._declare_state(load, v, k.width), v._replace(width=1)
        if fused:
            ratio = v.total // k.total  # value heads for each key head
            qkvz = load.linear("in_proj_qkvz", 2 * k.whole + 2 * v.whole)
            whole = qkvz.deinterleave(k.width, k.width, ratio * v.width, ratio * v.width)
            whole += load.linear("in_proj_ba", 2 * v.total, exact=True).deinterleave(ratio, ratio)
            sections = [k, k, v, v, per_head, per_head]
            parts = [part.take(heads)[0] for part, heads in zip(whole, sections, strict=True)]
        else:
            parts = load.rows("in_proj_qkv", k, k, v) + load.rows("in_proj_z", v)
            parts += load.rows("in_proj_b", per_head, exact=True) + load.rows(
                "in_proj_a", per_head, exact=True
            )
        self.project = load.matrix(parts)
        self.widths = [self.channels, v.local, per_head.local, per_head.local]
        self.norm = load.norm("norm", v.width).repeat(len(v.held))
        self.sigmoid_gate = sigmoid_gate
        self.output = load.output("out_proj", v)
        self.spec = DeltaSpec(len(k.held), len(v.held), k.width, v.width, *_read_decay(load, v))

    def _recur(self, projected: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        qkv, gate, b, a = projected.split_with_sizes(self.widths, 1)
        qkv = self.kernels.causal_conv(qkv, self.taps, self.conv_bias, self.inputs.tensor, batch)
        return self.kernels.gated_delta(qkv, a, b, self.spec, self.state.tensor, batch), gate

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        kernels = self.kernels
        y, gate = self._recur(self._project(x, batch), batch)
        y = kernels.gated_norm(
            y, gate, self.norm, self.spec.value_dim, self.eps, False, sigmoid=self.sigmoid_gate
        )
        kernels.linear_add(residual, y, self.output, scale)


class KimiDeltaAttention(Recurrent):
    """The delta rule with a decay for each channel. Low-rank projections give the decays and the gate."""

    def __init__(self, load: Loader) -> None:
        dim = load.config.size("linear_head_dim")
        heads = load.heads("linear_num_heads", dim)
        # transformers' own layout joins the three convolutions, and has a module for the decay's tensors.
        published = "q_conv1d.weight" in load
        modules = [f"{name}_conv1d" for name in "qkv"] if published else ["conv1d"]
        forget = load if published else load / "forget_gate"
        super().__init__(load, [heads] * 3, load.config.size("linear_conv_kernel_dim"), False, modules)
        self.state, per_head = self._declare_state(load, heads, dim), heads._replace(width=1)
        parts = [load.rows(f"{name}_proj", heads)[0] for name in "qkv"]
        parts.append(load.linear("g_a_proj", dim, replicated=True))
        parts.append(forget.linear("f_a_proj", dim, exact=True, replicated=True))
        self.project = load.matrix(parts + load.rows("b_proj", per_head, exact=True))
        self.widths = [self.channels, dim, dim, per_head.local]
        self.expand_gate = load.matrix(load.linear("g_b_proj", heads.whole, inputs=dim).take(heads))
        self.expand_decay = load.matrix(
            forget.linear("f_b_proj", heads.whole, inputs=dim, exact=True).take(heads)
        )
        self.norm = load.norm("o_norm", dim).repeat(per_head.local)
        self.output = load.output("o_proj", heads)
        rate = -load.fp32_param(per_head.take(forget.read("A_log", 1, 1, heads.total, 1).flatten())).exp()
        dt_bias = load.fp32_param(heads.take(forget.read("dt_bias", heads.whole))).view(-1, dim)
        self.spec = DeltaSpec(per_head.local, per_head.local, dim, dim, rate, dt_bias)

    def _recur(self, projected: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        qkv, gate, a, b = projected.split_with_sizes(self.widths, 1)
        qkv = self.kernels.causal_conv(qkv, self.taps, self.conv_bias, self.inputs.tensor, batch)
        a = self.kernels.linear(a, self.expand_decay)
        return self.kernels.gated_delta(qkv, a, b, self.spec, self.state.tensor, batch), gate

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        kernels = self.kernels
        y, gate = self._recur(self._project(x, batch), batch)
        gate = kernels.linear(gate, self.expand_gate)
        y = kernels.gated_norm(y, gate, self.norm, self.spec.value_dim, self.eps, False, sigmoid=True)
        kernels.linear_add(residual, y, self.output, scale)


class Mamba2(Recurrent):
    def __init__(
        self, load: Loader, heads: Heads, groups: Heads, *, width: int, conv_bias: bool, bias: bool
    ) -> None:
        """Loads this rank's heads of a Mamba-2 layer.

        `groups` describes the groups of B and C, each as wide as the state. `width` is the convolution's.
        """
        super().__init__(load, [heads, groups, groups], width, conv_bias)
        self.state, per_head = self._declare_state(load, heads, groups.width), heads._replace(width=1)
        self.ranks = load.ranks
        parts = load.rows("in_proj", heads, heads, groups, groups, per_head, bias=bias)
        self.project = load.matrix(parts)
        self.widths = [heads.local, self.channels, per_head.local]
        self.output = load.output("out_proj", heads, bias)
        self.group = heads.whole // groups.total
        norm = load.read("norm.weight", heads.whole)
        self.norm = load.fp32_param(groups._replace(width=self.group).take(norm))
        # With fewer groups than ranks, each group of the norm spans `spread` ranks. `norm_ranks` are those
        # that share this rank's group.
        spread = max(1, self.ranks.size // groups.total)
        first = self.ranks.rank // spread * spread
        self.norm_ranks = slice(first, first + spread) if spread > 1 else None
        match load.config.get("time_step_limit", [0.0, math.inf]):
            case [int() | float() as low, int() | float() as high]:
                limit = float(low), float(high)
            case other:
                raise DisaggError(f"config.json: time_step_limit must be two numbers, not {other}")
        sizes = len(heads.held), len(groups.held), heads.width, groups.width
        self.spec = MambaSpec(*sizes, *_read_decay(load, heads), _read_per_head(load, "D", heads), limit)

    def _recur(self, projected: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        gate, xbc, dt = projected.split_with_sizes(self.widths, 1)
        xbc = self.kernels.causal_conv(xbc, self.taps, self.conv_bias, self.inputs.tensor, batch)
        return self.kernels.mamba2(xbc, dt, self.spec, self.state.tensor, batch), gate

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        kernels = self.kernels
        y, gate = self._recur(self._project(x, batch), batch)
        if self.norm_ranks:
            # Each rank normalizes the whole group, so the sum of squares keeps the kernel's fixed order.
            y, gate = torch.cat(self.ranks.gather(torch.stack([y, gate]))[self.norm_ranks], dim=2)
        y = kernels.gated_norm(y, gate, self.norm, self.group, self.eps, True)
        if self.norm_ranks:
            y = y.narrow(1, (self.ranks.rank - self.norm_ranks.start) * self.widths[0], self.widths[0])
        kernels.linear_add(residual, y, self.output, scale)


def _channel_blocks(load: Loader) -> Heads:
    """Returns the hidden size in a few blocks, each of which a hand-off moves as one head."""
    heads = load.config.size("num_attention_heads")
    if load.hidden % heads:
        return load.heads("hidden_size")
    return load.heads("num_attention_heads", load.hidden // heads)


def _read_per_head(load: Loader, name: str, heads: Heads) -> Tensor:
    """Returns this rank's part of a tensor with one value for each head."""
    return load.fp32_param(heads._replace(width=1).take(load.read(name, heads.total)))


def _read_decay(load: Loader, heads: Heads) -> tuple[Tensor, Tensor]:
    """Returns the `rate` and the `dt_bias` of this rank's heads."""
    return -_read_per_head(load, "A_log", heads).exp(), _read_per_head(load, "dt_bias", heads)
