// Normalizes and rotates queries and keys, and writes keys and values to their pages.
#include "fp8.h"
#include "norm.h"
#include "pages.h"
#include "pool.h"

enum { BLOCK_ROWS = 8 };

struct rope_store {
    struct pages pages;
    const float *rotary;           // [positions][cos, sin][half]
    const float *q_norm, *k_norm;  // [head_dim], or NULL
    long half;                     // half the number of rotated dimensions; 0 without RoPE
    double eps;
    struct batch batch;
    struct rows qkv;
    float *q;  // [rows][heads][head_dim]
};
EXPORT_SIZE(rope_store);

// Writes one head's query or key to `out`: normalized if `norm` is given, and then rotated.
static void prepare(const struct rope_store *r, float *restrict out, const float *x, const float *norm,
                    long position) {
    long half = r->half;
    if (norm)
        normalize(out, x, norm, r->pages.head_dim, r->eps);
    else
        memcpy(out, x, r->pages.head_dim * sizeof(float));
    const float *cos = r->rotary + position * 2 * half, *sin = cos + half;
    for (long i = 0; i < half; i += LANES) {
        long left = half - i;
        vec a = load_part(out + i, left), b = load_part(out + half + i, left);
        vec c = load_part(cos + i, left), s = load_part(sin + i, left);
        store_part(out + i, a * c - b * s, left);
        store_part(out + half + i, b * c + a * s, left);
    }
}

static void store_bf16(const struct pages *p, bf16 *keys, const float *key, const float *value, long token,
                       bf16 *rounded) {
    long dim = p->head_dim;
    for (long i = 0; i < dim; i++) rounded[i] = narrow(key[i]);
    for (long i = 0; i < dim; i++) rounded[dim + i] = narrow(value[i]);
    bf16 *values = keys + p->page_size * dim + token / 2 * dim * 2 + token % 2;
    for (long i = 0; i < dim; i += 2)
        memcpy(keys + token * 2 + i * p->page_size, rounded + i, 2 * sizeof(bf16));
    for (long i = 0; i < dim; i++) values[2 * i] = rounded[dim + i];
}

static void store_fp8(const struct pages *p, uint8_t *keys, const float *key, const float *value,
                      long token) {
    uint8_t *values = keys + p->page_size * p->head_dim + token / 2 * p->head_dim * 2 + token % 2;
    for (long i = 0; i < p->head_dim; i++) {
        keys[i / 2 * p->page_size * 2 + token * 2 + i % 2] = narrow_to_fp8(key[i]);
        values[2 * i] = narrow_to_fp8(value[i]);
    }
}

static void store_rows(const void *job, long item, struct thread *thread) {
    const struct rope_store *r = job;
    const struct pages p = r->pages;
    long dim = p.head_dim;
    float *key = thread->scratch;
    for (long row = item * BLOCK_ROWS; row < least(r->batch.rows, (item + 1) * BLOCK_ROWS); row++) {
        long position = r->batch.positions[row], token = position % p.page_size;
        long page = page_table_of(&r->batch, row)[position / p.page_size];
        const float *q = row_of(r->qkv, row), *k = q + p.heads * dim, *v = k + p.kv_heads * dim;
        for (long h = 0; h < p.kv_heads; h++) {
            prefetch_bytes(keys_of(&p, page, h), p.page_size * dim * p.item_bytes);
            prefetch_bytes(values_of(&p, page, h) + token / 2 * dim * 2 * p.item_bytes,
                           dim * 2 * p.item_bytes);
        }
        for (long h = 0; h < p.heads; h++)
            prepare(r, r->q + (row * p.heads + h) * dim, q + h * dim, r->q_norm, position);
        for (long h = 0; h < p.kv_heads; h++) {
            prepare(r, key, k + h * dim, r->k_norm, position);
            if (p.item_bytes == 1)
                store_fp8(&p, (uint8_t *)keys_of(&p, page, h), key, v + h * dim, token);
            else
                store_bf16(&p, (bf16 *)keys_of(&p, page, h), key, v + h * dim, token, (bf16 *)(key + dim));
        }
    }
}

EXPORT void rope_store(struct pool *pool, const struct rope_store *r) {
    pool->run(pool, store_rows, r, ceil_div(r->batch.rows, BLOCK_ROWS),
              2 * r->pages.head_dim * sizeof(float));
}
