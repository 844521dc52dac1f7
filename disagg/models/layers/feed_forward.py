"""The layers that treat each token alone: MLPs and mixtures of experts. Ranks divide their weights."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.errors import DisaggError
from disagg.kernels.interface import GATED, Activation, Batch, RoutingSpec
from disagg.models.adapter_factors import Whole
from disagg.models.loader import Linear, Loader
from disagg.models.parallel.experts import KEEP_WHOLE, ExpertShare, expert_share
from disagg.models.parallel.heads import Heads


class Names(NamedTuple):
    """A checkpoint's names for the projections of an MLP or of one expert."""

    gate: str
    up: str
    down: str

    def ups(self, activation: Activation) -> tuple[str, ...]:
        """Returns the names of the projections whose results `activation` takes."""
        return (self.up,) if activation == "relu2" else (self.gate, self.up)


USUAL, NUMBERED = Names("gate_proj", "up_proj", "down_proj"), Names("w1", "w3", "w2")


class MLP:
    def __init__(
        self,
        load: Loader,
        width: str = "intermediate_size",
        activation: Activation = "swiglu",
        *,
        bias: bool = False,
        fused: tuple[str, str] | None = None,
        multiple: int = 1,
        names: Names = USUAL,
    ) -> None:
        """Loads this rank's share of an MLP.

        The inner width is `multiple` times the config option that `width` names. If the checkpoint stores
        gate and up as one matrix, `fused` names that matrix and the down projection.
        """
        self.kernels = load.kernels
        inner = load.heads(width, multiple)
        if fused:
            parts = load.rows(fused[0], inner, inner, bias=bias)
        else:
            parts = [load.rows(name, inner, bias=bias)[0] for name in names.ups(activation)]
        self.project = load.matrix(parts, activation)
        self.down = load.output(fused[1] if fused else names.down, inner, bias)

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        self.add_projected(residual, self.kernels.linear(x, self.project), batch, scale)

    def add_projected(self, residual: Tensor, projected: Tensor, batch: Batch, scale: float) -> None:
        self.kernels.linear_add(residual, projected, self.down, scale)


class GatedMLP:
    """A shared expert whose output is weighted by the sigmoid of one more projection."""

    def __init__(self, load: Loader, mlp: MLP, gate: str) -> None:
        self.kernels, self.mlp = load.kernels, mlp
        self.gate = load.matrix([load.linear(gate, 1, exact=True, replicated=True)])

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        kernels = self.kernels
        y = kernels.logits(kernels.linear(x, self.mlp.project), self.mlp.down)
        kernels.gated_add(residual, y if scale == 1 else y * scale, kernels.logits(x, self.gate))


class Experts:
    """A mixture of experts: a router, and the MLPs among which it chooses for each token."""

    def __init__(
        self,
        load: Loader,
        count: int,
        routing: RoutingSpec,
        width: str = "moe_intermediate_size",
        activation: Activation = "swiglu",
        *,
        router: str = "gate",
        stacked: Sequence[str] = (),
        latent: int | None = None,
        fp32_router: bool = False,
        names: Names = USUAL,
        biased: bool = False,
    ) -> None:
        """Loads the router, and this rank's share of each of `count` experts.

        The checkpoint has either a module for each expert, or two tensors that stack all up and all down
        projections. `stacked` names those two, and defaults to transformers' names. `latent` is the width of
        the experts' input and output, if that is not the hidden size. If `biased`, the router and the experts
        have biases, and the stacks have gpt-oss's layout.
        """
        groups, top_groups = routing.groups, routing.top_groups
        if count % groups or top_groups > groups or (top_groups < groups and count < 2 * groups):
            raise DisaggError(f"config.json: n_group and topk_group do not fit {count} experts")
        if routing.top_k > count // groups * top_groups:
            raise DisaggError(
                f"config.json: num_experts_per_tok ({routing.top_k}) is more than can be chosen"
            )
        share = expert_share(load.ranks, load.config, count, width)
        self.kernels, self.routing = load.kernels, replace(routing, held=share.held)
        scores = load.linear(router, count, biased, exact=True, replicated=True)
        self.router = load.matrix([scores], fp32=fp32_router)
        stacked = stacked or (
            "experts.gate_up_proj" if activation in GATED else "experts.up_proj",
            "experts.down_proj",
        )
        inner, hidden, ups = share.inner, latent or load.hidden, names.ups(activation)
        if biased or stacked[0] in load:
            shapes = {stacked[0]: (len(ups) * inner.whole, hidden), stacked[1]: (hidden, inner.whole)}
        else:
            shapes = {f"experts.*.{name}": (inner.whole, hidden) for name in ups}
            shapes[f"experts.*.{names.down}"] = hidden, inner.whole
        each = partial(_each_expert, load, count, share, hidden, ups, names.down, stacked)
        if biased:
            each = partial(_each_biased_expert, load, count, share, hidden, stacked)
        packed = load.experts(each, activation, shapes, count=count, chosen=routing.top_k)
        module, whole = load.full_name("experts"), Whole(inner.whole, hidden, count)
        self.experts = load.adapters.experts(
            packed, module, whole, share, gated=activation in GATED, alternate=biased
        )

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernels.route(self.kernels.logits(x, self.router), self.routing)

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        self.kernels.experts_add(residual, x, self.experts, *self.route(x), scale)


