"""The tensors behind a manager's page and slot numbers."""

from collections.abc import Iterable, Sequence
from math import prod

import torch
from torch import Tensor

from cache_manager.layout import CacheLayout


class KVPool:
    """The memory of a cache's pages and state slots, as views of one flat byte buffer.

    The buffer is not zeroed, so memory that is never used is never touched. K and V go in and come out as
    [tokens, heads, head_dim], whatever the layout.
    """

    def __init__(
        self,
        layout: CacheLayout,
        num_pages: int,
        num_slots: int = 0,
        *,
        device: torch.device | str = "cpu",
        buffer: Tensor | None = None,
    ) -> None:
        if num_pages < 1 or num_slots < 0:
            raise ValueError(f"a pool cannot have {num_pages} pages and {num_slots} slots")
        nbytes = layout.nbytes(num_pages, num_slots)
        if buffer is None:
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=device)
        elif buffer.dtype != torch.uint8 or buffer.stride() != (1,) or len(buffer) < nbytes:
            raise ValueError(f"buffer must be a flat uint8 tensor of at least {nbytes} bytes")
        self.layout, self.buffer = layout, buffer
        self.num_pages, self.num_slots = num_pages, num_slots
        self.device = buffer.device
        self.dtype: torch.dtype = getattr(torch, layout.dtype)

        pages = buffer[: num_pages * layout.page_bytes]
        self._pages = pages.view(num_pages, layout.page_bytes)
        self._slots = buffer[layout.slot_offset(num_pages) : nbytes].view(num_slots, layout.slot_bytes)
        self._layers: list[Tensor] = []
        typed = pages.view(self.dtype).view(num_pages, layout.page_bytes // self.dtype.itemsize)
        for group in layout.groups:
            shape = (group.num_kv_heads, group.num_layers, 2, layout.page_size * group.head_dim)
            own, typed = typed[:, : prod(shape)], typed[:, prod(shape) :]
            self._layers += [own.view(num_pages, *shape)[:, :, layer] for layer in range(group.num_layers)]
        self._states: dict[str, Tensor] = {}
        offset = 0
        for state in layout.states:
            columns = self._slots[:, offset : offset + state.nbytes].view(getattr(torch, state.dtype))
            self._states[state.name] = columns.view(num_slots, *state.shape)
            offset += state.nbytes

    def layer(self, layer: int) -> Tensor:
        """Returns a strided view [pages, kv_heads, 2, page_size * head_dim] of an attention layer."""
        if not 0 <= layer < len(self._layers):
            raise IndexError(f"no layer {layer}: the pool has {len(self._layers)} attention layers")
        return self._layers[layer]

    def state(self, name: str) -> Tensor:
        """Returns a strided view [slots, *shape] of one of the layout's states."""
        return self._states[name]

    def copy(
        self, page_copies: Iterable[tuple[int, int]], slot_copies: Iterable[tuple[int, int]] = ()
    ) -> None:
        """Applies (source, destination) copies in order, since a destination may be a later copy's source."""
        for blocks, copies in ((self._pages, page_copies), (self._slots, slot_copies)):
            for source, destination in copies:
                blocks[destination].copy_(blocks[source])

    def insert(self, layer: int, pages: Sequence[int], k: Tensor, v: Tensor, start: int = 0) -> None:
        """Writes one sequence's K and V for the positions from `start` on."""
        self._write(layer, *self._locate(pages, start, start + len(k)), k, v)

    def append(
        self, layer: int, page_table: Tensor, positions: Tensor | Sequence[int], k: Tensor, v: Tensor
    ) -> None:
        """Writes one token's K and V for each row of `page_table`, at that row's entry in `positions`."""
        at = torch.as_tensor(positions, dtype=torch.int64, device=self.device)
        if at.shape != page_table.shape[:1]:
            raise ValueError(f"a page table of {len(page_table)} rows needs as many positions")
        pages = page_table.gather(1, at[:, None] // self.layout.page_size)[:, 0]
        self._write(layer, pages.long(), at % self.layout.page_size, k, v)

    def gather(self, layer: int, pages: Sequence[int], length: int) -> tuple[Tensor, Tensor]:
        """Returns copies of the K and V of a sequence's first `length` tokens."""
        page, row = self._locate(pages, 0, length)
        keys, values = self._by_token(layer)
        if self.layout.packed:
            return keys[page, row].flatten(2), values[page, row // 2, row % 2]
        return keys[page, row], values[page, row]

    def page_table(self, sequences: Sequence[Sequence[int]]) -> Tensor:
        """Returns an int32 table with a row of page ids for each sequence, padded with 0."""
        width = max(map(len, sequences), default=0)
        rows = [[*pages, *[0] * (width - len(pages))] for pages in sequences]
        return torch.tensor(rows, dtype=torch.int32, device=self.device).view(len(rows), width)

    def keys_values(self, layer: int) -> tuple[Tensor, Tensor]:
        """Returns a layer's K and V as [heads, pages, page_size, head_dim]: views, or copies when packed."""
        keys, values = self._by_token(layer)
        if self.layout.packed:
            keys, values = keys.flatten(3).clone(), values.flatten(1, 2).clone()
        return keys.permute(2, 0, 1, 3), values.permute(2, 0, 1, 3)

    def _heads(self, layer: int) -> tuple[int, int]:
        """Returns a layer's number of KV heads, and their head_dim."""
        _, heads, _, items = self.layer(layer).shape
        return heads, items // self.layout.page_size

    def _by_token(self, layer: int) -> tuple[Tensor, ...]:
        """Returns views [page, token, head, dim] of a layer's K and V.

        In a packed layout, K's dim axis and V's token axis are each split into pairs.
        """
        size, dim = self.layout.page_size, self._heads(layer)[1]
        keys, values = self.layer(layer).unbind(2)
        if self.layout.packed:
            return (
                keys.unfold(2, 2 * size, 2 * size).unfold(3, 2, 2).permute(0, 3, 1, 2, 4),
                values.unfold(2, 2 * dim, 2 * dim).unfold(3, 2, 2).permute(0, 2, 4, 1, 3),
            )
        return tuple(part.unfold(2, dim, dim).transpose(1, 2) for part in (keys, values))

    def _locate(self, pages: Sequence[int], start: int, end: int) -> tuple[Tensor, Tensor]:
        """Returns the page, and the row within that page, of each position from `start` to `end`."""
        size = self.layout.page_size
        if not 0 <= start <= end <= len(pages) * size:
            raise ValueError(f"positions {start} to {end} do not lie in {len(pages)} pages of {size} tokens")
        if pages and not 0 <= min(pages) <= max(pages) < self.num_pages:
            raise ValueError(f"page numbers must be from 0 to {self.num_pages - 1}")
        positions = torch.arange(start, end, device=self.device)
        return torch.tensor(pages, dtype=torch.int64, device=self.device)[positions // size], positions % size

    def _write(self, layer: int, page: Tensor, row: Tensor, k: Tensor, v: Tensor) -> None:
        shape = (len(page), *self._heads(layer))
        if k.shape != shape or v.shape != shape:
            raise ValueError(f"K and V must be [tokens, heads, head_dim] = {shape}, not {k.shape}, {v.shape}")
        k, v = k.to(self.device, self.dtype), v.to(self.device, self.dtype)
        keys, values = self._by_token(layer)
        if self.layout.packed:
            keys[page, row] = k.unfold(2, 2, 2)
            values[page, row // 2, row % 2] = v
        else:
            keys[page, row] = k
            values[page, row] = v
