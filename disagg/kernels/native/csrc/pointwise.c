// Kernels that treat each element alone: GEGLU of two separate inputs, and the soft cap on logits.
#include "gelu.h"
#include "pool.h"

enum { BLOCK_ROWS = 16, BLOCK_LOGITS = 8192 };

struct geglu {
    long rows, width;
    struct rows gate, up;
    float *out;  // [rows][width]
};
EXPORT_SIZE(geglu);

static void geglu_rows(const void *job, long item, struct thread *thread) {
    const struct geglu *g = job;
    for (long row = item * BLOCK_ROWS; row < least(g->rows, (item + 1) * BLOCK_ROWS); row++) {
        const float *gate = row_of(g->gate, row), *up = row_of(g->up, row);
        for (long i = 0, left = g->width; left > 0; i += LANES, left -= LANES)
            store_part(g->out + row * g->width + i, gelu(load_part(gate + i, left)) * load_part(up + i, left),
                       left);
    }
}

EXPORT void geglu(struct pool *pool, const struct geglu *g) {
    pool->run(pool, geglu_rows, g, ceil_div(g->rows, BLOCK_ROWS), 0);
}

struct soft_cap {
    long count;
    float *logits;  // [count]
    double cap;
};
EXPORT_SIZE(soft_cap);

// Caps one block of logits, by way of tanh(u) = 2 sigmoid(2 u) - 1.
static void cap_block(const void *job, long item, struct thread *thread) {
    const struct soft_cap *s = job;
    float cap = s->cap, slope = 2 / s->cap;
    long end = least(s->count, (item + 1) * BLOCK_LOGITS);
    for (long i = item * BLOCK_LOGITS; i < end; i += LANES)
        store_part(s->logits + i, (2 * sigmoid(slope * load_part(s->logits + i, end - i)) - 1) * cap,
                   end - i);
}

EXPORT void soft_cap(struct pool *pool, const struct soft_cap *s) {
    pool->run(pool, cap_block, s, ceil_div(s->count, BLOCK_LOGITS), 0);
}
