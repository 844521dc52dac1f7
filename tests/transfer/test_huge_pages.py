"""A pool on the host gets huge pages where it is about to be written, and nowhere else."""

import os
import platform
from pathlib import Path

import numpy as np
import pytest

from transfer import Endpoint, TransferError, allocate
from transfer.huge_pages import HUGE_PAGE

_SETTING = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled")
needs_huge_pages = pytest.mark.skipif(
    tuple(map(int, platform.release().split(".")[:2])) < (6, 1)
    or not _SETTING.exists()
    or "[deny]" in _SETTING.read_text(),
    reason="Linux gives shared memory no huge pages here",
)
PAGES = 8
# One byte in every other huge page. Linux may refuse any single one, so the tests ask for several.
SCATTERED = np.array([[page * HUGE_PAGE + 5000, 1] for page in range(0, PAGES, 2)])


def taken(memory):
    return os.fstat(memory.fd).st_blocks * 512


@needs_huge_pages
def test_prepared_ranges_get_huge_pages_also_after_a_release():
    memory = allocate(PAGES * HUGE_PAGE)
    for _ in range(2):
        assert taken(memory) == 0
        memory.prepare(SCATTERED)
        assert HUGE_PAGE <= taken(memory) <= len(SCATTERED) * HUGE_PAGE
        memory.release()


@needs_huge_pages
def test_a_pull_gets_huge_pages():
    source, receiver = allocate(4096), allocate(PAGES * HUGE_PAGE)
    with Endpoint(source, "shm") as theirs, Endpoint(receiver, "shm") as ours:
        theirs.grant(1, [[0, 1]])
        ours.pull(theirs.address, 1, [[0, *row] for row in SCATTERED]).result()
    assert HUGE_PAGE <= taken(receiver) <= len(SCATTERED) * HUGE_PAGE


@pytest.mark.parametrize("nbytes", [100, HUGE_PAGE, 2 * HUGE_PAGE + 100])
def test_preparing_changes_no_byte(nbytes):
    memory = allocate(nbytes)
    expected = np.zeros(nbytes, np.uint8)
    for at in (0, nbytes // 2, nbytes - 1):
        memory.array[at] = expected[at] = 7
    memory.prepare(np.array([[nbytes - 1, 1], [0, nbytes]]))
    assert np.array_equal(memory.array, expected)


@pytest.mark.parametrize("ranges", [[[0, 1]], np.array([[0, 1]], np.uint64)])
def test_ranges_are_any_rows_of_integers(ranges):
    memory = allocate(PAGES * HUGE_PAGE)
    memory.prepare(ranges)
    assert 0 < taken(memory) <= HUGE_PAGE


@pytest.mark.parametrize("ranges", [[], [[5, 0]]])
def test_empty_ranges_take_no_memory(ranges):
    memory = allocate(HUGE_PAGE)
    memory.prepare(np.array(ranges, np.int64))
    assert taken(memory) == 0


@pytest.mark.parametrize("offset", [-3 * HUGE_PAGE, PAGES * HUGE_PAGE])
def test_a_range_outside_the_pool_is_refused(offset):
    with pytest.raises(TransferError, match="outside"):
        allocate(PAGES * HUGE_PAGE).prepare(np.array([[offset, 1]]))


def test_a_pool_outlives_its_memory_object_while_a_tensor_views_it():
    tensor = allocate(HUGE_PAGE).tensor
    assert tensor.fill_(1).sum() == HUGE_PAGE


def test_a_peer_that_overstates_its_size_is_not_mapped():
    memory = allocate(4096)
    with pytest.raises(TransferError, match="smaller than the 8192 bytes"):
        memory.attach(memory.share(), 8192)
