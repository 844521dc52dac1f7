// How attention reads a sequence's keys and values: a block of tokens at a time, in place where it can.
//
// Key blocks end at multiples of KEY_BLOCK, and groups at multiples of LANES, whichever rows read them. With
// a window, the first block starts at the group of the oldest visible token.
#pragma once

#include "fp8.h"
#include "pages.h"
#include "tile.h"

enum {
    KEY_BLOCK = 256,
    GROUPS = KEY_BLOCK / LANES,  // a group is LANES consecutive tokens
};

// The addresses of a key block's keys and values. Each group is read in its page, or from a copy.
struct block {
    const pair *keys[GROUPS];    // [head_dim / 2][key_stride]
    const pair *values[GROUPS];  // [LANES / 2][value_stride]
    long key_stride, value_stride;
};

// The tokens of one KV head that a work item reads, and its scratch for copies of them.
struct item {
    const struct pages *pages;
    const int32_t *page_table;
    long kv_head;
    long oldest,
        length;     // some row attends to each position from `oldest` to `length - 1`, and none to another
    long width;     // head_dim, padded for both chunks and panels
    pair *copies;   // [GROUPS][keys, values][LANES / 2 * width]
    pair *widened;  // for an e4m3 cache: the current key block's pages in bf16, from `first_page` on
    long first_page;
};

INLINE long greatest(long a, long b) { return a > b ? a : b; }
INLINE long first_block_start(long oldest) { return oldest - oldest % LANES; }
INLINE long block_end(long start) { return start - start % KEY_BLOCK + KEY_BLOCK; }
INLINE long padded_width(const struct pages *p) { return round_up(round_up(p->head_dim, CHUNK), PANEL); }

// The number of pairs in one KV head's keys and values, in one page.
INLINE long page_pairs(const struct pages *p) { return p->page_size * p->head_dim / (p->rank ? 2 : 1); }
INLINE long widened_pairs(const struct pages *p) {
    if (p->rank) return 0;
    return p->item_bytes == 1 ? round_up((KEY_BLOCK / p->page_size + 2) * page_pairs(p), CACHE_LINE) : 0;
}

// Returns the bf16 keys of the page that holds `token`, which must lie in the current key block.
INLINE const pair *keys_at(const struct item *it, long token) {
    const struct pages *p = it->pages;
    if (p->item_bytes == 1) return it->widened + (token / p->page_size - it->first_page) * page_pairs(p);
    return (const pair *)keys_of(p, it->page_table[token / p->page_size], it->kv_head);
}

INLINE const pair *values_at(const struct item *it, long token) {
    return keys_at(it, token) + it->pages->page_size * it->pages->head_dim / 2;
}

static void widen_pages(struct item *it, long start) {
    const struct pages *p = it->pages;
    it->first_page = greatest(start, it->oldest) / p->page_size;
    for (long page = it->first_page; page * p->page_size < least(block_end(start), it->length); page++)
        widen_fp8((bf16 *)keys_at(it, page * p->page_size),
                  (const uint8_t *)keys_of(p, it->page_table[page], it->kv_head), 2 * page_pairs(p));
}

static const pair *copy_keys(const struct item *it, long first, pair *to) {
    const struct pages *p = it->pages;
    for (long t = greatest(first, it->oldest); t < least(first + LANES, it->length); t++) {
        const pair *keys = keys_at(it, t);
        for (long i = 0; i < p->head_dim / 2; i++)
            to[i * LANES + t - first] = keys[i * p->page_size + t % p->page_size];
    }
    return to;
}

// Returns a mask for the pairs of values of the tokens `t` and `t + 1`. It clears a token that no row attends
// to: that token's entry may be NaN, which a zero weight would not hide.
INLINE pair visible_halves(const struct item *it, long t) {
    bool low = it->oldest <= t && t < it->length, high = it->oldest <= t + 1 && t + 1 < it->length;
    return (low ? 0xffff : 0) | (high ? 0xffff0000 : 0);
}

// Copies the values of the group at token `first`, with zeros for the tokens that no row attends to.
static const pair *copy_values(const struct item *it, long first, pair *to, long stride) {
    const struct pages *p = it->pages;
    long dim = p->head_dim;
    memset(to, 0, LANES / 2 * stride * sizeof(pair));
    for (long t = greatest(first, it->oldest / 2 * 2); t < least(first + LANES, it->length); t += 2) {
        const pair *values = values_at(it, t);
        const pair *from = values + t % p->page_size / 2 * dim, keep = visible_halves(it, t);
        for (long i = 0; i < dim; i++) to[(t - first) / 2 * stride + i] = from[i] & keep;
    }
    return to;
}

// Fills `b` for the key block at token `start`, and copies the groups that cannot be read in place.
static void locate(const struct item *it, long start, struct block *b) {
    const struct pages *p = it->pages;
    bool in_place = p->page_size % LANES == 0 && p->head_dim % LANES == 0;
    b->key_stride = in_place ? p->page_size : LANES;
    b->value_stride = round_up(p->head_dim, LANES);
    for (long g = 0, first = start; first < least(block_end(start), it->length); g++, first += LANES) {
        long token = first % p->page_size;
        pair *copy = it->copies + g * LANES * it->width, *value_copy = copy + LANES / 2 * it->width;
        b->keys[g] = in_place ? keys_at(it, first) + token : copy_keys(it, first, copy);
        if (in_place && it->oldest <= first && first + LANES <= it->length)
            b->values[g] = values_at(it, first) + token / 2 * p->head_dim;
        else
            b->values[g] = copy_values(it, first, value_copy, b->value_stride);
    }
}
