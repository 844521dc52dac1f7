import subprocess
import sys

import pytest
import torch

from cache_manager import CacheLayout, KVPool, PartSpec, StateSpec

STATES = (StateSpec("matrix", (2, 3), "float32"), StateSpec("window", (5,), "bfloat16"))
HEADS, DIM, SIZE = 3, 6, 4


@pytest.fixture(params=[False, True], ids=["plain", "packed"])
def pool(request):
    pool = KVPool(CacheLayout(2, HEADS, DIM, SIZE, "float32", request.param, STATES), 5, 3)
    pool.buffer.zero_()
    return pool


def numbered(tokens):
    return torch.arange(1.0, 2 * tokens * HEADS * DIM + 1).view(2, tokens, HEADS, DIM)


def test_bytes_lie_where_the_layout_says(pool):
    k, v = numbered(SIZE)
    pool.insert(1, [2], k, v)
    size = pool.layout.page_bytes
    page = pool.buffer[2 * size : 3 * size].view(torch.float32).view(HEADS, 2, 2, SIZE * DIM)
    for head in range(HEADS):
        for token in range(SIZE):
            for d in range(DIM):
                k_at = v_at = token * DIM + d
                if pool.layout.packed:
                    k_at, v_at = (d // 2 * SIZE + token) * 2 + d % 2, (token // 2 * DIM + d) * 2 + token % 2
                assert page[head, 1, 0, k_at] == k[token, head, d]
                assert page[head, 1, 1, v_at] == v[token, head, d]
    assert torch.equal(pool.layer(1)[2], page[:, 1])
    assert pool.buffer.view(torch.float32).count_nonzero() == 2 * k.numel()


def test_insert_append_and_gather_agree(pool):
    k, v = numbered(10)
    first, second = [4, 0, 2], [1]
    pool.insert(0, first, k[:3], v[:3])
    pool.insert(0, first, k[3:9], v[3:9], start=3)
    table = pool.page_table([first, second])
    assert table.dtype == torch.int32
    assert table.tolist() == [first, [1, 0, 0]]
    pool.append(0, table, [9, 0], k[[9, 5]], v[[9, 5]])
    assert torch.equal(torch.stack(pool.gather(0, first, 10)), torch.stack([k, v]))
    assert torch.equal(torch.stack(pool.gather(0, second, 1)), torch.stack([k[5:6], v[5:6]]))

    for paged, flat in zip(pool.keys_values(0), (k, v), strict=True):
        assert paged.shape == (HEADS, 5, SIZE, DIM)
        assert torch.equal(paged[:, first].flatten(1, 2)[:, :10], flat.transpose(0, 1))
        paged.zero_()
    assert pool.layer(0).any() == pool.layout.packed


def test_states_lie_back_to_back_and_copies_chain(pool):
    pool.state("matrix")[0] = 1.5
    pool.state("window")[0] = 2.5
    pool.layer(1)[3] = 7
    pool.copy([(3, 1), (1, 4)], [(0, 1), (1, 2)])
    slot = pool.buffer[pool.layout.slot_offset(5) + 2 * pool.layout.slot_bytes :]
    assert len(slot) == 64
    assert slot[:24].view(torch.float32).tolist() == [1.5] * 6
    assert slot[24:34].view(torch.bfloat16).tolist() == [2.5] * 5
    assert pool.layer(1)[:, 0, 0, 0].tolist() == [0, 7, 0, 7, 7]


def test_a_given_buffer_is_used_and_left_untouched():
    layout = CacheLayout(0, 0, 0, states=STATES)
    buffer = torch.full((layout.nbytes(9, 2) + 100,), 255, dtype=torch.uint8)
    pool = KVPool(layout, 9, 2, buffer=buffer)
    pool.copy([(0, 1)])
    assert pool.state("matrix").data_ptr() == buffer.data_ptr()
    assert (buffer == 255).all()


def test_views_follow_the_device():
    pool = KVPool(CacheLayout(1, 1, 2, states=STATES), 2, 0, device="meta")
    assert all(t.is_meta for t in (pool.layer(0), pool.state("window"), pool.page_table([[1]])))


@pytest.mark.parametrize("budget", [700, 5_000, 10**6 + 1])
@pytest.mark.parametrize("states", [(), STATES])
def test_split_fills_the_budget(budget, states):
    layout = CacheLayout(1, 1, 3, 5, states=states)
    pages, slots = layout.split(budget, tokens_per_sequence=50)
    assert layout.nbytes(pages, slots) <= budget < layout.nbytes(pages + 1, slots)
    assert (slots > 0) == bool(states)
    if states:
        assert pages / slots == pytest.approx(5, rel=1.1 if slots == 1 else 0.1)
        assert layout.split(budget, max_slots=1)[1] == 1


def test_split_without_attention():
    assert CacheLayout(0, 0, 0, states=STATES).split(640, tokens_per_sequence=64) == (40, 10)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda pool: CacheLayout(1, 1, 3, packed=True), "even"),
        (lambda pool: CacheLayout(1, 1, 2, dtype=torch.float32), "dtype must be"),
        (lambda pool: CacheLayout(0, 0, 0), "needs attention layers or states"),
        (lambda pool: CacheLayout(1, 1, 2, states=STATES[::-1]), "misaligned"),
        (lambda pool: CacheLayout(1, 1, 2, states=STATES[:1] * 2), "same name"),
        (lambda pool: pool.layout.split(10), "hold no sequence"),
        (lambda pool: KVPool(pool.layout, 6, 3, buffer=pool.buffer), "at least"),
        (lambda pool: pool.insert(0, [0], *numbered(5)), "do not lie in 1 pages"),
        (lambda pool: pool.insert(0, [-1], *numbered(1)), "page numbers"),
        (lambda pool: pool.insert(0, [0], *numbered(2).transpose(1, 2)), "tokens, heads, head_dim"),
        (lambda pool: pool.append(0, pool.page_table([[0]]), [0, 1], *numbered(2)), "as many positions"),
    ],
)
def test_misuse_is_named(pool, misuse, message):
    with pytest.raises(ValueError, match=message):
        misuse(pool)


def test_only_the_pool_needs_torch():
    code = "import sys, cache_manager; sys.exit('torch' in sys.modules or 'disagg' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("packed", [False, True])
def test_each_layer_has_its_own_heads(packed):
    more = PartSpec(1, 1, 6), PartSpec(1, 3, 4)
    pool = KVPool(CacheLayout(2, 2, 4, 2, "float32", packed, parts=more), 2)
    pool.buffer.fill_(255)
    written = [torch.rand(2, 4, heads, dim) for heads, dim in [(2, 4), (2, 4), (1, 6), (3, 4)]]
    for layer, (k, v) in enumerate(written):
        pool.insert(layer, [1, 0], k, v)
    for layer, both in enumerate(written):
        assert torch.equal(torch.stack(pool.gather(layer, [1, 0], 4)), both)
    assert not pool.buffer[: 2 * pool.layout.page_bytes].view(torch.float32).isnan().any()
