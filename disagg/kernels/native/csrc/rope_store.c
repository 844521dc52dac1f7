// Normalizes and rotates queries and keys, and writes keys and values to their pages.
#include "mrope.h"
#include "norm.h"
#include "pool.h"
#include "store.h"

enum { BLOCK_ROWS = 8 };

struct rope_store {
    struct pages pages;
    const float *rotary;           // [positions][cos, sin][half]
    const float *q_norm, *k_norm;  // [head_dim], or NULL
    long half;                     // half the number of rotated dimensions; 0 without RoPE
    double eps;
    long distance;   // between the two numbers of a rotary pair
    long kv_inputs;  // 2 if `qkv` has keys and values, 1 if its keys are the values too, 0 if it has neither
    long v_norm;     // whether values are normalized
    struct batch batch;
    struct mrope mrope;
    struct rows qkv;
    float *q;  // [rows][heads][head_dim]
};
EXPORT_SIZE(rope_store);

// Writes one head's query or key to `out`: normalized if `norm` is given, and then rotated.
static void prepare(const struct rope_store *r, float *restrict out, const float *x, const float *norm,
                    const float *angles) {
    if (norm)
        normalize(out, x, norm, r->pages.head_dim, r->eps);
    else
        memcpy(out, x, r->pages.head_dim * sizeof(float));
    rotate_pairs(out, angles, r->half, r->distance, 0);
}

// Returns one head's value: x itself, or its RMSNorm without weights, which is written to `out`.
static const float *value_of(const struct rope_store *r, float *restrict out, const float *x) {
    if (!r->v_norm) return x;
    long dim = r->pages.head_dim;
    float scale = 1 / sqrtf(sum_squares(x, dim) / dim + (float)r->eps);
    for (long i = 0; i < dim; i++) out[i] = x[i] * scale;
    return out;
}

static void store_rows(const void *job, long item, struct thread *thread) {
    const struct rope_store *r = job;
    const struct pages p = r->pages;
    long dim = p.head_dim, stored_heads = r->kv_inputs ? p.kv_heads : 0;
    float *key = thread->scratch, *mixed = key + dim;
    bf16 *rounded = (bf16 *)(mixed + dim);
    for (long row = item * BLOCK_ROWS; row < least(r->batch.rows, (item + 1) * BLOCK_ROWS); row++) {
        long position = r->batch.positions[row], token = position % p.page_size;
        long page = page_table_of(&r->batch, row)[position / p.page_size];
        const float *q = row_of(r->qkv, row), *k = q + p.heads * dim,
                    *v = r->kv_inputs == 2 ? k + p.kv_heads * dim : k;
        for (long h = 0; h < stored_heads; h++) {
            prefetch_bytes(keys_of(&p, page, h), p.page_size * dim * p.item_bytes);
            prefetch_bytes(values_of(&p, page, h) + token / 2 * dim * 2 * p.item_bytes,
                           dim * 2 * p.item_bytes);
        }
        const float *angles =
            angles_at(&r->mrope, r->rotary, r->half, position, own_offsets(&r->mrope, row), mixed);
        for (long h = 0; h < p.heads; h++)
            prepare(r, r->q + (row * p.heads + h) * dim, q + h * dim, r->q_norm, angles);
        for (long h = 0; h < stored_heads; h++) {
            prepare(r, key, k + h * dim, r->k_norm, angles);
            store_key(&p, keys_of(&p, page, h), token, key, rounded);
            store_value(&p, values_of(&p, page, h), token, value_of(r, key, v + h * dim), rounded);
        }
    }
}

EXPORT void rope_store(struct pool *pool, const struct rope_store *r) {
    pool->run(pool, store_rows, r, ceil_div(r->batch.rows, BLOCK_ROWS),
              3 * r->pages.head_dim * sizeof(float));
}
