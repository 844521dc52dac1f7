// One attention layer's view of the pages, and of the batch that uses them.
#pragma once

#include "simd.h"

// One layer's KV cache. In a page, a KV head's keys [head_dim / 2][page_size][2] are followed by its values
// [page_size / 2][head_dim][2]. So both are columns of pairs, the layout that tile.h multiplies.
//
// A latent cache has one KV head, whose page is [page_size][head_dim]. A token's entry is its key, and the
// entry's first `rank` numbers are its value.
struct pages {
    char *cache;
    long page_stride, head_stride;  // in bytes
    long heads, kv_heads, head_dim, page_size;
    long item_bytes;  // 2 for bf16, 1 for e4m3
    long rank;        // 0 unless the cache is a latent one
    long window;      // if positive, a token attends to itself and the `window - 1` tokens before it
    long first;       // 0, or 1 if no token attends to position 0
};

struct batch {
    long rows;
    const int32_t *positions, *sequences;  // [rows]
    const int32_t *page_table;             // [sequences][table_stride]
    long table_stride;
};

INLINE const int32_t *page_table_of(const struct batch *batch, long row) {
    return batch->page_table + batch->sequences[row] * batch->table_stride;
}

INLINE long value_dim(const struct pages *p) { return p->rank ? p->rank : p->head_dim; }

// Returns the first position that the token at `position` attends to.
INLINE long oldest_visible(const struct pages *p, long position) {
    return p->window && position >= p->window ? position - p->window + 1 : p->first;
}

INLINE char *keys_of(const struct pages *p, long page, long kv_head) {
    return p->cache + page * p->page_stride + kv_head * p->head_stride;
}

INLINE char *latent_of(const struct pages *p, const int32_t *page_table, uint32_t position) {
    uint32_t page_size = p->page_size;
    return keys_of(p, page_table[position / page_size], 0) +
           position % page_size * p->head_dim * p->item_bytes;
}

INLINE char *values_of(const struct pages *p, long page, long kv_head) {
    return keys_of(p, page, kv_head) + p->page_size * p->head_dim * p->item_bytes;
}
