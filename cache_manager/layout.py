"""The byte layout of a cache's buffer, which holds all the pages and then all the state slots."""

from dataclasses import astuple, dataclass
from math import prod

_ALIGNMENT = 64
_ITEM_BYTES = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}


def _item_bytes(dtype: str) -> int:
    if dtype not in _ITEM_BYTES:
        raise ValueError(f"dtype must be one of the strings {', '.join(_ITEM_BYTES)}, not {dtype!r}")
    return _ITEM_BYTES[dtype]


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


@dataclass(frozen=True)
class StateSpec:
    """One tensor of a sequence's recurrent state, such as a layer's convolution window."""

    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * _item_bytes(self.dtype)


@dataclass(frozen=True)
class LayerGroup:
    """Consecutive attention layers that have the same number and size of KV heads."""

    num_layers: int
    num_kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class CacheLayout:
    """The shape of one page and of one state slot, each a contiguous block.

    A page is [kv_head][layer][K, V][page_size * head_dim], where the last part is [token][dim]. When
    `packed`, it is [dim / 2][token][2] for K and [token / 2][dim][2] for V, the order that paired dot
    product instructions want. A slot is `states` back to back.

    If the layers' heads differ, `num_layers`, `num_kv_heads` and `head_dim` describe the first group of
    layers, and `more_layers` the later groups. A page then holds one group after another, each in the order
    above.
    """

    num_layers: int  # attention layers only
    num_kv_heads: int
    head_dim: int
    page_size: int = 16
    dtype: str = "bfloat16"
    packed: bool = False
    states: tuple[StateSpec, ...] = ()
    more_layers: tuple[LayerGroup, ...] = ()

    def __post_init__(self) -> None:
        if self.page_size < 1 or any(min(astuple(group)) < 0 for group in self.groups):
            raise ValueError(f"page_size must be positive, and no size negative: {self}")
        if not self.page_bytes + self.slot_bytes:
            raise ValueError("a layout needs attention layers or states")
        if self.packed and (self.page_size % 2 or any(group.head_dim % 2 for group in self.groups)):
            raise ValueError("a packed layout needs an even page_size and head_dim")
        if len({state.name for state in self.states}) < len(self.states):
            raise ValueError("two states have the same name")
        offset = 0
        for state in self.states:
            if offset % _item_bytes(state.dtype):
                raise ValueError(f"state {state.name!r} would be misaligned: list the widest dtypes first")
            offset += state.nbytes

    @property
    def groups(self) -> tuple[LayerGroup, ...]:
        return LayerGroup(self.num_layers, self.num_kv_heads, self.head_dim), *self.more_layers

    def head_bytes(self, group: LayerGroup) -> int:
        """Returns the bytes of a page that one KV head takes, over all of a group's layers."""
        return group.num_layers * 2 * self.page_size * group.head_dim * _item_bytes(self.dtype)

    @property
    def page_bytes(self) -> int:
        return sum(group.num_kv_heads * self.head_bytes(group) for group in self.groups)

    @property
    def slot_bytes(self) -> int:
        return _aligned(sum(state.nbytes for state in self.states))

    def slot_offset(self, num_pages: int) -> int:
        """Returns the byte offset of the first slot, in a buffer with `num_pages` pages."""
        return _aligned(num_pages * self.page_bytes)

    def nbytes(self, num_pages: int, num_slots: int = 0) -> int:
        return self.slot_offset(num_pages) + num_slots * self.slot_bytes

    def split(
        self, budget_bytes: int, *, tokens_per_sequence: int = 2048, max_slots: int | None = None
    ) -> tuple[int, int]:
        """Returns the numbers of (pages, slots) that fit a budget, in a ratio at which both run out together.

        Each sequence is counted as `tokens_per_sequence` tokens and two slots: its state and a snapshot.
        Without attention layers pages take no memory, and there are a sequence's worth of pages for every
        slot.
        """
        if tokens_per_sequence < 1 or (self.states and max_slots is not None and max_slots < 1):
            raise ValueError("tokens_per_sequence and max_slots must be positive")
        if budget_bytes < self.nbytes(1, 1):
            raise ValueError(f"{budget_bytes} bytes hold no sequence: the least is {self.nbytes(1, 1)}")
        sequence_pages = -(-tokens_per_sequence // self.page_size)
        slots = 0
        if self.slot_bytes:
            slots = max(1, 2 * budget_bytes // self.nbytes(sequence_pages, 2))
            slots = min(slots, max_slots or slots)
        if not self.page_bytes:
            return slots * sequence_pages, slots
        rest = budget_bytes - slots * self.slot_bytes
        return (rest - rest % _ALIGNMENT) // self.page_bytes, slots
