"""A manager with a real pool, and a fake model whose K, V and state are hashes of all earlier tokens."""

from itertools import accumulate

import torch

from cache_manager import CacheLayout, KVCacheManager, KVPool, PartSpec, StateSpec


def mix(state, token):
    return (state * 7919 + token + 1) % 1_000_003


def reference(tokens):
    """The model's output at each position."""
    return list(accumulate(tokens, mix, initial=0))[1:]


class Engine:
    def __init__(self, num_pages=16, page_size=4, num_slots=0, *, packed=False, **options):
        self.manager = KVCacheManager(num_pages, page_size, num_slots, **options)
        states = (StateSpec("hash", (2,), "float32"),) if num_slots else ()
        self.windows, self.chunk = self.manager.groups.windows, options.get("max_chunk", 1 << 30)
        parts = tuple(PartSpec(1, 1, 2, window=window) for window in self.windows)
        self.pool = KVPool(
            CacheLayout(1, 1, 2, page_size, "float32", packed, states, parts), *self.manager.counts
        )
        self.pool.buffer.view(torch.float32).fill_(torch.nan)

    def apply_copies(self):
        self.pool.copy(*self.manager.take_copies().by_group)

    def compute(self, allocation, end=None):
        """Continue from what the pool holds, so that a wrong cache gives a wrong result."""
        start = allocation.num_computed
        end = len(allocation.tokens) if end is None else end
        allocation.slide_windows(end)
        self.apply_copies()
        if end == start:
            return
        state = self.read_back(allocation)[-1] if start else 0
        outputs = list(accumulate(allocation.tokens[start:end], mix, initial=state))[1:]
        k = torch.tensor(outputs, dtype=torch.float32)[:, None, None].expand(-1, 1, 2)
        self.pool.insert(0, allocation.pages, k, -k, start)
        for layer, pages in enumerate(allocation.windows_between(start, end), 1):
            self.pool.insert(layer, pages, k + layer, -k, start % self.manager.page_size)
        if allocation.slot is not None:
            self.pool.state("hash")[allocation.slot] = torch.tensor([outputs[-1], end])
        allocation.mark_computed(end)

    def read_back(self, allocation):
        length = allocation.num_computed
        return self.read(allocation.pages, allocation.slot, length, allocation.windows_between(0, length))

    def read(self, pages, slot, length, window_pages=()):
        k, v = self.pool.gather(0, pages, length)
        assert torch.equal(k, -v)
        outputs = k[:, 0, 1].tolist()
        if slot is not None and length:
            assert self.pool.state("hash")[slot].tolist() == [outputs[-1], length]
        for layer, (window, held) in enumerate(zip(self.windows, window_pages, strict=False), 1):
            left = [0] * (self.manager.groups.pages_for(length) - len(held))
            assert len(left) * self.manager.page_size <= max(0, length - window)
            k, _ = self.pool.gather(layer, [*left, *held], length)
            assert (k[-window:, 0, 1] - layer).tolist() == outputs[-window:]
        return outputs

    def prefill(self, allocation):
        """Compute and publish as a scheduler does, and check the result."""
        while (start := allocation.num_computed) < len(allocation.tokens):
            snapshot = allocation.next_snapshot
            self.compute(allocation, min(snapshot or len(allocation.tokens), start + self.chunk))
            allocation.publish(snapshot=allocation.num_computed == snapshot)
        self.assert_right(allocation)

    def serve(self, prompt, reply=(), **options):
        """Run a whole request, and return its hit."""
        with self.manager.acquire(prompt, **options) as allocation:
            hit = allocation.num_computed
            self.prefill(allocation)
            for token in reply:
                allocation.extend([token])
                self.compute(allocation)
                if self.windows:
                    allocation.publish(snapshot=False)
            if reply:
                allocation.publish()
            self.assert_right(allocation)
        return hit

    def pull(self, source, allocation):
        """What a transport does: copy bytes, without asking whether they are still leased."""
        for remote, local in allocation.page_map.items():
            self.pool.layer(0)[local] = source.pool.layer(0)[remote]
        for remote, local in allocation.slot_map.items():
            self.pool.state("hash")[local] = source.pool.state("hash")[remote]
        for layer, pages in enumerate(allocation.block_maps[2:], 1):
            for remote, local in pages.items():
                self.pool.layer(layer)[local] = source.pool.layer(layer)[remote]

    def export(self, tokens, **options):
        with self.manager.acquire(tokens) as allocation:
            self.prefill(allocation)
            return allocation.export(**options)

    def assert_right(self, allocation):
        assert self.read_back(allocation) == reference(allocation.tokens[: allocation.num_computed])

    def assert_recovered(self):
        self.manager.check()
        assert self.manager.empty()
        self.serve([77, 78, 79])
        assert self.manager.empty()
