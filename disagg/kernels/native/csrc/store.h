// What the kernels that fill pages share: the rotation, and the writing of one token's key or value.
#pragma once

#include "fp8.h"
#include "pages.h"

// Writes the first `half` pairs (i, i + distance) of x to `out`, rotated by `angles` [cos, sin][half]. `out`
// may be `x` itself.
INLINE void rotate_pairs(float *out, const float *x, const float *angles, long half, long distance) {
    for (long i = 0; i < half; i += LANES) {
        long left = half - i;
        vec a = load_part(x + i, left), b = load_part(x + distance + i, left);
        vec c = load_part(angles + i, left), s = load_part(angles + half + i, left);
        store_part(out + i, a * c - b * s, left);
        store_part(out + distance + i, b * c + a * s, left);
    }
}

// Rotates the first 2 * half numbers of x, in place. `rotary` is [positions][cos, sin][half].
INLINE void rotate(float *x, const float *rotary, long half, long position) {
    rotate_pairs(x, x, rotary + position * 2 * half, half, half);
}

// Writes the key of a page's token number `token`. `rounded` is scratch for head_dim numbers.
INLINE void store_key(const struct pages *p, char *keys, long token, const float *key, bf16 *rounded) {
    long dim = p->head_dim, page_size = p->page_size;
    if (p->item_bytes == 1) {
        for (long i = 0; i < dim; i++)
            keys[i / 2 * page_size * 2 + token * 2 + i % 2] = narrow_to_fp8(key[i]);
        return;
    }
    for (long i = 0; i < dim; i++) rounded[i] = narrow(key[i]);
    for (long i = 0; i < dim; i += 2)
        memcpy((bf16 *)keys + token * 2 + i * page_size, rounded + i, 2 * sizeof(bf16));
}

// Writes the value of a page's token number `token`. `rounded` is scratch for head_dim numbers.
INLINE void store_value(const struct pages *p, char *values, long token, const float *value, bf16 *rounded) {
    long dim = p->head_dim, first = token / 2 * dim * 2 + token % 2;
    if (p->item_bytes == 1) {
        for (long i = 0; i < dim; i++) values[first + 2 * i] = narrow_to_fp8(value[i]);
        return;
    }
    for (long i = 0; i < dim; i++) rounded[i] = narrow(value[i]);
    for (long i = 0; i < dim; i++) ((bf16 *)values)[first + 2 * i] = rounded[i];
}
