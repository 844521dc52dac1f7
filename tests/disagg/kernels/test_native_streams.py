"""The native kernels of hyper-connections and n-gram embeddings, against the reference."""

from dataclasses import replace

import pytest
import torch

from disagg.kernels.ngram import Hashing
from tests.disagg.kernels import native_sets
from tests.disagg.kernels.streams import (
    HASHING,
    SLOTS,
    SPANS,
    TABLES,
    batch_of,
    host_table,
    is_state,
    run_all,
)
from tests.linear_attn.cases import ints


@pytest.fixture(params=native_sets.SETS)
def kernels(request):
    return native_sets.load(request.param)


@pytest.mark.parametrize("trial", [None, [0, 0, 1, 1, 0]])
@pytest.mark.parametrize("table", TABLES)
def test_each_kernel_matches_the_reference(kernels, table, trial):
    batch = replace(batch_of(), trial=trial and ints(trial))
    found = run_all(kernels, batch, table=table)
    for name, expected in run_all(native_sets.REFERENCE, batch, table=table).items():
        native_sets.close(found[name], expected)
    assert torch.equal(found["injected"], found["injected by norm"])


def test_a_sequence_has_the_same_bits_alone(kernels):
    together = run_all(kernels, batch_of())
    for name, alone in run_all(kernels, batch_of(SPANS[-1:], SLOTS[-1:]), slice(19, None)).items():
        if is_state(name):
            assert torch.equal(alone[SLOTS[-1]], together[name][SLOTS[-1]]), name
        else:
            assert torch.equal(alone, together[name][19:]), name


def test_what_would_reach_outside_a_table_or_a_history_is_refused(kernels):
    with pytest.raises(ValueError, match="lacks rows"):
        kernels.ngram.table(host_table(), Hashing([3, 5], [116], 0))
    table = kernels.ngram.table(host_table(), HASHING)
    with pytest.raises(ValueError, match="at least 3 tokens"):
        kernels.ngram.embed(table, torch.zeros(6, 2, 1), batch_of())
    with pytest.raises(ValueError, match="slots"):
        kernels.ngram.embed(table, torch.zeros(5, 3, 1), batch_of())
