// The indexer of sparse attention: it prepares the queries, and caches one key for each group of tokens.
#include "indexer.h"

#include "mrope.h"
#include "norm.h"
#include "pool.h"
#include "store.h"

enum { BLOCK_ROWS = 8 };

// Each sequence's latest raw keys, the oldest first.
struct recent {
    long sequences;
    const int32_t *starts, *slots, *fresh, *trial;  // as in Python's `Batch`; `trial` may be NULL
    bf16 *state;                                    // [slots][count][head_dim]
    long slot_stride, count;
};

INLINE bf16 *slot_of(const struct recent *recent, long sequence) {
    return recent->state + recent->slots[sequence] * recent->slot_stride;
}

struct pool_store {
    struct index index;
    const float *rotary;           // [positions][cos, sin][half]
    const float *q_norm, *k_norm;  // [head_dim]
    long half;
    double eps;
    struct batch batch;
    struct mrope mrope;
    struct recent recent;
    struct rows qk;  // [rows][heads + 1][head_dim]
    float *q;        // [rows][heads][head_dim]
};
EXPORT_SIZE(pool_store);

// Writes the key of the group that ends at `row`. `mean` and `mixed` are scratch for head_dim numbers each.
static void store_group(const struct pool_store *s, long row, float *mean, float *mixed) {
    const struct index *x = &s->index;
    long dim = x->head_dim, sequence = s->batch.sequences[row], start = s->recent.starts[sequence];
    long group = s->batch.positions[row] / x->every, first = group * x->every;
    memset(mean, 0, dim * sizeof(float));
    for (long member = row + 1 - x->every; member <= row; member++) {
        if (member < start) {
            const bf16 *raw = slot_of(&s->recent, sequence) + (s->recent.count - (start - member)) * dim;
            for (long i = 0; i < dim; i++) mean[i] += widen(raw[i]);
        } else {
            const float *raw = row_of(s->qk, member) + x->heads * dim;
            for (long i = 0; i < dim; i++) mean[i] += widen(narrow(raw[i]));
        }
    }
    for (long i = 0; i < dim; i++) mean[i] /= x->every;
    normalize(mean, mean, s->k_norm, dim, s->eps);
    const int32_t *offsets = group_offsets(&s->mrope, row, first);
    rotate(mean, angles_at(&s->mrope, s->rotary, s->half, first, offsets, mixed), s->half, 0);
    bf16 *key = key_of(x, page_table_of(&s->batch, row), group);
    for (long i = 0; i < dim; i++) key[i] = narrow(mean[i]);
}

static void store_rows(const void *job, long item, struct thread *thread) {
    const struct pool_store *s = job;
    long heads = s->index.heads, dim = s->index.head_dim;
    float *mean = thread->scratch, *mixed = mean + dim;
    for (long row = item * BLOCK_ROWS; row < least(s->batch.rows, (item + 1) * BLOCK_ROWS); row++) {
        long position = s->batch.positions[row];
        const float *angles =
            angles_at(&s->mrope, s->rotary, s->half, position, own_offsets(&s->mrope, row), mixed);
        for (long h = 0; h < heads; h++) {
            float *query = s->q + (row * heads + h) * dim;
            normalize(query, row_of(s->qk, row) + h * dim, s->q_norm, dim, s->eps);
            rotate(query, angles, s->half, 0);
        }
        if ((position + 1) % s->index.every == 0) store_group(s, row, mean, mixed);
    }
}

EXPORT void pool_store(struct pool *pool, const struct pool_store *s) {
    pool->run(pool, store_rows, s, ceil_div(s->batch.rows, BLOCK_ROWS),
              2 * s->index.head_dim * sizeof(float));
}

struct token_store {
    struct index index;
    const float *rotary;           // [positions][cos, sin][half]
    const float *q_norm, *k_norm;  // [head_dim]; `q_norm` is unused
    long half;
    double eps;
    const float *k_bias;  // [head_dim]
    struct batch batch;
    struct rows q, k;  // [rows][heads][head_dim], and [rows][head_dim]
    float *out;        // [rows][heads][head_dim]
};
EXPORT_SIZE(token_store);

static void store_tokens(const void *job, long item, struct thread *thread) {
    const struct token_store *s = job;
    long heads = s->index.heads, dim = s->index.head_dim;
    float *key = thread->scratch;
    for (long row = item * BLOCK_ROWS; row < least(s->batch.rows, (item + 1) * BLOCK_ROWS); row++) {
        long position = s->batch.positions[row];
        float *q = memcpy(s->out + row * heads * dim, row_of(s->q, row), heads * dim * sizeof(float));
        for (long h = 0; h < heads; h++) rotate(q + h * dim, s->rotary, s->half, position);

        const float *raw = row_of(s->k, row);
        float sum = 0;
        for (long i = 0; i < dim; i++) sum += raw[i];
        for (long i = 0; i < dim; i++) key[i] = raw[i] - sum / dim;
        normalize(key, key, s->k_norm, dim, s->eps);
        for (long i = 0; i < dim; i++) key[i] += s->k_bias[i];
        rotate(key, s->rotary, s->half, position);
        bf16 *cached = key_of(&s->index, page_table_of(&s->batch, row), position);
        for (long i = 0; i < dim; i++) cached[i] = narrow(key[i]);
    }
}

EXPORT void token_store(struct pool *pool, const struct token_store *s) {
    pool->run(pool, store_tokens, s, ceil_div(s->batch.rows, BLOCK_ROWS), s->index.head_dim * sizeof(float));
}

struct keep_recent {
    struct recent recent;
    long head_dim;
    struct rows k;
};
EXPORT_SIZE(keep_recent);

static void keep_sequence(const void *job, long sequence, struct thread *thread) {
    const struct keep_recent *k = job;
    const struct recent *r = &k->recent;
    long dim = k->head_dim, count = r->count, end = r->starts[sequence + 1];
    long added = least(count, end - r->starts[sequence]), kept = count - added;
    if (!added || (r->trial && r->trial[sequence])) return;
    bf16 *slot = slot_of(r, sequence);
    if (r->fresh[sequence])
        memset(slot, 0, kept * dim * sizeof(bf16));
    else
        memmove(slot, slot + added * dim, kept * dim * sizeof(bf16));
    for (long place = kept; place < count; place++)
        for (long i = 0; i < dim; i++) slot[place * dim + i] = narrow(row_of(k->k, end - count + place)[i]);
}

EXPORT void keep_recent(struct pool *pool, const struct keep_recent *k) {
    pool->run(pool, keep_sequence, k, k->recent.sequences, 0);
}
