"""The tensors behind a manager's page and slot numbers."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from cache_manager.groups import FIRST_WINDOW, PAGES, SLOTS
from cache_manager.layout import CacheLayout, PartSpec

_Pairs = Iterable[tuple[int, int]]


class KVPool:
    """The memory of a cache's pages, state slots and windows' pages, as views of one flat byte buffer.

    The buffer is not zeroed, so memory that is never used is never touched. K and V go in and come out as
    [tokens, heads, head_dim], whatever the layout.
    """

    def __init__(
        self,
        layout: CacheLayout,
        num_pages: int,
        num_slots: int = 0,
        *window_pages: int,
        device: torch.device | str = "cpu",
        buffer: Tensor | None = None,
    ) -> None:
        if (fewest := min((num_pages, *window_pages))) < 1 or num_slots < 0:
            raise ValueError(f"a pool cannot have {fewest} pages and {num_slots} slots")
        self.counts = num_pages, num_slots, *window_pages  # the number of blocks in each group
        *starts, nbytes = layout.offsets(*self.counts)
        if buffer is None:
            buffer = torch.empty(nbytes, dtype=torch.uint8, device=device)
        elif buffer.dtype != torch.uint8 or buffer.stride() != (1,) or len(buffer) < nbytes:
            raise ValueError(f"buffer must be a flat uint8 tensor of at least {nbytes} bytes")
        self.layout, self.buffer = layout, buffer
        self.num_pages, self.num_slots = num_pages, num_slots
        self.device = buffer.device
        self.dtype: torch.dtype = getattr(torch, layout.dtype)

        self._blocks = [
            buffer[start : start + count * size].view(count, size)
            for start, count, size in zip(starts, self.counts, layout.block_bytes, strict=True)
        ]
        self._layers: list[tuple[PartSpec, Tensor]] = []
        # For each window, the columns of its pages that no part has taken yet.
        rest = dict(zip(layout.groups.windows, self._blocks[FIRST_WINDOW:], strict=True))
        rest[0] = self._blocks[PAGES]
        for part in layout.all_parts:
            if size := layout.part_bytes(part):
                own, rest[part.window] = rest[part.window][:, :size], rest[part.window][:, size:]
                shape = part.num_heads, part.num_layers, part.tensors, -1
                typed = own.view(getattr(torch, part.dtype)).unflatten(1, shape)
                self._layers += [(part, layer) for layer in typed.unbind(2)]
        self._states: dict[str, Tensor] = {}
        offset = 0
        for state in layout.states:
            columns = self._blocks[SLOTS][:, offset : offset + state.nbytes].view(getattr(torch, state.dtype))
            self._states[state.name] = columns.view(num_slots, *state.shape)
            offset += state.nbytes

    def layer(self, layer: int) -> Tensor:
        """Returns a strided view [pages, heads, tensors, entries * head_dim] of what a layer keeps in pages.

        For K and V that is [pages, kv_heads, 2, page_size * head_dim]. Layers are numbered in the order of
        the layout's parts, and the pages are those of the layer's own group.
        """
        if not 0 <= layer < len(self._layers):
            raise IndexError(f"no layer {layer}: the pool has {len(self._layers)} attention layers")
        return self._layers[layer][1]

    def state(self, name: str) -> Tensor:
        """Returns a strided view [slots, *shape] of one of the layout's states."""
        return self._states[name]

    def copy(self, page_copies: _Pairs = (), slot_copies: _Pairs = (), *window_copies: _Pairs) -> None:
        """Applies each group's (source, destination) copies in order: a destination may be a later source."""
        for group, copies in enumerate((page_copies, slot_copies, *window_copies)):
            blocks = self._blocks[group]
            for source, destination in copies:
                blocks[destination].copy_(blocks[source])

    def insert(self, layer: int, pages: Sequence[int], k: Tensor, v: Tensor, start: int = 0) -> None:
        """Writes one sequence's K and V for the positions from `start` on."""
        self._write(layer, *self._locate(layer, pages, start, start + len(k)), k, v)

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
        page, row = self._locate(layer, pages, 0, length)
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
        _, heads, tensors, items = self.layer(layer).shape
        if tensors != 2 or self._layers[layer][0].every != 1:
            raise ValueError(f"layer {layer} does not keep K and V for each token")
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

    def _locate(self, layer: int, pages: Sequence[int], start: int, end: int) -> tuple[Tensor, Tensor]:
        """Returns the page, and the row within that page, of each position from `start` to `end`."""
        size, count = self.layout.page_size, len(self.layer(layer))
        if not 0 <= start <= end <= len(pages) * size:
            raise ValueError(f"positions {start} to {end} do not lie in {len(pages)} pages of {size} tokens")
        if pages and not 0 <= min(pages) <= max(pages) < count:
            raise ValueError(f"page numbers must be from 0 to {count - 1}")
        positions = torch.arange(start, end, device=self.device)
        return torch.tensor(pages, dtype=torch.int64, device=self.device)[positions // size], positions % size

    def _write(self, layer: int, page: Tensor, row: Tensor, k: Tensor, v: Tensor) -> None:
        shape = (len(page), *self._heads(layer))
        if k.shape != shape or v.shape != shape:
            raise ValueError(f"K and V must be [tokens, heads, head_dim] = {shape}, not {k.shape}, {v.shape}")
        keys, values = self._by_token(layer)
        k, v = k.to(self.device, keys.dtype), v.to(self.device, keys.dtype)
        if self.layout.packed:
            keys[page, row] = k.unfold(2, 2, 2)
            values[page, row // 2, row % 2] = v
        else:
            keys[page, row] = k
            values[page, row] = v
