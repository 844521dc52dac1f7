// The input of a vision tower's attention layer.
#pragma once

#include "simd.h"

// The queries, keys and values of one image's patches.
struct patches {
    long count, heads, kv_heads, head_dim;
    struct rows qkv;  // [count][heads + 2 * kv_heads][head_dim]
};

// Returns one head of a patch. The key heads are numbered after the query heads, and the value heads last.
INLINE float *head_of(const struct patches *p, long patch, long head) {
    return row_of(p->qkv, patch) + head * p->head_dim;
}
