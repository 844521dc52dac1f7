"""DeepSeek's sparse attention: latent attention over the tokens that a small indexer chooses."""

from functools import partial

from torch import Tensor

from disagg.errors import DisaggError
from disagg.kernels.interface import Batch
from disagg.kernels.sparse import IndexSpec
from disagg.models.layers.latent import LatentAttention, pair_halves
from disagg.models.loader import Loader
from disagg.models.parallel.heads import Heads
from disagg.models.parts import Kept
from disagg.models.reads import Chosen, Read, Scored

_EPS = 1e-6  # of the keys' LayerNorm, whatever `rms_norm_eps` is


class Indexer:
    """The weights and the cached keys that choose each row's `index_topk` tokens.

    Every rank computes the whole indexer, so all ranks choose alike. The publisher's positive factors on the
    scores change no choice, and are left out.
    """

    def __init__(self, load: Loader) -> None:
        self.kernels, config = load.kernels, load.config
        heads, dim, rotary_dim = config.size("index_n_heads"), config.size("index_head_dim"), config.head_dim
        if rotary_dim > dim:
            raise DisaggError(f"config.json: qk_rope_head_dim ({rotary_dim}) exceeds index_head_dim ({dim})")
        # A small error in a score can change the choice, so we quantize neither these weights nor the keys.
        linear = partial(load.linear, exact=True, replicated=True)
        query, key = linear("wq_b", heads * dim, inputs=config.size("q_lora_rank")), linear("wk", dim)
        norm, bias = load.read("k_norm.weight", dim), load.read("k_norm.bias", dim)
        if config.flag("indexer_rope_interleave"):
            reorder = partial(pair_halves, range(rotary_dim), dim)
            query, key, norm, bias = (
                query.map_rows(reorder),
                key.map_rows(reorder),
                reorder(norm),
                reorder(bias),
            )
        self.expand_query = load.matrix([query])
        self.project = load.matrix([key, linear("weights_proj", heads)])
        self.spec = IndexSpec(
            heads=heads,
            head_dim=dim,
            every=1,
            top=config.size("index_topk"),
            page_size=load.page_size,
            rotary=load.rotary(rotary_dim),
            q_norm=None,
            k_norm=load.fp32_param(norm),
            eps=_EPS,
            k_bias=load.fp32_param(bias),
        )
        self.keys = load.declare("keys", Kept(), (1, 1, dim), [Heads(1, dim, range(1))], load.dtype)

    def choose(self, x: Tensor, narrow_query: Tensor, batch: Batch) -> Tensor:
        """Writes the rows' keys to the cache, and returns the positions that each row attends to."""
        kernels, spec, keys = self.kernels, self.spec, self.keys.tensor
        k, weights = kernels.linear(x, self.project).split_with_sizes([spec.head_dim, spec.heads], 1)
        q = kernels.sparse.token_store(kernels.linear(narrow_query, self.expand_query), k, spec, keys, batch)
        return kernels.sparse.select(q, spec, keys, batch, weights)


class LatestChoice:
    """What a model's latest indexer chose, for the layers after it that have no indexer of their own.

    All layers share one instance, so that only one choice is in memory: a long chunk's takes tens of MiB.
    """

    indexer: Indexer
    chosen: Tensor


class IndexedLatentAttention:
    """Latent attention over the tokens that the layer's own indexer chooses, or else an earlier layer's.

    A rejected draft leaves no trace: a later token overwrites its entries before any row reads them.
    """

    def __init__(self, load: Loader, latest: LatestChoice, *, chooses: bool, bias: bool = False) -> None:
        """Loads a layer. If it `chooses`, it has an indexer, and otherwise it takes the `latest` choice."""
        self.kernels, self._latest = load.kernels, latest
        self.dense = LatentAttention(load, bias=bias, interleaved=True)
        self.indexer = Indexer(load / "indexer") if chooses else None
        latest.indexer = self.indexer or latest.indexer
        self.index = latest.indexer.spec
        scored = Scored(1, self.index.top)
        self.reads: tuple[Read, ...] = (self.dense.reads[0]._replace(pattern=Chosen(scored)),)
        if self.indexer:
            self.reads += (Read(self.indexer.keys, scored, self.index.heads * self.index.head_dim),)
        self.parts = tuple(read.part for read in self.reads)

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        narrow_query, q_latent, q_rotary = self.dense.store(x, batch)
        if self.indexer:
            self._latest.chosen = self.indexer.choose(x, narrow_query, batch)
        y = self.kernels.sparse.latent_attention(
            q_latent, q_rotary, self.dense.spec, self.parts[0].tensor, batch, self.index, self._latest.chosen
        )
        self.dense.add_output(residual, y, scale)
