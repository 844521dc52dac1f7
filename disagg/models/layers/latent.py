"""Multi-head latent attention (MLA), in its absorbed form.

The cache holds one latent and one rotary key for each token, which all heads share. kv_b_proj would expand a
latent into every head's key and value. Here its key half multiplies the queries instead, and its value half
the attention's output, so attention reads the latents as they are, for prompts and answers alike.
"""

from functools import partial

import torch
from torch import Tensor

from disagg.kernels.interface import Batch, LatentSpec
from disagg.models.loader import Loader
from disagg.models.parallel.heads import Heads
from disagg.models.parts import Kept
from disagg.models.reads import Causal, Read
from disagg.models.rotary import score_factor

_EPS = 1e-6  # of the latents' norms, whatever `rms_norm_eps` is


class LatentAttention:
    def __init__(
        self, load: Loader, *, bias: bool = False, interleaved: bool = False, rotary: bool = True
    ) -> None:
        """Loads this rank's heads of an MLA layer. Every rank computes and caches the whole latent.

        If `interleaved`, the checkpoint rotates adjacent dimensions as pairs. Without `rotary`, nothing is
        rotated.
        """
        self.kernels, config = load.kernels, load.config
        rank, rotary_dim = config.size("kv_lora_rank"), config.head_dim
        key_dim, value_dim = config.size("qk_nope_head_dim"), config.size("v_head_dim")
        heads = load.heads("num_attention_heads")
        query_rank = config.count("q_lora_rank")

        query_heads = heads._replace(width=key_dim + rotary_dim)
        query = load.linear("q_b_proj" if query_rank else "q_proj", query_heads.whole, inputs=query_rank)
        entry = load.linear("kv_a_proj_with_mqa", rank + rotary_dim, bias, replicated=True)
        (query,) = query.take(query_heads)
        if interleaved:
            query = query.map_rows(partial(pair_halves, range(key_dim, query_heads.width), query_heads.width))
            entry = entry.map_rows(partial(pair_halves, range(rank, rank + rotary_dim), rank + rotary_dim))
        queries = query.deinterleave(key_dim, rotary_dim)
        self.query_widths = [heads.local * key_dim, heads.local * rotary_dim]
        if query_rank:
            self.project = load.matrix([load.linear("q_a_proj", query_rank, bias, replicated=True), entry])
            self.query_norm: Tensor | None = load.norm("q_a_layernorm", query_rank)
            self.expand_query = load.matrix(queries)
        else:
            if bias:  # q_proj never has a bias, but all rows of one matrix must have one or none
                zeros = torch.zeros(sum(self.query_widths)).split_with_sizes(self.query_widths)
                queries = [each._replace(bias=own) for each, own in zip(queries, zeros, strict=True)]
            self.project = load.matrix([*queries, entry])
            self.query_norm = None
        self.widths = [query_rank or sum(self.query_widths), rank + rotary_dim]

        expanded = heads._replace(width=key_dim + value_dim)
        self.absorb_keys, self.expand_values = load.head_matrices("kv_b_proj", expanded, key_dim, rank)
        self.output = load.output("o_proj", heads._replace(width=value_dim), bias)
        self.spec = LatentSpec(
            heads=heads.local,
            rank=rank,
            rotary_dim=rotary_dim,
            page_size=load.page_size,
            scale=(key_dim + rotary_dim) ** -0.5 * score_factor(config),
            rotary=load.rotary(rotary_dim) if rotary else None,
            norm=load.norm("kv_a_layernorm", rank),
            eps=_EPS,
        )
        shared = Heads(1, rank + rotary_dim, range(1))
        self.parts = (load.declare("latent", Kept(), (1, 1, shared.width), [shared]),)
        # Each head multiplies the query with a whole entry, and the score with its latent.
        self.reads = (Read(self.parts[0], Causal(), len(heads.held) * (shared.width + rank)),)

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        _, q_latent, q_rotary = self.store(x, batch)
        y = self.kernels.latent_attention(q_latent, q_rotary, self.spec, self.parts[0].tensor, batch)
        self.add_output(residual, y, scale)

    def store(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Writes the rows' entries to the cache, and returns three forms of their queries.

        The first is the input of q_b_proj, if there is one. The others are the queries of `latent_attention`.
        """
        kernels = self.kernels
        narrow, entry = kernels.linear(x, self.project).split_with_sizes(self.widths, 1)
        q = narrow
        if self.query_norm is not None:
            narrow = kernels.rms_norm(narrow, self.query_norm, _EPS)
            q = kernels.linear(narrow, self.expand_query)
        q_plain, q_rotary = q.split_with_sizes(self.query_widths, 1)
        q_rotary = kernels.latent_store(q_rotary, entry, self.spec, self.parts[0].tensor, batch)
        return narrow, kernels.linear_by_head(q_plain, self.absorb_keys), q_rotary

    def add_output(self, residual: Tensor, y: Tensor, scale: float) -> None:
        """Adds `scale` times the layer's output to `residual`, where y is the result of attention."""
        self.kernels.linear_add(
            residual, self.kernels.linear_by_head(y, self.expand_values), self.output, scale
        )


def pair_halves(rotary: range, width: int, rows: Tensor) -> Tensor:
    """Reorders the `rotary` rows of each head from pairs (2i, 2i + 1) to the kernels' (i, i + half).

    A head has `width` rows. Queries and keys get one order, so no score changes.
    """
    order = [*range(rotary.start), *rotary[::2], *rotary[1::2], *range(rotary.stop, width)]
    return torch.unflatten(rows, 0, (-1, width))[:, order].flatten(0, 1)
