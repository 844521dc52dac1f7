"""The arithmetic and the reads of sparse attention layers, for a model's outline."""

from collections.abc import Sequence
from dataclasses import dataclass

from cache_manager import CacheLayout, PartSpec
from disagg.models.layers.indexed import IndexedAttention
from disagg.models.parts import Part


@dataclass(frozen=True)
class SparseWork:
    """The work of a model's sparse layers, which are all alike. The bytes are one rank's, and the rest whole.

    The methods are those of `Outline`. Only the chosen tokens' bytes count, although a kernel may read more
    of their pages.
    """

    every: int  # the tokens in a group
    reach: int  # the max tokens that a query attends to. One at a lower position scores no group
    pair_products: int  # the multiplications for one query and one token that it attends to
    group_products: int  # the same for one query and one group that it scores
    token_bytes: float  # of one token's K and V
    group_bytes: float  # of one group's pooled keys

    @classmethod
    def of(cls, layers: Sequence[IndexedAttention], layout: CacheLayout, tp: int) -> "SparseWork":
        def entry_bytes(part: Part) -> float:
            heads, tensors, dim = part.shape
            in_page = layout.part_bytes(PartSpec(len(layers), heads, dim, tensors, dtype=part.dtype))
            return in_page / layout.page_size

        spec, index = layers[0].spec, layers[0].index
        return cls(
            every=index.every,
            reach=index.reach,
            pair_products=len(layers) * tp * spec.heads * 2 * spec.head_dim,
            group_products=len(layers) * index.heads * index.head_dim,
            token_bytes=entry_bytes(layers[0].kv),
            group_bytes=entry_bytes(layers[0].keys),
        )

    @property
    def cached_bytes(self) -> float:
        """The bytes that these layers cache for a token."""
        return self.token_bytes + self.group_bytes / self.every

    def attention_products(self, start: int, end: int) -> int:
        return self.pair_products * self._attended(start, end) + self.group_products * self._scored(
            start, end
        )

    def chunk_bytes(self, start: int, end: int) -> float:
        tokens = min(end, self._attended(start, end))
        return self.token_bytes * tokens + self.group_bytes * self._scored(end - 1, end)

    def decode_bytes(self, start: int, end: int) -> float:
        return self.token_bytes * self._attended(start, end) + self.group_bytes * self._scored(start, end)

    def _attended(self, start: int, end: int) -> int:
        """Returns how many tokens the queries from position `start` to `end` attend to, in all."""
        # A query beyond the reach attends to all its tokens, less the groups that it scores and leaves out.
        beyond, top = max(0, end - max(start, self.reach)), self.reach // self.every
        return (end - start) * (start + end + 1) // 2 - self.every * (self._scored(start, end) - top * beyond)

    def _scored(self, start: int, end: int) -> int:
        """Returns how many groups the queries from position `start` to `end` score, in all."""

        def up_to(tokens: int) -> int:
            groups, rest = divmod(max(tokens, self.reach), self.every)
            return self.every * groups * (groups - 1) // 2 + groups * (rest + 1)

        return up_to(end) - up_to(start)
