"""The invariants behind `KVCacheManager.check`, which recounts every reference to a page or slot."""

from collections import Counter

from cache_manager.allocation import Ledger, PageAllocation
from cache_manager.blocks import Blocks, Copies
from cache_manager.errors import CacheError
from cache_manager.index import Node, PrefixIndex
from cache_manager.remote import slot_list
from cache_manager.tokens import pack


def audit(ledger: Ledger, held: list[Copies]) -> None:
    """Raises `CacheError` if an invariant is broken. `held` lists the copies taken and not yet released."""
    index = ledger.index
    holders = [(allocation.pages, allocation.slot) for allocation in ledger.allocations]
    leased = [(list(handle.pages), handle.slot) for handle in ledger.leases.handles.values()]
    pages = Counter(page for pages, _ in holders + leased for page in pages)
    slots = Counter(slot for _, slot in holders + leased if slot is not None)
    _audit_blocks(index.pages, pages, [pair for copies in held for pair in copies.pages])
    _audit_blocks(index.slots, slots, [pair for copies in held for pair in copies.slots])
    _audit_tree(index)
    for allocation in ledger.allocations:
        _audit_allocation(index, allocation)


def _expect(condition: object, invariant: str) -> None:
    if not condition:
        raise CacheError(f"broken invariant: {invariant}")


def _audit_blocks(blocks: Blocks[Node], holders: Counter[int], held: list[tuple[int, int]]) -> None:
    pins = Counter([*blocks.listed.values(), *(block for pair in held for block in pair)])
    refs = holders + pins
    _expect(pins == blocks.pins, f"pinned {blocks.name} are those of copies")
    _expect(refs == {b: n for b, n in enumerate(blocks.refs) if n}, f"{blocks.name} count their holders")
    everything = sorted([*blocks.free, *blocks.idle, *refs])
    _expect(everything == list(range(blocks.count)), f"{blocks.name} are free, evictable or in use")
    _expect(not any(blocks.entries[block] for block in blocks.free), f"free {blocks.name} are not cached")
    _expect(all(blocks.entries[block] for block in blocks.idle), f"evictable {blocks.name} are cached")
    _expect(all(block in refs for block in blocks.listed), "a listed copy has a reader")
    _expect(blocks.landing == {destination for _, destination in held}, "held copies are known")


def _audit_tree(index: PrefixIndex) -> None:
    nodes = list(index.roots.values())
    _expect(all(root.children for root in nodes), "a salt with nothing cached is forgotten")
    for parent in nodes:
        nodes += parent.children.values()
        tails = [node for node in parent.children.values() if node.end % index.page_size]
        _expect(len(tails) == parent.tails, "partial pages are counted")
        _expect(all(n.slot is not None and not n.children for n in tails), "a partial page is a snapshot's")
        for node in parent.children.values():
            in_use = all(index.pages.refs[page] for page in node.pages)
            _expect(len(node.pages) == 1 or (node.pages and in_use), "a prefix keeps one evictable page")
    pages = sorted(((page, node) for node in nodes for page in node.pages), key=lambda pair: pair[0])
    slots = sorted(((node.slot, node) for node in nodes if node.slot is not None), key=lambda pair: pair[0])
    for blocks, found in ((index.pages, pages), (index.slots, slots)):
        entries = [(block, node) for block, node in enumerate(blocks.entries) if node]
        _expect(entries == found, f"cached {blocks.name} are in the tree, once")
    _expect(len(index.slots.idle) <= index.max_snapshots, "snapshots keep to their budget")


def _audit_allocation(index: PrefixIndex, allocation: PageAllocation) -> None:
    size, room = index.page_size, allocation._room
    tokens, pages, computed = allocation.tokens, allocation.pages, allocation.num_computed
    _expect(computed <= len(tokens) <= room, "every token has a position")
    _expect(len(set(pages)) == len(pages) == -(-room // size), "every position has its own place")
    _expect((allocation.slot is not None) == bool(index.slots.count), "a stateful sequence has a slot")
    if room > computed:
        writable = pages[max(computed // size, allocation._published) :]
        _expect(all(map(index.pages.private, writable)), "uncomputed positions lie in private pages")
        _expect(all(map(index.slots.private, slot_list(allocation.slot))), "a writer's slot is private")
    for number, page in enumerate(pages[: allocation._published]):
        node = index.pages.entries[page]
        key = pack(tokens[number * size : (number + 1) * size])
        _expect(node and (node.key, node.end) == (key, (number + 1) * size), "published pages match tokens")
