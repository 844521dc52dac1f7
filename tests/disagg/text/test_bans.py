import numpy as np
import pytest

from disagg import SamplingParams
from disagg.errors import GrammarError
from disagg.text.grammar.bans import Bans, BanTable


def allowed(mask):
    return set(np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist())


def test_a_word_is_banned_only_after_its_beginning_in_the_answer():
    bans = Bans(BanTable(SamplingParams(bad_words=[[9], [1, 2, 3], [2, 4]]), 10), None)
    banned = [set(range(10)) - allowed(bans.mask([1, 2, 1, 2][:end], 2)) for end in (2, 3, 4)]
    assert banned == [{9}, {9}, {9, 3, 4}]
    bans.mask([7, 1], 1)
    assert [set(range(10)) - allowed(mask) for mask in bans.masks_after([2, 5])] == [{9, 3, 4}, {9}]


def test_bans_that_leave_nothing_fail():
    params = SamplingParams(allowed_token_ids=[1, 2], bad_words=[[1, 1]], stop_token_ids=[2], min_tokens=2)
    bans = Bans(BanTable(params, 10), None)
    assert allowed(bans.mask([0], 1)) == {1}
    assert bans.masks_after([1]) == []
    with pytest.raises(GrammarError, match="no token"):
        bans.mask([0, 1], 1)
