// Normalizes and rotates queries and keys, and writes keys and values to their pages.
#include "mrope.h"
#include "norm.h"
#include "pool.h"
#include "store.h"

enum { BLOCK_ROWS = 8, ROWS_AHEAD = 2 };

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
INLINE void prepare(const struct rope_store *r, float *out, const float *x, const float *norm,
                    const float *angles) {
    long dim = r->pages.head_dim;
    if (norm)
        normalize(out, x, norm, dim, r->eps);
    else if (2 * r->half < dim)
        memcpy(out, x, dim * sizeof(float));
    rotate_pairs(out, norm ? out : x, angles, r->half, r->distance);
}

// Returns one head's value: x itself, or its RMSNorm without weights, which is written to `out`.
static const float *value_of(const struct rope_store *r, float *restrict out, const float *x) {
    if (!r->v_norm) return x;
    long dim = r->pages.head_dim;
    float scale = 1 / sqrtf(sum_squares(x, dim) / dim + (float)r->eps);
    for (long i = 0; i < dim; i++) out[i] = x[i] * scale;
    return out;
}

// Prefetches what a row reads and writes. Its pages are seldom in any cache, and its inputs and its queries'
// memory are often in another core's. A page's keys are interleaved, so they are fetched for the first of a
// sequence's rows in that page, or if `always`.
static void prefetch_row(const struct rope_store *r, long row, bool always) {
    const struct pages *p = &r->pages;
    long position = r->batch.positions[row], token = position % p->page_size;
    long page = page_table_of(&r->batch, row)[position / p->page_size];
    long head_bytes = p->head_dim * p->item_bytes, query_floats = p->heads * p->head_dim;
    bool new_page = always || !token || r->batch.sequences[row - 1] != r->batch.sequences[row];
    for (long h = 0; r->kv_inputs && h < p->kv_heads; h++) {
        if (new_page) prefetch_to_write(keys_of(p, page, h), p->page_size * head_bytes);
        prefetch_to_write(values_of(p, page, h) + token / 2 * 2 * head_bytes, 2 * head_bytes);
    }
    long input_floats = query_floats + r->kv_inputs * p->kv_heads * p->head_dim;
    prefetch_bytes(row_of(r->qkv, row), input_floats * sizeof(float));
    prefetch_to_write(r->q + row * query_floats, query_floats * sizeof(float));
}

static void store_rows(const void *job, long item, struct thread *thread) {
    const struct rope_store *r = job;
    const struct pages p = r->pages;
    long dim = p.head_dim, stored_heads = r->kv_inputs ? p.kv_heads : 0;
    float *key = thread->scratch, *mixed = key + dim;
    bf16 *rounded = (bf16 *)(mixed + dim);
    long first = item * BLOCK_ROWS, end = least(r->batch.rows, first + BLOCK_ROWS);
    if (thread->memo != item)  // the memo names the item whose rows have been prefetched
        for (long row = first; row < least(end, first + ROWS_AHEAD); row++)
            prefetch_row(r, row, row == first);
    thread->memo = item + 1;
    for (long row = first; row < end; row++) {
        if (row + ROWS_AHEAD < r->batch.rows) prefetch_row(r, row + ROWS_AHEAD, false);
        long position = r->batch.positions[row], token = position % p.page_size;
        long page = page_table_of(&r->batch, row)[position / p.page_size];
        const float *q = row_of(r->qkv, row), *k = q + p.heads * dim,
                    *v = r->kv_inputs == 2 ? k + p.kv_heads * dim : k;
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
