"""The invariants behind `KVCacheManager.check`, which recounts every reference to a page or slot."""

from collections import Counter
from collections.abc import Sequence
from operator import itemgetter

from cache_manager.allocation import Ledger, PageAllocation
from cache_manager.blocks import Blocks, Copies
from cache_manager.errors import CacheError
from cache_manager.index import Node, PrefixIndex, window_pages
from cache_manager.remote import slot_list
from cache_manager.table import PageTable
from cache_manager.tokens import pack


def audit(ledger: Ledger, held: list[Copies]) -> None:
    """Raises `CacheError` if an invariant is broken. `held` lists the copies taken and not yet released."""
    index = ledger.index
    holders: list[Sequence[Sequence[int]]] = [handle.by_group for handle in ledger.leases.handles.values()]
    for allocation in ledger.allocations:
        pages, *windows = (table.pages for table in allocation._holding.tables)
        holders.append([pages, slot_list(allocation.slot), *windows])
    for group, blocks in enumerate(index.by_group):
        counts = Counter(block for holder in holders if group < len(holder) for block in holder[group])
        _audit_blocks(blocks, counts, [pair for copies in held for pair in copies.by_group[group]])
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
    for node in nodes:
        _expect(node.pages or not node.parent, "a cached prefix has a page")
        _expect(all((node.windows or {}).values()), "a window with no page is forgotten")
    by_group: list[list[Sequence[int]]] = [[node.pages for node in nodes]]
    by_group.append([slot_list(node.slot) for node in nodes])
    by_group += [[window_pages(node, window) for node in nodes] for window in index.windows]
    for blocks, of_nodes in zip(index.by_group, by_group, strict=True):
        for held in of_nodes:
            _expect(len(held) < 2 or all(blocks.refs[block] for block in held), "only one twin is evictable")
        found = [(block, node) for node, held in zip(nodes, of_nodes, strict=True) for block in held]
        entries = [(block, node) for block, node in enumerate(blocks.entries) if node]
        _expect(entries == sorted(found, key=itemgetter(0)), f"cached {blocks.name} are in the tree, once")
    _expect(len(index.slots.idle) <= index.max_snapshots, "snapshots keep to their budget")


def _audit_allocation(index: PrefixIndex, allocation: PageAllocation) -> None:
    room, computed = allocation._holding.room, allocation.num_computed
    _expect(computed <= len(allocation.tokens) <= room, "every token has a position")
    _expect(allocation._holding.table.end == index.groups.pages_for(room), "every position has a page")
    _expect((allocation.slot is not None) == bool(index.slots.count), "a stateful sequence has a slot")
    writes = max(room, allocation._holding.private) > computed
    if writes:
        _expect(all(map(index.slots.private, slot_list(allocation.slot))), "a writer's slot is private")
    for table in allocation._holding.tables:
        _audit_table(index, allocation, table, writes=writes)


def _audit_table(index: PrefixIndex, allocation: PageAllocation, table: PageTable, *, writes: bool) -> None:
    size, computed = index.page_size, allocation.num_computed
    _expect(len(set(table.pages)) == len(table.pages), "every position has its own place")
    _expect(allocation._holding.private <= table.end * size, "what is known to be writable has pages")
    if not allocation._uncommitted:
        needed = table.first <= table.first_for(computed) and computed <= table.end * size
        _expect(needed, "a sequence holds the pages that it will read")
    if writes:
        writable = table.between(max(computed // size, table.published), table.end)
        _expect(all(map(table.blocks.private, writable)), "uncomputed positions lie in private pages")
    for number, page in enumerate(table.between(0, table.published), table.first):
        node = table.blocks.entries[page]
        key = pack(allocation.tokens[number * size : (number + 1) * size])
        _expect(node and (node.key, node.end) == (key, (number + 1) * size), "published pages match tokens")
