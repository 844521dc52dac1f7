// How attention reads a key block of a latent cache. A page holds its entries one after another, so sparse
// attention touches no entry that it did not choose. Each group of entries is copied into the order of keys,
// and into the order of values.
#pragma once

#include "chosen.h"
#include "key_block.h"

typedef pair four_pairs __attribute__((vector_size(4 * sizeof(pair)), aligned(sizeof(pair))));

// Returns the bytes of scratch that `gather_latents` needs, for one group's entries in bf16.
INLINE long gathering_bytes(const struct pages *p) {
    return p->rank ? round_up(LANES * p->head_dim * sizeof(bf16), CACHE_LINE) : 0;
}

// Returns the entry at a `place` among the `chosen` tokens, or if that is NULL the entry at that position.
INLINE const char *entry_at(const struct item *it, const struct chosen *chosen, long place) {
    return latent_of(it->pages, it->page_table, chosen ? position_of(chosen, place) : place);
}

INLINE four_pairs zip_low(four_pairs a, four_pairs b) { return (four_pairs){a[0], b[0], a[1], b[1]}; }
INLINE four_pairs zip_high(four_pairs a, four_pairs b) { return (four_pairs){a[2], b[2], a[3], b[3]}; }

// Writes four entries as four adjacent columns of `keys` [pairs][LANES].
INLINE void transpose_keys(pair *keys, const bf16 *const entries[4], long pairs) {
    long i = 0;
    for (; i + 4 <= pairs; i += 4) {
        four_pairs x[4];
        UNROLL for (int t = 0; t < 4; t++) x[t] = *(const four_pairs *)(entries[t] + 2 * i);
        four_pairs even = zip_low(x[0], x[2]), odd = zip_low(x[1], x[3]);
        *(four_pairs *)(keys + i * LANES) = zip_low(even, odd);
        *(four_pairs *)(keys + (i + 1) * LANES) = zip_high(even, odd);
        even = zip_high(x[0], x[2]), odd = zip_high(x[1], x[3]);
        *(four_pairs *)(keys + (i + 2) * LANES) = zip_low(even, odd);
        *(four_pairs *)(keys + (i + 3) * LANES) = zip_high(even, odd);
    }
    for (; i < pairs; i++)
        for (int t = 0; t < 4; t++) memcpy(keys + i * LANES + t, entries[t] + 2 * i, sizeof(pair));
}

INLINE void pair_values(bf16 *restrict values, const bf16 *restrict low, const bf16 *restrict high,
                        long rank) {
    for (long i = 0; i < rank; i++) values[2 * i] = low[i], values[2 * i + 1] = high[i];
}

// Fills `b` for the key block at `start`, which with `chosen` tokens is a place among them. Beyond the item's
// length the block gets zeros: an entry there may be NaN, which a zero weight would not hide.
static void gather_latents(const struct item *it, const struct chosen *chosen, long start, bf16 *scratch,
                           struct block *b) {
    const struct pages *p = it->pages;
    long dim = p->head_dim;
    b->key_stride = LANES;
    b->value_stride = round_up(p->rank, LANES);
    for (long g = 0, first = start; first < least(block_end(start), it->length); g++, first += LANES) {
        const bf16 *entries[LANES];
        for (long t = 0; t < LANES; t++) {
            entries[t] = scratch + t * dim;
            if (first + t >= it->length)
                memset(scratch + t * dim, 0, dim * sizeof(bf16));
            else if (p->item_bytes == 1)
                widen_fp8(scratch + t * dim, (const uint8_t *)entry_at(it, chosen, first + t), dim);
            else
                entries[t] = (const bf16 *)entry_at(it, chosen, first + t);
        }
        pair *keys = it->copies + g * LANES * it->width, *values = keys + LANES / 2 * it->width;
        for (long t = 0; t < LANES; t += 4) transpose_keys(keys + t, entries + t, dim / 2);
        for (long t = 0; t < LANES; t += 2)
            pair_values((bf16 *)(values + t / 2 * b->value_stride), entries[t], entries[t + 1], p->rank);
        b->keys[g] = keys, b->values[g] = values;
    }
}
