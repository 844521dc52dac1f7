"""Qwen4's sparse attention: a small indexer chooses the groups of tokens that each token attends to."""

from torch import Tensor

from disagg.errors import DisaggError
from disagg.kernels.interface import Batch
from disagg.kernels.sparse import IndexSpec
from disagg.models.layers.attention import Attention
from disagg.models.loader import Loader
from disagg.models.parallel.heads import Heads
from disagg.models.parts import LATEST, Kept
from disagg.models.reads import Chosen, Read, Scored
from disagg.models.saved_rows import SavedRows


class IndexedAttention:
    """Gated attention over the groups of tokens that an indexer scores highest.

    Beside K and V, the layer caches one pooled key for each complete group, and in a slot the latest raw
    keys, which the open group needs. Every rank computes the whole indexer, so all ranks choose alike.

    A sequence with drafts leaves its slot unwritten until `apply_accepted`. A pooled key that includes a
    rejected draft does no harm: no row reads it before the group is completed again.
    """

    def __init__(self, load: Loader, *, bias: bool = False) -> None:
        config, indexer = load.config, load / "indexer"
        heads, dim = config.size("indexer_n_heads"), config.size("indexer_head_dim")
        budget, every = config.size("indexer_budget"), config.size("indexer_compress_ratio")
        rotary = load.rotary(config.head_dim)
        if budget % every:
            raise DisaggError(
                f"config.json: indexer_compress_ratio ({every}) does not divide indexer_budget ({budget})"
            )
        if (rotated := 2 * rotary.shape[2]) > dim:
            raise DisaggError(f"config.json: {rotated} rotary dimensions exceed indexer_head_dim ({dim})")

        self.kernels = load.kernels
        self.dense = Attention(load, bias=bias, output_bias=bias, norm_offset=1, gated=True)
        self.spec = self.dense.spec
        # A small error in a score can change the choice, so neither these weights nor the keys are quantized.
        qk = indexer.linear("index_qk_proj", (heads + 1) * dim, exact=True, replicated=True)
        self.project = load.matrix([qk])
        q_norm, k_norm = (indexer.norm(name, dim, offset=1) for name in ("q_layernorm", "k_layernorm"))
        sizes = heads, dim, every, budget // every, load.page_size
        self.index = IndexSpec(*sizes, rotary, q_norm, k_norm, load.eps, sections=self.spec.sections)
        self._raw_keys = SavedRows()
        shared, count = Heads(1, dim, range(1)), max(1, every - 1)
        self.parts = self.kv, self.keys, self.recent = (
            self.dense.parts[0],
            indexer.declare("keys", Kept(every=every), (1, 1, dim), [shared], load.dtype),
            indexer.declare("recent", LATEST, (count, dim), [shared._replace(width=count * dim)], load.dtype),
        )
        scored = Scored(every, self.index.top)
        self.reads = (
            self.dense.reads[0]._replace(pattern=Chosen(scored)),
            Read(self.keys, scored, heads * dim),
        )

    def add(self, residual: Tensor, x: Tensor, batch: Batch, scale: float) -> None:
        q, gate = self.dense.store(x, batch)
        chosen = self._choose(x, batch)
        y = self.kernels.sparse.attention(q, self.spec, self.kv.tensor, batch, gate, self.index, chosen)
        self.kernels.linear_add(residual, y, self.dense.output, scale)

    def apply_accepted(self, batch: Batch, rows: Tensor) -> None:
        """Advances the state slots by the given `rows` of the last batch that had drafts."""
        self.kernels.sparse.keep_recent(self._raw_keys.select(rows), self.recent.tensor, batch)

    def _choose(self, x: Tensor, batch: Batch) -> Tensor:
        """Writes the indexer's parts of the cache, and returns the groups that each row attends to."""
        sparse, index = self.kernels.sparse, self.index
        qk = self.kernels.linear(x, self.project)
        k = qk[:, -index.head_dim :]
        self._raw_keys.save(k, batch)
        q = sparse.pool_store(qk, index, self.keys.tensor, self.recent.tensor, batch)
        sparse.keep_recent(k, self.recent.tensor, batch)
        return sparse.select(q, index, self.keys.tensor, batch)
