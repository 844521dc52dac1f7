"""Lets workers use a folder that was filled with a prediction layer if they have none, and the reverse.

The layer's K and V come last in each head of a page, and its hidden state last in a slot. A folder keeps the
sizes that it was made with. Blocks are converted as they are read and written: the model's own bytes are
copied, and the layer's are zeros. No token depends on those.
"""

import numpy as np

from cache_manager.groups import PAGES, SLOTS
from cache_manager.layout import aligned
from disagg.protocol.peers import PREDICTION_LAYER, CacheForm, runs_digest

_SIZES = ("page_bytes", "slot_bytes")
# The first release's name for its layer. It kept each entry one position earlier, and no hidden state.
_EARLIER_LAYER = "the one of mtp in its pages"
_MAX_STATE_BYTES = 1 << 20  # more than any model's hidden state takes


class Conversion:
    """Converts blocks between the workers' form and a folder's, which `model` and `block_bytes` describe."""

    def __init__(self, form: CacheForm, model: dict[str, str], block_bytes: list[int]) -> None:
        self.model, self.block_bytes = model, block_bytes
        [(self._heads, self._head_bytes)] = form.base_runs[PAGES]
        self._state_bytes = sum(heads * each for heads, each in form.base_runs[SLOTS])

    def copy(self, group: int, source: memoryview, target: memoryview) -> None:
        """Fills `target` from `source`, a block of the same group in the other form."""
        rows, shared = (self._heads, self._head_bytes) if group == PAGES else (1, self._state_bytes)
        given, filled = (np.frombuffer(each, np.uint8).reshape(rows, -1) for each in (source, target))
        filled[:, :shared] = given[:, :shared]
        filled[:, shared:] = 0


def find_conversion(form: CacheForm, ours: dict[str, str], theirs: dict[str, str]) -> Conversion | None:
    """Returns a conversion if a folder's model differs from the workers' in its prediction layer alone.

    `theirs` is the model in the folder's manifest, and `ours` describes the workers' without the sizes.
    """
    layer, sizes = theirs.get(PREDICTION_LAYER), [str(theirs.get(name)) for name in _SIZES]
    match form.base_runs:
        case [[(heads, head_bytes)], [_, *_] as states] if all(map(str.isdecimal, sizes)):
            page, slot = block_bytes = [*map(int, sizes)]
        case _:
            return None
    own_page, own_slot = heads * head_bytes, aligned(sum(count * each for count, each in states))
    fits = not page % heads and own_page <= page <= 2 * own_page and 0 <= slot - own_slot <= _MAX_STATE_BYTES
    expected = ours | {PREDICTION_LAYER: layer} | dict(zip(_SIZES, sizes, strict=True))
    if layer == _EARLIER_LAYER:  # that release's digest covers the layer too
        order = ours["layout"].rpartition(" ")[0]
        expected["layout"] = f"{order} {runs_digest([[(heads, page // heads)], states])}"
    same_model = {name: value for name, value in expected.items() if value} == theirs
    if not (fits and same_model) or layer == ours.get(PREDICTION_LAYER):
        return None
    return Conversion(form, {name: theirs[name] for name in theirs if name not in _SIZES}, block_bytes)
