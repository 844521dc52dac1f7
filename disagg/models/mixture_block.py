"""Gemma 4's block with experts: an MLP and a mixture side by side, each between norms of its own."""

from torch import Tensor

from disagg.kernels.interface import Batch, RoutingSpec
from disagg.models.blocks import SandwichBlock
from disagg.models.layers.feed_forward import MLP, Experts
from disagg.models.loader import Loader
from disagg.models.residual import Stream


class MixtureBlock(SandwichBlock):
    """A `SandwichBlock` whose output is the sum of the RMSNorms of the MLP's output and of the experts'.

    The MLP, the router and the experts each read a different RMSNorm of the stream.
    """

    def __init__(
        self, load: Loader, norm: Tensor, mlp: MLP, output_norm: Tensor, scalar: Tensor | None
    ) -> None:
        super().__init__(norm, mlp, output_norm, scalar)
        self._kernels, self._eps, count = load.kernels, load.eps, load.config.size("num_experts")
        scales = load.fp32_param(load.read("router.per_expert_scale", count))
        routing = RoutingSpec(
            load.config.size("top_k_experts"), "softmax", normalize=True, expert_scales=scales
        )
        self._mixture = Experts(load, count, routing, activation="geglu", router="router.proj")
        self._router_norm = load.fp32_param(load.read("router.scale", load.hidden)) * load.hidden**-0.5
        self._experts_norm = load.norm("pre_feedforward_layernorm_2")
        self._output_norms = [load.norm(f"post_feedforward_layernorm_{number}") for number in (1, 2)]

    def update(self, stream: Stream, batch: Batch) -> None:
        dense, routed, total = stream.zeros(), stream.zeros(), stream.zeros()
        self.layers[0].add(dense, stream.norm(self.norm), batch, 1.0)
        chosen = self._mixture.route(stream.norm(self._router_norm))
        self._kernels.experts_add(routed, stream.norm(self._experts_norm), self._mixture.experts, *chosen)
        for part, weight in zip((dense, routed), self._output_norms, strict=True):
            self._kernels.norm_add(total, stream.summed(part), weight, self._eps)
        stream.add_normalized(total, self.output_norm, self.scalar)
