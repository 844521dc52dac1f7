"""A worker's cache at a simulation's scale: it holds as many sequences as the real one, of as many bytes."""

from typing import NamedTuple

from cache_manager import Groups
from disagg.planning.profiles import Profile
from disagg.planning.scale import Scale
from disagg.planning.workload import Workload

# Rounding to simulated pages must not shut out a request that the real pool holds.
_SPARE_PAGES = 4


class ScaledPool(NamedTuple):
    """The sizes of a simulated worker's cache."""

    num_pages: int
    windows: dict[int, int]  # the number of pages of each window, by its number of simulated tokens
    block_bytes: list[int]  # for each group


def scaled_pool(profile: Profile, load: Workload, scale: Scale) -> ScaledPool:
    layout, groups = profile.layout, Groups(scale.page_size)
    page_bytes, slot_bytes, *window_bytes = layout.block_bytes
    longest = load.longest // scale.page_tokens + _SPARE_PAGES
    num_pages = max(profile.cache_tokens // scale.page_tokens, longest)
    pool = ScaledPool(num_pages, {}, [page_bytes * scale.page_tokens // layout.page_size, slot_bytes])
    for (real, pages), nbytes in zip(profile.windows.items(), window_bytes, strict=True):
        window = max(scale.tokens(real), max(pool.windows, default=0) + 1)  # two windows must stay distinct
        # A simulated page may be longer than the window, and a sequence holds a page beyond its window. So a
        # page stands for `weight` real ones: as many as give a typical stream what it really holds.
        held = min(groups.pages_for(scale.tokens(load.context)), groups.pages_for(window) + 1)
        weight = min(layout.groups.pages_for(load.context), layout.groups.pages_for(real) + 1) / held
        peak = groups.peak_pages(window, scale.tokens(profile.chunk))
        pool.windows[window] = max(int(pages / weight), min(peak, longest))
        pool.block_bytes.append(round(nbytes * weight))
    return pool