class LatentExperts:
    """Experts that work in a space narrower than the residual stream."""

    def __init__(self, load: Loader, mixture: Experts, width: int, bias: bool) -> None:
        self.kernels, self.mixture = load.kernels, mixture
        self.narrow = load.matrix([load.linear("fc1_latent_proj", width, bias, replicated=True)])
        self.widen = load.output("fc2_latent_proj", Heads(1, width, range(1)), bias, replicated=True)

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        latent = self.kernels.linear(x, self.narrow)
        total = latent.new_zeros(latent.shape, dtype=torch.float32)
        self.kernels.experts_add(total, latent, self.mixture.experts, *self.mixture.route(x))
        self.kernels.linear_add(residual, total.to(x.dtype), self.widen, scale)


def sigmoid_routing(load: Loader, count: int) -> RoutingSpec:
    """Returns DeepSeek-V3's rule for choosing among `count` experts: sigmoid scores, a bias, and groups."""
    config = load.config
    return RoutingSpec(
        top_k=config.size("num_experts_per_tok"),
        score="sigmoid",
        normalize=config.flag("norm_topk_prob"),
        scale=config.number("routed_scaling_factor"),
        bias=load.fp32_param(load.read("gate.e_score_correction_bias", count)),
        groups=config.size("n_group"),
        top_groups=config.size("topk_group"),
    )


def _each_expert(
    load: Loader,
    count: int,
    share: ExpertShare,
    hidden: int,
    up_names: Sequence[str],
    down_name: str,
    stacked: Sequence[str],
) -> list[tuple[list[Linear], Linear]]:
    """Returns this rank's share of each expert that it holds: the up projections, and the down one."""
    held, inner = share
    if stacked[0] in load:
        ups = load.stacked(stacked[0], count, len(up_names) * inner.whole, hidden)
        downs = load.stacked(stacked[1], count, hidden, inner.whole)
        return [
            (ups[index].take(*[inner] * len(up_names)), downs[index].columns(inner, KEEP_WHOLE))
            for index in held
        ]
    return [
        (
            [expert.linear(name, inner.whole, inputs=hidden).take(inner)[0] for name in up_names],
            expert.linear(down_name, hidden, inputs=inner.whole).columns(inner, KEEP_WHOLE),
        )
        for expert in (load / f"experts.{index}" for index in held)
    ]


def _each_biased_expert(
    load: Loader, count: int, share: ExpertShare, hidden: int, stacked: Sequence[str]
) -> list[tuple[list[Linear], Linear]]:
    """Returns what `_each_expert` does, from transposed stacks in which gate rows and up rows alternate."""
    held, inner = share

    def read(name: str, outputs: int, inputs: int) -> list[Linear]:
        each = load.stacked(name, count, outputs, inputs, transposed=True)
        biases = load.read(f"{name}_bias", count, outputs)
        return [each[index]._replace(bias=biases[index]) for index in held]

    ups, downs = read(stacked[0], 2 * inner.whole, hidden), read(stacked[1], hidden, inner.whole)
    if inner.held.start:  # the ranks' results are summed, so only an expert's first slice has its bias
        downs = [down._replace(bias=None) for down in downs]
    return [
        (up.take(inner._replace(width=2))[0].deinterleave(1, 1), down.columns(inner, KEEP_WHOLE))
        for up, down in zip(ups, downs, strict=True)
    ]
