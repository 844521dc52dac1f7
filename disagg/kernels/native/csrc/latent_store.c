// Writes each token's normalized latent and rotated key to its page, and rotates the token's queries.
#include "norm.h"
#include "pool.h"
#include "store.h"

enum { BLOCK_ROWS = 8 };

struct latent_store {
    struct pages pages;
    const float *rotary;  // [positions][cos, sin][rotary_dim / 2], or NULL; rotary_dim is head_dim - rank
    const float *norm;    // [rank]
    double eps;
    struct batch batch;
    struct rows q, kv;  // [rows][heads][rotary_dim], and [rows][head_dim]
    float *out;         // [rows][heads][rotary_dim]
};
EXPORT_SIZE(latent_store);

static void store_rows(const void *job, long item, struct thread *thread) {
    const struct latent_store *s = job;
    const struct pages p = s->pages;
    long rotary_dim = p.head_dim - p.rank, half = s->rotary ? rotary_dim / 2 : 0;
    float *entry = thread->scratch;
    for (long row = item * BLOCK_ROWS; row < least(s->batch.rows, (item + 1) * BLOCK_ROWS); row++) {
        long position = s->batch.positions[row];
        char *cached = latent_of(&p, page_table_of(&s->batch, row), position);
        prefetch_bytes(cached, p.head_dim * p.item_bytes);

        float *q = s->out + row * p.heads * rotary_dim;
        memcpy(q, row_of(s->q, row), p.heads * rotary_dim * sizeof(float));
        for (long h = 0; h < p.heads; h++) rotate(q + h * rotary_dim, s->rotary, half, position);

        memcpy(entry, row_of(s->kv, row), p.head_dim * sizeof(float));
        normalize(entry, entry, s->norm, p.rank, s->eps);
        rotate(entry + p.rank, s->rotary, half, position);
        if (p.item_bytes == 1)
            for (long i = 0; i < p.head_dim; i++) cached[i] = narrow_to_fp8(entry[i]);
        else
            for (long i = 0; i < p.head_dim; i++) ((bf16 *)cached)[i] = narrow(entry[i]);
    }
}

EXPORT void latent_store(struct pool *pool, const struct latent_store *s) {
    pool->run(pool, store_rows, s, ceil_div(s->batch.rows, BLOCK_ROWS), s->pages.head_dim * sizeof(float));
}
