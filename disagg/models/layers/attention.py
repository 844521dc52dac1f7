"""Causal attention over the paged KV cache."""

from typing import Literal

from torch import Tensor

from disagg.checkpoint.image_tokens import ImageTokens
from disagg.kernels.images import ONE_AXIS, Sections
from disagg.kernels.interface import AttentionSpec, Batch
from disagg.models.loader import Loader
from disagg.models.parts import Kept, Part
from disagg.models.reads import Causal, Read


class Attention:
    def __init__(
        self,
        load: Loader,
        *,
        bias: bool = False,
        output_bias: bool = False,
        rotary: bool = True,
        norm_offset: float | None = None,
        gated: bool = False,
        scale: float | None = None,
        window: int = 0,
        rotary_base: float | None = None,
        skips_first: bool = False,
        output: str = "o_proj",
        norms: tuple[str, str] = ("q_norm", "k_norm"),
        sizes: tuple[str, str] = ("num_key_value_heads", "head_dim"),
        v_norm: bool = False,
        keys_are_values: bool = False,
        source: "Attention | None" = None,
        sinks: bool = False,
    ) -> None:
        """Loads this rank's heads of an attention layer.

        With `norm_offset`, queries and keys pass through an RMSNorm, and the offset is added to its weights.
        If `gated`, q_proj also yields a gate for each head's output. With a `window`, a token attends to only
        that many latest tokens, itself included. `rotary_base` asks for plain RoPE with that base, in place
        of the config's RoPE. With `skips_first`, no token attends to position 0. `output` and `norms` are
        the checkpoint's names of the output projection, and of the norms of queries and keys.

        `sizes` names the config's options for the number of KV heads and for a head's width. With `v_norm`,
        values pass through an RMSNorm without weights. If `keys_are_values`, k_proj yields both. A layer with
        a `source` attends to that layer's K and V, and has none of its own. With `sinks`, each
        head has a learned score that joins its softmax.
        """
        self.kernels = load.kernels
        dim = load.config.size(sizes[1], load.config.head_dim)
        q = load.heads("num_attention_heads", dim)
        kv = load.heads(sizes[0], dim, shared_by=q)
        (queries,) = load.rows("q_proj", q._replace(width=dim * (1 + gated)), bias=bias)
        queries, *gates = queries.deinterleave(dim, dim) if gated else [queries]
        inputs: Literal["qkv", "qk", "q"] = "q" if source else "qk" if keys_are_values else "qkv"
        cached = [load.rows(f"{name}_proj", kv, bias=bias)[0] for name in inputs[1:]]
        for name in ("k_proj", "v_proj") if source else ():
            load.adapters.allow_unused(load.full_name(name))
        self.project = load.matrix([queries, *cached, *gates])
        self.widths = [q.local + len(cached) * kv.local, q.local] if gated else None
        self.output = load.output(output, q, output_bias)
        images = ImageTokens.of(load.config)
        self.spec = AttentionSpec(
            heads=len(q.held),
            kv_heads=len(kv.held),
            head_dim=dim,
            page_size=load.page_size,
            scale=scale or dim**-0.5,
            rotary=load.rotary(dim, rotary_base) if rotary else None,
            q_norm=None if norm_offset is None else load.norm(norms[0], dim, offset=norm_offset),
            k_norm=None if norm_offset is None or source else load.norm(norms[1], dim, offset=norm_offset),
            eps=load.eps,
            window=window,
            skips_first=skips_first,
            inputs=inputs,
            v_norm=v_norm,
            pairs_halves=not rotary_base and load.config.get("rope_type") == "proportional",
            sinks=load.fp32_param(q._replace(width=1).take(load.read("sinks", q.total))) if sinks else None,
            sections=Sections(*images.sections[1:]) if images.sections else ONE_AXIS,
            bidirectional=window > 0 and images.bidirectional,
        )
        shape = len(kv.held), 2, dim
        self.kv: Part = source.kv if source else load.declare("kv", Kept(window=window), shape, [kv])
        self.parts: tuple[Part, ...] = () if source else (self.kv,)
        # Each head multiplies the query with a key, and the score with a value.
        self.reads = (Read(self.kv, Causal(window), 2 * q.local),)

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        self.add_projected(residual, self.kernels.linear(x, self.project), batch, scale)

    def add_projected(self, residual: Tensor, projected: Tensor, batch: Batch, scale: float) -> None:
        q, gate = self._store_projected(projected, batch)
        y = self.kernels.attention(q, self.spec, self.kv.tensor, batch, gate)
        self.kernels.linear_add(residual, y, self.output, scale)

    def store(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Writes the rows' K and V to the cache, and returns their queries and any gates."""
        return self._store_projected(self.kernels.linear(x, self.project), batch)

    def _store_projected(self, qkv: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        gate = None
        if self.widths:
            qkv, gate = qkv.split_with_sizes(self.widths, 1)
        return self.kernels.rope_store(qkv, self.spec, self.kv.tensor, batch), gate
