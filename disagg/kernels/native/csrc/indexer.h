// One indexer's view of the pages.
#pragma once

#include "pages.h"

// One layer's indexer. A page holds its keys as [page_size / every][head_dim].
struct index {
    bf16 *keys;
    long page_stride;  // in numbers
    long heads, head_dim, page_size;
    long every;  // the tokens in a group
    long top;    // the groups that a row chooses
};

INLINE bf16 *key_of(const struct index *x, const int32_t *page_table, long group) {
    long per_page = x->page_size / x->every;
    return x->keys + page_table[group / per_page] * x->page_stride + group % per_page * x->head_dim;
}
