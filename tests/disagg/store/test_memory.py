"""How a store divides its memory among the groups of the cache."""

import pytest

from cache_manager import Groups
from disagg.protocol.identity import ModelIdentity
from disagg.protocol.peers import CacheForm
from disagg.store.store import _divide


@pytest.mark.parametrize(("max_model_len", "share"), [(4096, 1), (16_384, 1 / 2), (131_072, 1 / 4)])
def test_a_window_gets_more_of_the_pages_if_the_context_is_short(max_model_len, share):
    form = CacheForm(
        ModelIdentity("model", None, {}, None, None),
        {},
        Groups(16, windows=(4096,)),
        [],
        False,
        max_model_len,
    )
    pages, _, window_pages = _divide(2**30, form, [2**16, 0, 2**16])
    assert window_pages == pytest.approx(share * pages, abs=1)
